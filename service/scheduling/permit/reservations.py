"""The room that one cycle keeps for tasks that wait, and the earliest start that respects it."""

from math import inf, nextafter

import numpy as np

from service.core.forecast.table import FleetTable
from service.core.placement import Option
from service.core.resources import TOLERANCE
from service.core.specs import TaskSpec
from service.policies.arrays import Doubles, Ints
from service.policies.compiled import also_compiled, compiled

# The columns of a change: its machine's row, its time, and by how many slots the reserved room
# changes. The table's resources follow.
_ROW, _TIME, _SLOTS, _RESOURCES = range(4)
NO_STARTS = np.zeros(0)


class Reservations:
    """Each reservation is two changes of its machine's reserved room, sorted by row and time."""

    def __init__(self, table: FleetTable) -> None:
        self._table = table
        self._changes = no_reservations(len(table.columns))

    def add(self, spec: TaskSpec, option: Option) -> None:
        row, amounts = self._table.rows[option.machine.id], self._table.needed(spec.need)
        # Even a task that takes no time must keep others from running across its start.
        finish = max(option.finish, nextafter(option.start, inf))
        self._changes = with_reservation(
            self._changes, row, float(option.start), float(finish), spec.slots, amounts
        )

    def earliest_starts(
        self, spec: TaskSpec, not_before: Doubles, seconds: Doubles, earlier: Doubles = NO_STARTS
    ) -> Doubles:
        """Return when each machine has room for the task for that long, which may be for ever.

        A machine that is too small gets the time from which it is idle. Given an `earlier` result
        for the same need and room, only the machines with reservations are worked out again.
        """
        table = self._table
        return find_earliest_starts(
            table.first_slots,
            table.slot_free_at,
            table.slot_resources,
            self._changes,
            spec.slots,
            table.needed(spec.need),
            not_before,
            seconds,
            earlier,
        )


@also_compiled
def no_reservations(resources: int) -> Doubles:
    return np.empty((0, _RESOURCES + resources))


@compiled
def with_reservation(
    changes: Doubles, row: int, start: float, finish: float, slots: int, amounts: Doubles
) -> Doubles:
    merged, old, new = np.empty((len(changes) + 2, changes.shape[1])), 0, 0
    for place in range(len(merged)):
        time, sign = (start, 1.0) if new == 0 else (finish, -1.0)
        if new == 2 or (
            old < len(changes) and (changes[old, _ROW], changes[old, _TIME]) <= (float(row), time)
        ):
            for column in range(changes.shape[1]):
                merged[place, column] = changes[old, column]
            old += 1
        else:
            merged[place, _ROW], merged[place, _TIME] = row, time
            merged[place, _SLOTS] = sign * slots
            for column in range(len(amounts)):
                merged[place, _RESOURCES + column] = sign * amounts[column]
            new += 1
    return merged


@compiled
def find_earliest_starts(
    first_slots: Ints,
    slot_free_at: Doubles,
    slot_resources: Doubles,
    changes: Doubles,
    slots: int,
    amounts: Doubles,
    not_before: Doubles,
    seconds: Doubles,
    earlier: Doubles,
) -> Doubles:
    """Sweep each machine's time forward, through its slots coming free and its changes."""
    starts, reserved, change = np.empty(len(seconds)), np.empty(changes.shape[1]), 0
    for row in range(len(starts)):
        while change < len(changes) and changes[change, _ROW] < row:
            change += 1
        if len(earlier) and (change == len(changes) or changes[change, _ROW] > row):
            starts[row] = earlier[row]
            continue
        for column in range(len(reserved)):
            reserved[column] = 0.0
        first, end = first_slots[row], first_slots[row + 1]
        slot, time, start = first, not_before[row], np.inf
        while True:
            while slot < end and slot_free_at[slot] <= time:
                slot += 1
            next_change = np.inf
            while change < len(changes) and changes[change, _ROW] == row:
                if changes[change, _TIME] > time:
                    next_change = changes[change, _TIME]
                    break
                for column in range(_SLOTS, len(reserved)):
                    reserved[column] += changes[change, column]
                change += 1
            fits = slot - first - reserved[_SLOTS] >= slots
            for column in range(len(amounts)):
                if fits and amounts[column] > 0:
                    free = slot_resources[slot - 1, column] - reserved[_RESOURCES + column]
                    fits = amounts[column] <= free + TOLERANCE
            start = min(start, time) if fits else np.inf
            if fits and next_change >= start + seconds[row]:
                break
            # Room only grows between changes, so a task that fits goes straight to the next.
            next_time = next_change if fits or slot == end else min(next_change, slot_free_at[slot])
            if next_time == np.inf:
                start = time
                break
            time = next_time
        starts[row] = start
    return starts
