"""A pool's latest workflows, read from its journal, and streams drawn from them.

Failures, cancelled work and workflows that fit no machine are not replayed. Replays know nothing of
speed-ups, or of the copies of files that machines have.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from statistics import fmean

import numpy as np

from service.core.events import Event
from service.core.pool import Pool
from service.core.specs import MachineSpec
from service.learning.online.pieces import Piece, Pieces
from service.policies.architecture import PartName
from service.simulation.hindsight import all_tasks_fit, as_arrival, machines_as_estimated
from service.simulation.scenario import Arrival, Asking, Scenario
from service.storage.base import Store, UnreadableError
from service.storage.recovery import Recovery

# A sample is the latest workflows that hold about this many tasks.
_SAMPLE_TASKS = 8192
# Arrivals are drawn in runs of this many, which keeps their bursts.
_RUN_LENGTH = 8
# A few large workflows would never build up the pool's real queues, so their stream is longer.
_FEWEST_IN_A_STREAM, _MOST_LENGTHENING = 16, 6
# With less of the arriving work than this, a replay would be of a much quieter pool.
_LEAST_COVERAGE = 0.7


@dataclass(frozen=True)
class Sample:
    """Pieces of work in order of arrival, and the pool's machines as they now seem to be."""

    machines: list[MachineSpec]
    pieces: list[Piece]
    asking: Asking
    shares: dict[str, float] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.pieces)

    def for_part(self, part: PartName) -> "Sample":
        """Return it as that part of a model is asked. `/dispatch` stands for deferring too."""
        return replace(self, asking="dispatch") if part == "dispatch" else self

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
        gaps = [later.arrival - earlier.arrival for earlier, later in pairwise(self.pieces)]
        return [*gaps, fmean(gaps or [0.0])]

    @cached_property
    def _arrivals(self) -> list[Arrival]:
        return [as_arrival(piece.workflow, piece.to_replay) for piece in self.pieces]


class RecentWork:
    """Replays a journal into a pool of its own, which so has the server's estimates."""

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._name = name
        self._state: Recovery | None = None
        self._pieces = Pieces()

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
        self._pieces = Pieces()
        self._state = Recovery(self._store, self._name, from_oldest)
        return self._state.catch_up(self._note)

    def before(self, decision: int, fewest: int) -> Sample:
        """Return the latest work that had arrived by that decision."""
        return self._sample(
            (e for e in reversed(self._pieces.all) if e.decisions_before < decision), fewest
        )

    def after(self, decision: int, fewest: int) -> Sample:
        """Return the latest work that arrived after that decision, and so is held out."""
        return self._sample(
            (e for e in reversed(self._pieces.all) if e.decisions_before > decision), fewest
        )

    def _note(self, events: Sequence[Event], _: object) -> None:
        self._pieces.note(self._pool, events)

    def _sample(self, newest_first: Iterable[Piece], fewest: int) -> Sample:
        """Take the newest pieces, running ones too: the ended ones are mostly short."""
        machines = machines_as_estimated(self._pool)
        taken: list[Piece] = []
        tasks, all_work = 0, 0.0
        for piece in newest_first:
            if tasks >= _SAMPLE_TASKS and len(taken) >= fewest:
                break
            all_work += piece.work
            is_wanted = piece.to_replay and not piece.workflow.ended
            if is_wanted and all_tasks_fit(piece.to_replay, machines):
                taken.append(piece)
                tasks += len(piece.tasks)
        if sum(piece.work for piece in taken) < _LEAST_COVERAGE * all_work:
            taken = []
        asking: Asking = "single"
        if 2 * sum(piece.has_grown for piece in taken) > len(taken):
            asking = "inline"
        elif 2 * sum(piece.is_batched for piece in taken) > len(taken):
            asking = "batch"
        taken.reverse()
        pieces = sorted(taken, key=lambda piece: piece.arrival)
        return Sample(machines, pieces, asking, dict(self._pool.owners.weights))
