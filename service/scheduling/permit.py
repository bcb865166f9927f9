"""The cycle's fourth step: whether a task gets its machine now, or reserves it and waits."""

from abc import ABC, abstractmethod
from math import inf, ulp
from typing import NamedTuple

import numpy as np

from service.core.events import TaskDeferred
from service.core.forecast.table import Column
from service.core.line.groups import rounded_need
from service.core.placement import Option, PlacementContext
from service.core.pool import Pool
from service.core.resources import GPU, amount_of
from service.core.specs import Need
from service.core.task import Task
from service.core.workflow import Workflow
from service.scheduling.filters import suitable_machines
from service.scheduling.presence import Presence
from service.scheduling.reservations import Reservations
from service.scheduling.transaction import Transaction

# This many waiting tasks reserve room in a cycle. So does the first of each owner's with another
# need, up to the second limit. The others start now or not at all.
RESERVATION_DEPTH, _MOST_RESERVATIONS = 32, 128
# A cycle ends once it keeps room for this many tasks that other engines have yet to ask for.
_MOST_KEPT_FOR_OTHERS = 1024
# A batch defers a task for at most this many times as long as it was first expected to take in
# all, or for a day if its run time is unknown.
_PATIENCE, _PATIENCE_IF_UNKNOWN = 4.0, 86_400.0
# A reservation is looked at again once it is late by this share of its task's run time.
_LATENESS = 0.25
_SHORTEST_WAIT = 1e-3


class Deferred(NamedTuple):
    task: Task
    # When to look at it again, if no completion has come by then.
    offer_again_by: float
    # Where it would go, and whether that room is kept for it.
    option: Option
    is_reserved: bool
    # Whether some machine has room for it, which is reserved or which the policy has declined.
    has_room: bool


class Permit:
    """Permits every task, which then joins its machine's queue."""

    # Whether tasks can wait at all, and whether they come from the waiting line.
    defers = dispatches = False

    def __init__(self, now: float) -> None:
        self.now = now
        # The tasks that have been given room now, and those that have reserved it for later.
        self.granted: set[Task] = set()
        self.reserved: set[Task] = set()

    def may_wait(self, task: Task) -> bool:
        return False

    def context_for(self, pool: Pool, workflow: Workflow, task: Task) -> PlacementContext:
        return PlacementContext(pool, workflow, task, self.now)

    def narrow(self, context: PlacementContext) -> None:
        """Rule out the machines that the task must not wait for."""

    def defer(
        self, transaction: Transaction, context: PlacementContext, option: Option
    ) -> Deferred | None:
        """Defer the task, or return None if it is to be placed now."""
        self.granted.add(context.task)
        return None


class BackfillPermit(Permit, ABC):
    """Permits a task only where it fits now, and ends before any room that it takes is reserved.

    With `lookahead`, it may come that many seconds early, unless it needs GPUs: their indices are
    given out only when they are free.
    """

    defers = True

    def __init__(self, pool: Pool, now: float, lookahead: float = 0.0) -> None:
        super().__init__(now)
        self._pool = pool
        self._lookahead = lookahead
        self._reservations = Reservations(pool.forecast.table(now))
        self._reserved_needs: set[tuple[str | None, Need]] = set()
        # Of the task in turn: where it has room, where it is permitted, and if its time is known.
        self._has_room = self._permitted = np.zeros(0, np.bool_)
        self._is_known = False

    def may_wait(self, task: Task) -> bool:
        return True

    def has_room_for(self, need: Need) -> bool:
        """Say whether a task with this need could be placed now, if nothing were reserved."""
        table = self._pool.forecast.room(self.now)
        has_room = table.has_room(need)
        if self._may_come_early(need):
            has_room |= table.free_at(need.slots, need.resources) - self._lookahead <= self.now
        return bool(has_room.any() and (has_room & suitable_machines(table, need)).any())

    def may_reserve(self, owner: str | None, need: Need) -> bool:
        if len(self.reserved) < RESERVATION_DEPTH:
            return True
        is_first = (owner, rounded_need(need)) not in self._reserved_needs
        return is_first and len(self.reserved) < _MOST_RESERVATIONS

    def context_for(self, pool: Pool, workflow: Workflow, task: Task) -> PlacementContext:
        return PlacementContext(pool, workflow, task, self.now, self._find_starts)

    def narrow(self, context: PlacementContext) -> None:
        # Without a run time, nothing says that waiting for a better machine would pay.
        may_choose = self._is_known and self.may_reserve(*_owner_and_need(context))
        if not may_choose and (self._permitted & context.allowed).any():
            context.rule_out("no_room", ~self._permitted)

    def defer(
        self, transaction: Transaction, context: PlacementContext, option: Option
    ) -> Deferred | None:
        task, (owner, need) = context.task, _owner_and_need(context)
        if self._permitted[context.table.rows[option.machine.id]] or not self.may_wait(task):
            return self._grant(context, option)
        if is_reserved := self.may_reserve(owner, need):
            self._reservations.add(task.spec, option)
            self.reserved.add(task)
            self._reserved_needs.add((owner, rounded_need(need)))
        has_room = bool((self._has_room & suitable_machines(context.table, need)).any())
        again = self._look_again_by(transaction, context, option, is_reserved)
        return Deferred(task, max(again, self._soon), option, is_reserved, has_room)

    def _grant(self, context: PlacementContext, option: Option) -> Deferred | None:
        self.granted.add(context.task)
        return None

    @abstractmethod
    def _look_again_by(
        self, transaction: Transaction, context: PlacementContext, option: Option, is_reserved: bool
    ) -> float:
        """Return when to look at a deferred task again, if no completion has come by then."""

    @property
    def _soon(self) -> float:
        return self.now + max(_SHORTEST_WAIT, ulp(self.now))

    def _may_come_early(self, need: Need) -> bool:
        return self._lookahead > 0 and not amount_of(need.resources, GPU)

    def _find_starts(self, context: PlacementContext) -> Column:
        now, task, need = self.now, context.task, context.task.spec.need
        table = self._pool.forecast.room(now)
        cautious = self._pool.estimates.cautious_workload(task.spec, task.guess)
        self._is_known, self._has_room = cautious < inf, table.has_room(need)
        # An estimate never frees room: a task that should be ending now has not ended.
        not_before = np.where(self._has_room, now, now + max(1e-6, ulp(now)))
        seconds = cautious / table.speeds + context.transfer_seconds
        starts = self._reservations.earliest_starts(task.spec, not_before, seconds)
        self._permitted = starts <= now
        if self._may_come_early(need):
            # A queue does not know of reservations, so the start must be the queue's own.
            in_queue = np.maximum(table.free_at(need.slots, need.resources), not_before)
            is_soon = in_queue - self._lookahead <= now
            self._has_room |= is_soon
            self._permitted |= is_soon & (starts <= in_queue)
        return starts


