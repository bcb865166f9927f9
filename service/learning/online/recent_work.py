"""A pool's latest workflows, read from its journal, and streams drawn from them."""

from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from statistics import fmean

import numpy as np

from service.core.events import Event, TaskAssigned, WorkflowSubmitted
from service.core.pool import Pool
from service.core.specs import MachineSpec
from service.core.workflow import Workflow
from service.simulation.hindsight import all_tasks_fit, as_arrival, machines_as_estimated
from service.simulation.scenario import Arrival, Asking, Scenario
from service.storage.base import Store, UnreadableError
from service.storage.recovery import Recovery

# A sample is the latest workflows that hold about this many tasks.
_SAMPLE_TASKS = 8192
# A larger workflow would make a single stream take minutes.
LARGEST_WORKFLOW = 2000
_WORKFLOWS_REMEMBERED, _TASKS_REMEMBERED = 256, 100_000
# Arrivals are drawn in runs of this many, which keeps their bursts.
_RUN_LENGTH = 8
# A few large workflows would never build up the pool's real queues, so their stream is longer.
_FEWEST_IN_A_STREAM, _MOST_LENGTHENING = 16, 6
# With less of the arriving work than this, a replay would be of a much quieter pool.
_LEAST_COVERAGE = 0.7
# A task is late if it was queued after this share of its workflow's flowtime.
_LATE_START = 0.1


@dataclass(eq=False)
class _Entry:
    workflow: Workflow
    # How many decisions the pool had made when it arrived.
    decisions_before: int
    batched: bool = False


@dataclass(frozen=True)
class Sample:
    """Workflows in order of arrival, and the pool's machines as they now seem to be."""

    machines: list[MachineSpec]
    workflows: list[Workflow]
    asking: Asking
    shares: dict[str, float] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.workflows)

    def stream(self, decisions: int, rng: np.random.Generator) -> Scenario:
        """Return a scenario of the same work at the same gaps, in a new order."""
        arrivals: list[Arrival] = []
        time, tasks, pick = 0.0, 0, 0
        while tasks < decisions * (_MOST_LENGTHENING if len(arrivals) < _FEWEST_IN_A_STREAM else 1):
            is_new_run = len(arrivals) % _RUN_LENGTH == 0
            pick = int(rng.integers(len(self))) if is_new_run else (pick + 1) % len(self)
            arrival = self._arrivals[pick].moved_to(time)
            arrivals.append(arrival._replace(workflow_id=str(len(arrivals))))
            time, tasks = time + self._gaps[pick], tasks + len(arrival.dag)
        return Scenario(self.machines, arrivals, asking=self.asking, shares=self.shares)

    @cached_property
    def _gaps(self) -> list[float]:
        gaps = [later.arrival - earlier.arrival for earlier, later in pairwise(self.workflows)]
        return [*gaps, fmean(gaps or [0.0])]

    @cached_property
    def _arrivals(self) -> list[Arrival]:
        return [as_arrival(workflow) for workflow in self.workflows]


class RecentWork:
    """Replays a journal into a pool of its own, which so has the server's estimates."""

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._name = name
        self._state: Recovery | None = None
        self._entries: deque[_Entry] = deque()
        self._by_id: dict[str, _Entry] = {}

    @property
    def _pool(self) -> Pool:
        return self._state.pool if self._state else Pool()

    def catch_up(self) -> bool:
        """Apply the journal's new entries, and return whether there were any."""
        # Snapshots do not wait, so the journal may be trimmed past our place, even as we read.
        if self._state:
            with suppress(UnreadableError):
                return self._state.catch_up(self._note)
        with suppress(UnreadableError):
            return self._start(from_oldest=True)
        return self._start(from_oldest=False)

    def _start(self, from_oldest: bool) -> bool:
        self._entries, self._by_id = deque(), {}
        self._state = Recovery(self._store, self._name, from_oldest)
        return self._state.catch_up(self._note)

    def before(self, decision: int, fewest: int) -> Sample:
        """Return the latest work that had arrived by that decision."""
        return self._sample(
            (e for e in reversed(self._entries) if e.decisions_before < decision), fewest
        )

    def after(self, decision: int, fewest: int) -> Sample:
        """Return the latest work that arrived after that decision, and so is held out."""
        return self._sample(
            (e for e in reversed(self._entries) if e.decisions_before > decision), fewest
        )

    def _note(self, events: Sequence[Event], _: object) -> None:
        assigned = [event for event in events if isinstance(event, TaskAssigned)]
        for event in events:
            if isinstance(event, WorkflowSubmitted) and (new := self._pool.find(event.workflow_id)):
                self._remember(new, self._pool.assignment_count - len(assigned))
        for event in assigned if len(assigned) > 1 else ():
            if known := self._by_id.get(event.workflow_id):
                known.batched = True

    def _remember(self, workflow: Workflow, decisions_before: int) -> None:
        self._by_id[workflow.id] = entry = _Entry(workflow, decisions_before)
        self._entries.append(entry)
        while (
            len(self._entries) > _WORKFLOWS_REMEMBERED
            and self._entries[0].decisions_before < entry.decisions_before - _TASKS_REMEMBERED
        ):
            self._by_id.pop(self._entries.popleft().workflow.id, None)

    def _sample(self, newest_first: Iterable[_Entry], fewest: int) -> Sample:
        """Take the newest workflows, running ones too: the ended ones are mostly short."""
        machines = machines_as_estimated(self._pool)
        taken: list[_Entry] = []
        tasks, all_work = 0, 0.0
        for entry in newest_first:
            if tasks >= _SAMPLE_TASKS and len(taken) >= fewest:
                break
            all_work += entry.workflow.total_work
            if machines and _can_be_replayed(entry.workflow, machines):
                taken.append(entry)
                tasks += len(entry.workflow.tasks)
        if sum(entry.workflow.total_work for entry in taken) < _LEAST_COVERAGE * all_work:
            taken = []
        workflows = sorted((e.workflow for e in reversed(taken)), key=lambda w: w.arrival)
        asking: Asking = "single"
        if 2 * sum(len(w.first_dag) < len(w.tasks) for w in workflows) > len(taken):
            asking = "inline"
        elif 2 * sum(entry.batched for entry in taken) > len(taken):
            asking = "batch"
        return Sample(machines, workflows, asking, dict(self._pool.owners.weights))


def _can_be_replayed(workflow: Workflow, machines: list[MachineSpec]) -> bool:
    if workflow.open or workflow.ended or len(workflow.tasks) > LARGEST_WORKFLOW:
        return False
    # A task that was added late and names no parent waited for something that we cannot see.
    late = workflow.arrival + _LATE_START * (workflow.last_finish - workflow.arrival)
    if any(not t.parents and t.queued_at > late for t in workflow.tasks[len(workflow.first_dag) :]):
        return False
    return all_tasks_fit(workflow, machines)
