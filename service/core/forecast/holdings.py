"""When the tasks on one machine should give back the resources that they hold."""

from bisect import insort
from collections.abc import Mapping
from math import inf
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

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

    def free_at(self, times: list[float], columns: Mapping[str, int]) -> NDArray[np.float64]:
        """Return what is free at each of these times, which are not before the latest start."""
        steps = np.zeros((1 + len(self._returns), len(columns)))
        for step, amounts in enumerate([self._free.items(), *map(itemgetter(1), self._returns)]):
            for name, amount in amounts:
                steps[step, columns[name]] = amount
        returned = np.searchsorted([time for time, _ in self._returns], times, side="right")
        free: NDArray[np.float64] = steps.cumsum(axis=0)[returned]
        return free