class BatchPermit(BackfillPermit):
    """For a deferring batch, which also places a task that has been deferred for too long."""

    def __init__(self, pool: Pool, now: float, lookahead: float = 0.0) -> None:
        super().__init__(pool, now, lookahead)
        # How long the pool needs for the deferred tasks so far that have no reservation.
        self._backlog_seconds = 0.0

    def may_wait(self, task: Task) -> bool:
        return task.defer_deadline is None or self.now < task.defer_deadline

    def _look_again_by(
        self, transaction: Transaction, context: PlacementContext, option: Option, is_reserved: bool
    ) -> float:
        task, deadline = context.task, context.task.defer_deadline
        delay = 0.0 if is_reserved else self._backlog_seconds
        if not is_reserved:
            self._backlog_seconds += task.workload * task.spec.slots / self._pool.fleet.capacity
        if deadline is None:
            patience = _PATIENCE * (option.finish + delay - self.now)
            deadline = self.now + (patience if self._is_known else _PATIENCE_IF_UNKNOWN)
            transaction.stage(TaskDeferred(self.now, *task.key, deadline))
        again = option.start - self._lookahead if self._lookahead else option.finish
        return min(again + delay, deadline)


class LinePermit(BackfillPermit):
    """For a cycle over the waiting line, in one engine's call, or in nobody's for a dry run.

    Only the caller's tasks are placed. Another engine's task keeps its room until that engine
    calls, so an engine that has died is never given anything.
    """

    dispatches = True

    def __init__(
        self, pool: Pool, now: float, presence: Presence, engine: str | None, lookahead: float = 0.0
    ) -> None:
        super().__init__(pool, now, lookahead)
        self._presence = presence
        self._engine = engine
        self._kept_for_others = 0

    @property
    def is_exhausted(self) -> bool:
        return self._kept_for_others >= _MOST_KEPT_FOR_OTHERS

    def has_turn(self, engine: str) -> bool:
        return engine == self._engine or self._presence.is_live(engine, self.now)

    def ask_again_by(self, deferred: list[Deferred]) -> float | None:
        """Return when the passing of time alone could give the caller a task, if it could."""
        if self._engine not in self._pool.line.engines:
            return None
        times, running = [], self._pool.running
        own = (each for each in deferred if running[each.task.workflow_id].engine == self._engine)
        if self.is_exhausted or any(each.has_room for each in own):
            times = [each.offer_again_by for each in deferred if each.is_reserved]
        if self._lookahead:
            soon = self._pool.forecast.table(self.now).slot_free_at - self._lookahead
            times.append(float(soon.min(where=soon > self.now, initial=inf)))
        return time if (time := min(times, default=inf)) < inf else None

    def _grant(self, context: PlacementContext, option: Option) -> Deferred | None:
        self.granted.add(context.task)
        if (engine := context.workflow.engine or "") == self._engine:
            return None
        self._reservations.add(context.task.spec, option)
        self._kept_for_others += 1
        return Deferred(context.task, self._presence.silent_from(engine), option, True, True)

    def _look_again_by(
        self, transaction: Transaction, context: PlacementContext, option: Option, is_reserved: bool
    ) -> float:
        late = option.start + _LATENESS * (option.finish - option.start)
        engine = context.workflow.engine or ""
        return late if engine == self._engine else min(late, self._presence.silent_from(engine))


def _owner_and_need(context: PlacementContext) -> tuple[str | None, Need]:
    return context.workflow.owner, context.task.spec.need
