"""Where a need could be placed now, if nothing were reserved."""

from math import ulp

import numpy as np

from service.core.forecast.table import Column, FleetTable, Mask
from service.core.resources import GPU, TOLERANCE, amount_of
from service.core.specs import Need
from service.policies.arrays import Ints
from service.policies.compiled import allocation_free
from service.scheduling.filters import suitable_machines
from service.scheduling.permit.reservations import NO_STARTS

INSTANT = 1e-6


class Room:
    """It holds until the next task is placed."""

    __slots__ = ("exists", "not_before", "permitted_until", "starts")

    def __init__(self, table: FleetTable, need: Need, now: float, lookahead: float) -> None:
        # Now where it fits, and otherwise just after: a task that should be ending has not ended.
        self.not_before: Column = np.empty(len(table.machines))
        suitable = suitable_machines(table, need)
        self.exists = _fill_not_before(
            self.not_before,
            table.free_slots,
            table.free_resources,
            need.slots,
            table.needed(need),
            suitable,
            float(now),
            now + max(INSTANT, ulp(now)),
        )
        # The latest start that is permitted. With lookahead it is the queue's own, which does not
        # know of reservations.
        self.permitted_until: Column | float = now
        if lookahead and not amount_of(need.resources, GPU):
            in_queue = np.maximum(table.free_at(need.slots, need.resources), self.not_before)
            has_room = (self.not_before == now) | (in_queue - lookahead <= now)
            self.permitted_until = np.where(has_room, in_queue, now)
            self.exists = bool((has_room & suitable).any())
        # The earliest starts of the latest task that had this need.
        self.starts = NO_STARTS


@allocation_free
def _fill_not_before(
    not_before: Column,
    free_slots: Ints,
    free_resources: Column,
    slots: int,
    amounts: Column,
    suitable: Mask,
    now: float,
    just_after: float,
) -> bool:
    """Fill it in, and say whether the need fits any suitable machine now."""
    exists = False
    for row in range(len(not_before)):
        fits = free_slots[row] >= slots
        for column in range(len(amounts)):
            if amounts[column] > 0 and free_resources[row, column] < amounts[column] - TOLERANCE:
                fits = False
        not_before[row] = now if fits else just_after
        exists |= fits and suitable[row]
    return exists
