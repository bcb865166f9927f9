"""Machines as an operator sees them: what runs, what waits, and what is wrong."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import islice

from service.api import views
from service.api.keys import Caller
from service.api.schemas.operators import (
    HeldTaskOut,
    ListedMachine,
    MachineDetailOut,
    MachineProblem,
    MachineTaskOut,
    ProblemOut,
)
from service.core.durations import duration_in_words
from service.core.forecast.timeline import running_finish
from service.core.machines import Machine
from service.core.task import Task, TaskKey
from service.runtime.scheduler import Scheduler
from service.scheduling.requests.dispatching import dry_run

# A task is overdue once it has run for this many times its cautious estimate, and these seconds.
_OVERDUE_FACTOR, _OVERDUE_SECONDS = 3.0, 10.0
# The same for a task whose run time nothing told when it was placed.
_UNKNOWN_OVERDUE_SECONDS = 86_400.0
# A machine is slow below this share of its declared speed.
_SLOW_SHARE = 0.5
_RUNNING_LISTED, _RESERVED_LISTED, _TYPES_NAMED = 3, 20, 3


class MachineViews:
    """One pool's machines, as they are now. It changes nothing."""

    def __init__(self, scheduler: Scheduler, name: str, caller: Caller) -> None:
        self._scheduler, self._name, self._caller = scheduler, name, caller
        self._journal = journal = scheduler.pools.get(name)
        self._pool, self.now = journal.current(), journal.time_to_show()

    def problems(self, machine: Machine) -> list[ProblemOut]:
        """Return what is wrong with the machine, the gravest first."""
        return [
            ProblemOut(kind=kind, detail=detail, machine_id=machine.id)
            for kind, detail in self._problems(machine)
        ]

    def listed(self, machine: Machine, running: slice = slice(_RUNNING_LISTED)) -> ListedMachine:
        # Overdue tasks come first, so that even the shortest list shows them.
        tasks = sorted(machine.running, key=lambda task: not self._is_overdue(task))[running]
        return ListedMachine(
            **dict(views.machine(self._pool, machine, self.now)),
            problems=self.problems(machine),
            running_count=len(machine.running),
            queued_count=len(machine.waiting),
            running=[
                self._held(task, task.start, running_finish(task, machine, self.now)[0], True)
                for task in tasks
            ],
            reserved=self._reservations[machine.id][:_RESERVED_LISTED],
        )

    def detail(self, machine: Machine, page: slice) -> MachineDetailOut:
        queue = []
        if machine.waiting:
            timeline = self._pool.forecast.timeline(machine, self.now)
            rows = zip(timeline.tasks, timeline.starts, timeline.finishes, strict=True)
            waiting = [*islice(rows, len(machine.running), None)]
            queue = [self._held(*row) for row in waiting[page]]
        return MachineDetailOut(
            **dict(self.listed(machine, page)),
            now=self.now,
            queue=queue,
            finished=[
                self._task((run.workflow_id, run.task_id), run.start, run.finish)
                for run in self._pool.history.runs
                if run.machine_id == machine.id
            ],
        )

    def _problems(self, machine: Machine) -> Iterator[tuple[MachineProblem, str]]:
        now, spec = self.now, machine.spec
        if machine.state == "lost":
            yield "lost", f"it was lost {duration_in_words(now - machine.state_since)} ago"
        else:
            if machine in self._pool.fleet.failing:
                yield "failing", f"it has failed {machine.failures_in_a_row} tasks in a row"
            if spec.available_until is not None and spec.available_until <= now:
                ago = duration_in_words(now - spec.available_until)
                yield "expired", f"its available_until passed {ago} ago, so it gets no work"
            if overdue := [task for task in machine.running if self._is_overdue(task)]:
                yield "overdue", self._about_overdue(overdue)
            if types := self._failing_types.get(machine.id):
                named = ", ".join(map(repr, types[:_TYPES_NAMED]))
                which = f"of the type {named}" if self._caller.owner is None else "of some types"
                yield "fails_type", f"it keeps failing tasks {which}"
            if spec.speed and machine.speed < _SLOW_SHARE * spec.speed:
                yield "slow", f"it runs at {machine.speed / spec.speed:.0%} of its declared speed"
        if machine.cordoned:
            yield "cordoned", "an operator has closed it to new work"
        if machine.state == "draining":
            yield "draining", "it is draining, and gets no new work"

    def _is_overdue(self, task: Task) -> bool:
        if task.predicted is None:
            return self.now - task.start > _UNKNOWN_OVERDUE_SECONDS
        allowed = _OVERDUE_FACTOR * (task.predicted.cautious + task.transfer_seconds)
        return self.now - task.start > max(allowed, _OVERDUE_SECONDS)

    def _about_overdue(self, tasks: list[Task]) -> str:
        task = min(tasks, key=lambda each: each.start)
        name = f"task {task.id!r} of workflow {task.workflow_id!r}"
        parts = [
            f"{name if self._may_see(task.workflow_id) else 'a task'} has run for "
            f"{duration_in_words(self.now - task.start)}"
        ]
        if task.predicted:
            expected = duration_in_words(task.predicted.mean + task.transfer_seconds)
            parts.append(f"where {expected} was expected")
        if len(tasks) > 1:
            parts.append(f"and {len(tasks) - 1:,} more are overdue")
        return ", ".join(parts)

    def _held(self, task: Task, start: float, finish: float, runs: bool = False) -> HeldTaskOut:
        return HeldTaskOut(
            **dict(self._task(task.key, start, finish)),
            slots=task.spec.slots,
            resources=dict(task.spec.resources),
            overdue=runs and self._is_overdue(task),
        )

    def _task(self, key: TaskKey, start: float, finish: float) -> MachineTaskOut:
        workflow_id, task_id = key if self._may_see(key[0]) else (None, None)
        return MachineTaskOut(workflow_id=workflow_id, task_id=task_id, start=start, finish=finish)

    def _may_see(self, workflow_id: str) -> bool:
        if self._caller.owner is None:
            return True
        summary = self._pool.summary_of(workflow_id)
        return summary is not None and summary.owner == self._caller.owner

    @cached_property
    def _failing_types(self) -> dict[str, list[str]]:
        failures, by_machine = self._pool.type_failures, defaultdict(list)
        for task_type in failures.by_type:
            for is_kind, machine_id in failures.avoided(task_type):
                if not is_kind:
                    by_machine[machine_id].append(task_type)
        return by_machine

    @cached_property
    def _reservations(self) -> defaultdict[str, list[HeldTaskOut]]:
        """By machine, the reservations that a cycle would make now."""
        found: defaultdict[str, list[HeldTaskOut]] = defaultdict(list)
        if len(self._pool.line):
            presence = self._journal.presence
            step, _ = dry_run(self._pool, self._scheduler.policy(self._name), presence, self.now)
            for each in (each for each in step.deferred if each.is_reserved):
                machine, start, finish = each.option
                found[machine.id].append(self._held(each.task, start, finish))
        return found
