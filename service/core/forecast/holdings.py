"""When the tasks on one machine should give back the resources that they hold."""

from bisect import bisect_left, insort
from collections.abc import Mapping
from math import inf
from operator import itemgetter

from service.core.machines import Machine
from service.core.resources import Resources, Totals, covers
from service.core.task import Task


class Holdings:
    """A timeline's resources. Tasks are added in their queue's order, so starts never go back."""

    def __init__(self, machine: Machine) -> None:
        # What is free at the latest start, and what comes back after it, earliest first.
        self._free = Totals(machine.spec.resources)
        self._returns: list[tuple[float, Resources]] = []
        self._gpu_free_at: dict[int, float] = {}
        self._gpu_count = machine.spec.gpu_count

    def wait_for(self, machine: Machine, task: Task, start: float) -> float:
        """Return when the task's resources and its own GPUs are free, and `start` at the least."""
        needed = machine.resources_of(task)
        while self._returns and (self._returns[0][0] <= start or not covers(self._free, needed)):
            time, returned = self._returns.pop(0)
            start = max(start, time)
            self._free.add(returned)
        return max([start, *(self._gpu_free_at.get(index, -inf) for index in task.gpus)])

    def hold(self, machine: Machine, task: Task, finish: float) -> None:
        held = machine.resources_of(task)
        self._free.add(held, -1)
        insort(self._returns, (finish, held), key=itemgetter(0))
        for index in task.gpus:
            self._gpu_free_at[index] = max(finish, self._gpu_free_at.get(index, -inf))

    def first_free_gpus(self, count: int) -> tuple[int, ...]:
        indices = sorted(range(self._gpu_count), key=lambda each: self._gpu_free_at.get(each, -inf))
        return tuple(sorted(indices[:count]))

    def free_at(self, times: list[float], columns: Mapping[str, int]) -> list[float]:
        """Return what is free at each of these times, one row after another.

        The times are in order, and not before the latest start.
        """
        free, rows, done = [self._free.get(name, 0.0) for name in columns], list[float](), 0
        for time, returned in self._returns:
            before = bisect_left(times, time, done)
            rows += free * (before - done)
            done = before
            for name, amount in returned:
                free[columns[name]] += amount
        return rows + free * (len(times) - done)
