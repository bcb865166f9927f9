"""How soon a workflow can finish, for all that its placed tasks can tell."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from service.core.machines import Machine
    from service.core.task import Task

# With more placed tasks than this, only those on the machines that have changed are read again.
_MANY_TASKS = 200


class Horizon:
    """The latest of their finishes, each followed by its longest path at the fastest speed."""

    __slots__ = ("_by_machine", "_changed", "_floor", "time")

    def __init__(self, arrival: float) -> None:
        self._floor = arrival
        # None when it must be worked out again.
        self.time: float | None = arrival
        self._by_machine: dict[Machine, float] = {}
        self._changed: list[Machine] = []

    def forget(self, machine: Machine | None = None) -> None:
        """Call when an expected finish has changed, on that machine or anywhere."""
        self.time = None
        if machine and len(self._changed) < len(self._by_machine):
            self._changed.append(machine)
        elif self._by_machine:
            self._by_machine, self._changed = {}, []

    def note(self, task: Task, machine: Machine, fastest: float) -> None:
        time = task.finish + task.path_after / fastest
        if self.time is not None and time > self.time:
            self.time = time
        if self._by_machine and time > self._by_machine.get(machine, self._floor):
            self._by_machine[machine] = time

    def work_out(self, placed: Collection[Task], fastest: float) -> float:
        if len(placed) <= _MANY_TASKS:
            self.forget()
            self.time = self._latest(placed, fastest)
            return self.time
        workflow = next(iter(placed)).workflow
        if self._by_machine:
            for machine in {*self._changed}:
                own = [task for task in machine.queue if task.workflow is workflow]
                self._by_machine[machine] = self._latest(own, fastest)
        else:
            groups: dict[Machine, list[Task]] = {}
            for task in placed:
                assert task.machine
                groups.setdefault(task.machine, []).append(task)
            self._by_machine = {m: self._latest(own, fastest) for m, own in groups.items()}
        self._changed, self.time = [], max(self._by_machine.values())
        return self.time

    def _latest(self, tasks: Iterable[Task], fastest: float) -> float:
        latest = self._floor
        for task in tasks:
            time = task.finish + task.path_after / fastest
            if time > latest and not task.done:
                latest = time
        return latest
