"""The cycle's fourth step: whether a task gets its machine now, or reserves it and waits."""

from typing import NamedTuple

import numpy as np

from service.core.events import TaskDeferred
from service.core.forecast.table import Column
from service.core.forecast.timeline import book
from service.core.placement import Option, PlacementContext
from service.core.task import Task
from service.scheduling.transaction import Transaction

# A task is deferred for at most this many times as long as it was first expected to take in all.
_PATIENCE = 4.0


class Deferred(NamedTuple):
    task: Task
    # When to offer it again, if no completion has come by then.
    offer_again_by: float


class Permit:
    """One cycle's rule for waiting, and the reservations of the tasks that wait.

    Without `defers`, every task is permitted. With it, only those that would start within
    `lookahead` seconds are, and those that have been deferred for too long.
    """

    def __init__(self, now: float, defers: bool = False, lookahead: float = 0.0) -> None:
        self.now = now
        self._defers = defers
        self._lookahead = lookahead
        # When each slot is free, counting the reservations. NaN on machines that have none.
        self.reserved: Column | None = None

    def may_wait(self, task: Task) -> bool:
        return self._defers and (task.defer_deadline is None or self.now < task.defer_deadline)

    def defer(
        self, transaction: Transaction, context: PlacementContext, option: Option
    ) -> Deferred | None:
        """Defer the task and reserve its option, or return None if it is to be placed now."""
        task = context.task
        waits = self.may_wait(task) and option.start > self.now + self._lookahead
        if waits or self.reserved is not None:
            self._book(context, option, waits)
        if not waits:
            return None
        deadline = task.defer_deadline
        if deadline is None:
            deadline = self.now + _PATIENCE * (option.finish - self.now)
            transaction.stage(TaskDeferred(self.now, *task.key, deadline))
        again = option.start - self._lookahead if self._lookahead else option.finish
        return Deferred(task, min(again, deadline))

    def _book(self, context: PlacementContext, option: Option, waits: bool) -> None:
        """Count the task in `reserved`. A placed one counts only behind earlier reservations."""
        table = context.table
        if self.reserved is None:
            self.reserved = np.full_like(table.slot_free_at, np.nan)
        slots = table.slots_of(table.rows[option.machine.id])
        has_reservations = not np.isnan(self.reserved[slots.start])
        if waits or has_reservations:
            free_at = (self.reserved if has_reservations else table.slot_free_at)[slots].tolist()
            book(free_at, context.task.spec.slots, option.start, option.finish)
            self.reserved[slots] = free_at
