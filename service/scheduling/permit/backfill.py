"""Reservations with backfill: who may start now, and who keeps room for later."""

from abc import ABC, abstractmethod
from math import inf, ulp

import numpy as np

from service.core import transfers
from service.core.forecast.table import Column, Mask
from service.core.line.groups import rounded_need
from service.core.machines import Machine
from service.core.placement import Option, PlacementContext, Turn
from service.core.pool import Pool
from service.core.resources import covers
from service.core.specs import Need
from service.core.task import Task
from service.core.workflow import Workflow
from service.scheduling.depths import depths_for
from service.scheduling.filters import suitable_machines
from service.scheduling.permit.base import Deferred, Permit
from service.scheduling.permit.reservations import Reservations
from service.scheduling.permit.room import Room
from service.scheduling.transaction import Transaction

# Past `Depths.reservations`, only the first of each owner's tasks with another need reserves room,
# up to this many in all. The others' waits are only estimated, from the work ahead of them.
MOST_RESERVATIONS = 128
SHORTEST_WAIT = 1e-3
_NEEDS_KEPT = 256


class BackfillPermit(Permit, ABC):
    """Permits a task only where it fits now, and ends before any room that it takes is reserved.

    With `lookahead`, it may come that many seconds early, unless it needs GPUs: their indices are
    given out only when they are free.
    """

    defers = True

    def __init__(self, pool: Pool, now: float, lookahead: float = 0.0) -> None:
        super().__init__(pool, now)
        self.depths = depths_for(len(pool.fleet.machines))
        self._lookahead = lookahead
        self._reservations = Reservations(pool.forecast.table(now))
        self._reserved_slots = np.zeros(len(pool.fleet.machines))
        self._reserved_finishes: dict[Workflow, float] = {}
        self._reserved_needs: set[tuple[str | None, Need]] = set()
        # The latest start that is reserved for each rounded need, and for how long the tasks that
        # have since been deferred without a reservation would fill the pool.
        self._latest_starts: dict[Need, float] = {}
        self._backlog_seconds = 0.0
        self._holders_backlog: Column | float = 0.0
        # The needs that are reserved in each row.
        self._reserved_on: dict[int, set[Need]] = {}
        # For each row that was given a task in this cycle: the longest one's cautious and expected
        # seconds there.
        self._just_started: dict[int, tuple[float, float]] = {}
        self._never_ending: set[Task] = set()
        self._rooms: dict[Need, Room] = {}
        # Of the task in turn: where it is permitted, and whether its run time is known.
        self._permitted: Mask = np.zeros(0, np.bool_)
        self._is_known = False
        self._cautious_seconds: Column = np.zeros(0)

    def may_wait(self, task: Task) -> bool:
        return True

    def has_room_for(self, need: Need) -> bool:
        """Say whether a task with this need could be placed now, if nothing were reserved."""
        if not self._lookahead and need.candidates is not None:
            table = self._pool.forecast.room(self.now)
            # Such needs can be many, and most have no free slot at all.
            rows = (table.rows[each] for each in need.candidates if each in table.rows)
            if all(table.free_slots[row] < need.slots for row in rows):
                return False
        return self._room_for(need).exists

    def may_reserve(self, owner: str | None, need: Need) -> bool:
        if len(self.reserved) < self.depths.reservations:
            return True
        is_first = (owner, rounded_need(need)) not in self._reserved_needs
        return is_first and len(self.reserved) < MOST_RESERVATIONS

    def pass_over(self, task: Task, count: float = 1, share: float = 1) -> None:
        """Count that many tasks like this one, and that share of them as ahead of all to come."""
        seconds = self._pool.fleet.seconds_for(1.0, task.spec.extras) * task.workload
        self._backlog_seconds += count * share * seconds
        if any(source.id is not None for source in task.spec.inputs):
            self._queue_at_holders(task, count)

    def _queue_at_holders(self, task: Task, count: float) -> None:
        """Count readers as waiting for the machines that have their files, and not for all.

        So a later reader fetches a file once the wait for those machines is the longer.
        """
        pool, table = self._pool, self._pool.forecast.table(self.now)
        workflow = pool.running[task.workflow_id]
        fetches = transfers.seconds_to_each(pool, workflow, task, table, self.now)
        holders = (fetches < fetches.max() / 2) & suitable_machines(table, task.spec.need)
        if capacity := float((table.speeds * table.slots)[holders].sum()):
            self._holders_backlog += holders * (count * task.workload * task.spec.slots / capacity)

    def context_for(self, pool: Pool, workflow: Workflow, task: Task) -> PlacementContext:
        return PlacementContext(pool, workflow, task, self.now, self._find_starts)

    def narrow(self, context: PlacementContext) -> None:
        # Without a run time, nothing says that waiting for a better machine would pay.
        if not self._is_known and (self._permitted & context.allowed).any():
            context.rule_out("no_room", ~self._permitted)
        workflow, task = context.workflow, context.task
        context.turn = Turn(
            permitted=self._permitted,
            reserved=self.reserved,
            reserved_slots=self._reserved_slots,
            reserved_finish=self._reserved_finishes.get(workflow, -inf),
            is_protected=self.precedence.protects(workflow, task) or not self.may_wait(task),
        )

    def defer(
        self, transaction: Transaction, context: PlacementContext, option: Option
    ) -> Deferred | None:
        task, owner, need = context.task, context.workflow.owner, context.need
        row = context.table.rows[option.machine.id]
        if self._permitted[row] or not self.may_wait(task):
            return self._grant(context, option)
        if is_reserved := self.may_reserve(owner, need):
            self._reserve(context, option)
            self.reserved.add(task)
            if need not in (needs := self._reserved_on.setdefault(row, set())):
                needs.add(need)
                self._distrust_guesses(option.machine, need)
            self._reserved_needs.add((owner, rounded := rounded_need(need)))
            self._latest_starts[rounded] = max(option.start, self._latest_starts.get(rounded, -inf))
        else:
            self.pass_over(task)
        again = self._look_again_by(transaction, context, option)
        again = max(again, self.now + max(SHORTEST_WAIT, ulp(self.now)))
        return Deferred(task, again, option, is_reserved, self.has_room_for(need))

    @abstractmethod
    def _look_again_by(
        self, transaction: Transaction, context: PlacementContext, option: Option
    ) -> float:
        """Return when to look at a deferred task again, if no completion has come by then."""

    def _reserve(self, context: PlacementContext, option: Option) -> None:
        task, workflow, finishes = context.task, context.workflow, self._reserved_finishes
        self._reservations.add(task.spec, option)
        self._reserved_slots[context.table.rows[option.machine.id]] += task.spec.slots
        path_end = option.finish + task.path_after / self._pool.fleet.fastest
        finishes[workflow] = max(path_end, finishes.get(workflow, -inf))

    def _grant(self, context: PlacementContext, option: Option) -> Deferred | None:
        self.granted.add(task := context.task)
        self._rooms.clear()
        row = context.table.rows[option.machine.id]
        if self._is_known and option.start <= self.now:
            seconds = self._cautious_seconds.item(row), context.seconds.item(row)
            self._just_started[row] = max(seconds, self._just_started.get(row, seconds))
        reserved = () if self._is_known else self._reserved_on.get(row, ())
        if not all(_is_at_least(task, need) for need in reserved):
            self._count_as_never_ending(task, option.machine, option.finish)
        return None

    def _distrust_guesses(self, machine: Machine, reserved: Need) -> None:
        """Keep later tasks from counting on the end of a narrow task of unknown run time.

        Each would otherwise be let into the same spare room, and together they would delay the
        task that has just reserved.
        """
        pool = self._pool
        for task in machine.running if reserved.slots > 1 or reserved.resources else ():
            if not (
                pool.estimates.knows(task.spec)
                or task in self._never_ending
                or _is_at_least(task, reserved)
            ):
                self._count_as_never_ending(task, machine, pool.forecast.finish(task, self.now))

    def _count_as_never_ending(self, task: Task, machine: Machine, guessed_finish: float) -> None:
        self._never_ending.add(task)
        self._reservations.add(task.spec, Option(machine, guessed_finish, inf))

    def _room_for(self, need: Need) -> Room:
        if (room := self._rooms.get(need)) is None:
            if len(self._rooms) == _NEEDS_KEPT:
                self._rooms.clear()
            table = self._pool.forecast.room(self.now)
            room = self._rooms[need] = Room(table, need, self.now, self._lookahead)
        return room

    def _find_starts(self, context: PlacementContext) -> Column:
        task, need = context.task, context.need
        room = self._room_for(need)
        cautious = context.cautious_workload
        seconds = cautious / context.speeds
        if task.spec.inputs:
            seconds += context.transfer_seconds
        self._cautious_seconds = seconds
        windows = self._windows(seconds)
        starts = self._reservations.earliest_starts(
            task.spec, room.not_before, windows, room.starts
        )
        room.starts = starts
        self._is_known, self._permitted = cautious < inf, starts <= room.permitted_until
        if self._lookahead and not self._is_known:
            # Guesses would add up to a long queue.
            self._permitted &= ~context.table.has_queue
        if not self.may_reserve(context.workflow.owner, need):
            backlog = np.maximum(self._backlog_seconds, self._holders_backlog)
            behind = self._latest_starts.get(rounded_need(need), self.now) + backlog
            starts = np.where(self._permitted, starts, np.maximum(starts, behind))
        return starts

    def _windows(self, cautious_seconds: Column) -> Column:
        """Return for how long a task must fit on each machine.

        A reservation behind a task that starts now is no safer than that task's own estimate. So
        a task that is no longer may run beside it, or the rest of the machine would stand idle.
        """
        rows = self._just_started.keys() & self._reserved_on.keys()
        windows = cautious_seconds.copy() if rows else cautious_seconds
        for row in rows:
            cautious, expected = self._just_started[row]
            if expected < windows[row] <= cautious:
                windows[row] = expected
        return windows


def _is_at_least(task: Task, need: Need) -> bool:
    return task.spec.slots >= need.slots and covers(dict(task.spec.resources), need.resources)
