"""A pool's machines as columns, so that a decision needs no Python loop over them."""

from collections.abc import Iterable, Mapping
from itertools import accumulate
from math import inf

import numpy as np
from numpy.typing import NDArray

from service.core.machines import Machine, SlotPlan

Column = NDArray[np.float64]
Mask = NDArray[np.bool_]

_LABEL_SETS_KEPT = 256
# Bounds the memory that a task with inputs on thousands of machines takes.
_HOLDERS_AT_ONCE = 64


class FleetTable:
    """Only plans and speeds change in it. Any other change to a machine needs a new table."""

    def __init__(self, machines: list[Machine]) -> None:
        self.machines = machines
        self.rows = {machine.id: row for row, machine in enumerate(machines)}
        specs = [machine.spec for machine in machines]
        self.copy_speeds()
        self.slots = np.array([spec.slots for spec in specs], np.int64)
        self._bandwidths = np.array([spec.bandwidth or inf for spec in specs], float)
        # These two are None where they would rule out nothing.
        draining = [machine.state != "active" for machine in machines]
        self.draining = np.array(draining) if any(draining) else None
        ends = [inf if spec.available_until is None else spec.available_until for spec in specs]
        self.available_until = np.array(ends) if min(ends, default=inf) < inf else None
        # When each slot is free, one machine's after another's.
        self._first_slots = [0, *accumulate(spec.slots for spec in specs)]
        self.first_slots = np.array(self._first_slots)
        self.slot_free_at = np.zeros(self._first_slots[-1])
        self._without_labels: dict[tuple[str, ...], Mask] = {}

    def copy_speeds(self) -> None:
        self.speeds = np.array([machine.speed for machine in self.machines], float)
        self.bands = np.array([machine.band for machine in self.machines], np.int64)

    def copy_plan(self, machine: Machine) -> None:
        first, free_at = self._first_slots[self.rows[machine.id]], machine.plan.free_at
        if len(free_at) == 1:
            self.slot_free_at[first] = free_at[0]
        else:
            self.slot_free_at[first : first + len(free_at)] = free_at

    def free_at(self, slots: int = 1, plans: Mapping[Machine, SlotPlan] | None = None) -> Column:
        """When each machine has that many slots free, or all that it has. It is not to be changed.

        `plans` stands in for some machines' own.
        """
        if len(self.slot_free_at) == len(self.machines) and not plans:
            return self.slot_free_at
        free_at: Column = self.slot_free_at[
            self.first_slots[:-1] + np.minimum(self.slots, slots) - 1
        ]
        for machine, plan in (plans or {}).items():
            free_at[self.rows[machine.id]] = plan.free_at[min(slots, machine.spec.slots) - 1]
        return free_at

    def not_among(self, machine_ids: Iterable[str]) -> Mask:
        mask = np.ones(len(self.machines), np.bool_)
        mask[[self.rows[each] for each in machine_ids if each in self.rows]] = False
        return mask

    def without(self, labels: tuple[str, ...]) -> Mask:
        if labels not in self._without_labels:
            if len(self._without_labels) == _LABEL_SETS_KEPT:
                self._without_labels.clear()
            needed = {*labels}
            lacking = [not needed.issubset(machine.spec.labels) for machine in self.machines]
            self._without_labels[labels] = np.array(lacking, np.bool_)
        return self._without_labels[labels]

    def seconds_to_fetch(self, sizes: Mapping[Machine | None, float]) -> Column:
        """`MachineSpec.seconds_to_fetch` for every machine, summed over those that hold bytes."""
        held = np.array(
            [
                (size, m.spec.bandwidth or inf, self.rows.get(m.id, -1)) if m else (size, inf, -1)
                for m, size in sizes.items()
            ]
        )
        seconds, rows = np.zeros(len(self.machines)), np.arange(len(self.machines))
        for first in range(0, len(held), _HOLDERS_AT_ONCE):
            size, bandwidth, row = held[first : first + _HOLDERS_AT_ONCE].T[..., None]
            seconds += (size * (row != rows) / np.minimum(bandwidth, self._bandwidths)).sum(axis=0)
        return seconds
