"""One task to place at one moment: when it would start and finish on each machine."""

from collections.abc import Callable, Collection
from functools import cached_property
from math import inf
from typing import NamedTuple

import numpy as np

from service.core import transfers
from service.core.forecast.table import Column, Mask, Suitability
from service.core.machines import Machine
from service.core.pool import Pool
from service.core.resources import SLOTS
from service.core.task import Task
from service.core.workflow import Workflow


class Option(NamedTuple):
    machine: Machine
    start: float
    finish: float


class Turn(NamedTuple):
    """What a cycle in which tasks can wait knows, when it is one task's turn."""

    # Where the task would be placed now.
    permitted: Mask
    # The tasks that have reserved room, and how many slots are reserved on each machine.
    reserved: Collection[Task]
    reserved_slots: Column
    # The latest end of a path that starts with one of its workflow's reserved tasks.
    reserved_finish: float
    # Whether no model may make it start or finish later than the rule would.
    is_protected: bool


class PlacementContext:
    """What the filters narrow and a policy chooses from. Its columns have the table's rows.

    A machine that is ruled out finishes at infinity. A task starts at the end of a machine's queue,
    unless `find_starts` says when, as it does in a cycle that has reservations.
    """

    def __init__(
        self,
        pool: Pool,
        workflow: Workflow,
        task: Task,
        now: float,
        find_starts: "Callable[[PlacementContext], Column] | None" = None,
    ) -> None:
        self.pool = pool
        self.workflow = workflow
        self.task = task
        self.need = task.spec.need
        self.now = now
        self.table = table = pool.forecast.table(now)
        speedups = pool.estimates.speedups.factors.get(task.spec.type or "")
        # For this task's type.
        self.speeds = table.speeds_with(speedups) if speedups else table.speeds
        # How long it would hold each machine, and the part of that which fetches its inputs.
        self.seconds: Column = task.workload / self.speeds
        self.transfer_seconds: Column | float = 0.0
        if task.spec.inputs:
            self.transfer_seconds = transfers.seconds_to_each(pool, workflow, task, table, now)
            self.seconds += self.transfer_seconds
        self.starts: Column = (
            find_starts(self)
            if find_starts
            else np.maximum(table.free_at(task.spec.slots, task.spec.resources), now)
        )
        self.finishes: Column = self.starts + self.seconds
        self._unfiltered_finishes = self.finishes
        # Each filter's reason, and the machines that it was the first to rule out.
        self.exclusions: dict[str, Mask] = {}
        self.turn: Turn | None = None

    def keep_room(self) -> None:
        """Copy what is free now, for `room_on`. The table moves on with each placement."""
        table = self.pool.forecast.room(self.now)
        self._room = {SLOTS: table.free_slots.astype(float)} | {
            name: table.free_resources[:, table.columns[name]].copy()
            for name, _ in self.task.spec.resources
        }

    def room_on(self, machine: Machine) -> dict[str, float]:
        """Return what the machine had free at `keep_room`, of slots and of the task's resources."""
        return {name: free.item(self.table.rows[machine.id]) for name, free in self._room.items()}

    @cached_property
    def cautious_workload(self) -> float:
        return self.pool.cautious_workload(self.workflow, self.task)

    @property
    def risk(self) -> float:
        """The cautious estimate over the mean, for a task whose run time is learned. Else 1."""
        if self.task.spec.workload is not None or not self.task.workload:
            return 1.0
        cautious = self.cautious_workload
        return max(1.0, cautious / self.task.workload) if cautious < inf else 1.0

    @property
    def allowed(self) -> Mask:
        return self.finishes < inf

    def option(self, row: int) -> Option:
        return Option(self.table.machines[row], self.starts.item(row), self.finishes.item(row))

    def option_on(self, machine_id: str, despite: str = "") -> Option | None:
        """Return None if the machine is ruled out, unless that is for the reason `despite`."""
        row = self.table.rows.get(machine_id)
        if row is None:
            return None
        if self.finishes[row] < inf or (
            despite in self.exclusions and self.exclusions[despite][row]
        ):
            return self.option(row)._replace(finish=self._unfiltered_finishes.item(row))
        return None

    def cheapest(self, costs: Column) -> Option:
        """Return the allowed option with the least cost, and the first of those that tie."""
        if self.exclusions:
            costs = np.where(self.allowed, costs, inf)
        return self.option(int(costs.argmin()))

    def options(self) -> list[Option]:
        """Return the allowed options in the pool's order. It takes a step for each machine."""
        rows = zip(self.table.machines, self.starts.tolist(), self.finishes.tolist(), strict=True)
        return [Option(*row) for row in rows if row[2] < inf]

    def ruled_out(self) -> dict[Machine, str]:
        return {
            self.table.machines[row]: reason
            for reason, mask in self.exclusions.items()
            for row in np.flatnonzero(mask & ~self.allowed).tolist()
        }

    def keep_suitable(self, suitability: Suitability) -> None:
        if suitability.exclusions:
            self.exclusions.update(suitability.exclusions)
            self.finishes = np.where(suitability.suitable, self.finishes, inf)

    def rule_out(self, reason: str, mask: Mask) -> None:
        self.exclusions[reason] = mask & self.allowed
        self.finishes = np.where(mask, inf, self.finishes)

    def allow_only(self, option: Option, reason: str) -> None:
        """Rule out every machine but the option's, which is allowed even if it was not."""
        self.rule_out(reason, self.table.not_among([option.machine.id]))
        self.finishes[self.table.rows[option.machine.id]] = option.finish
