"""A pool's machines as columns, so that a decision needs no Python loop over them."""

from collections.abc import Iterable, Mapping
from itertools import accumulate
from math import inf

import numpy as np
from numpy.typing import NDArray

from service.core.machines import Machine

Column = NDArray[np.float64]
Mask = NDArray[np.bool_]

# Bounds the candidates that a policy scores when every machine has its own speed.
MAX_SPEED_BANDS = 8
_LABEL_SETS_KEPT = 256
# Bounds the memory that a task with inputs on thousands of machines takes.
_HOLDERS_AT_ONCE = 64


class FleetTable:
    """A row for each machine that is not lost.

    It is built again when a declaration or a state changes. Only free times and speeds are
    updated in between, so any other column must hold what is declared.
    """

    def __init__(self, machines: list[Machine]) -> None:
        self.machines = machines
        self.rows = {machine.id: row for row, machine in enumerate(machines)}
        specs = [machine.spec for machine in machines]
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
        self.slot_free_at = np.zeros(self.first_slots[-1])
        self._without_labels: dict[tuple[str, ...], Mask] = {}
        self.copy_speeds()

    def copy_speeds(self) -> None:
        """Read the speeds, and sort the active machines into bands."""
        self.speeds = np.array([machine.speed for machine in self.machines], float)
        active = np.arange(len(self.machines))
        if self.draining is not None:
            active = active[~self.draining]
        self.bands = np.zeros(len(self.machines), np.int64)
        self.bands[active] = speed_bands(self.speeds[active])
        by_band = active[self.bands[active].argsort(kind="stable")]
        self.active_by_band = [self.machines[row] for row in by_band.tolist()]

    def copy_free_at(self, row: int, free_at: list[float]) -> None:
        first = self._first_slots[row]
        if len(free_at) == 1:  # The usual case, in which a slice costs several times as much.
            self.slot_free_at[first] = free_at[0]
        else:
            self.slot_free_at[first : first + len(free_at)] = free_at

    def slots_of(self, row: int) -> slice:
        """Return where a machine's slots are in `slot_free_at`."""
        return slice(self._first_slots[row], self._first_slots[row + 1])

    def free_at(self, slots: int = 1, reserved: Column | None = None) -> Column:
        """Return when each machine has that many slots free, or all that it has. Do not change it.

        `reserved` stands in for `slot_free_at`, except where it is NaN.
        """
        places: slice | NDArray[np.int64] = slice(None)
        if len(self.slot_free_at) > len(self.machines):
            places = self.first_slots[:-1] + np.minimum(self.slots, slots) - 1
        if reserved is None:
            return self.slot_free_at[places]
        return np.where(np.isnan(reserved[places]), self.slot_free_at[places], reserved[places])

    def not_among(self, machine_ids: Iterable[str]) -> Mask:
        mask = np.ones(len(self.machines), np.bool_)
        mask[[self.rows[each] for each in machine_ids if each in self.rows]] = False
        return mask

    def without(self, labels: tuple[str, ...]) -> Mask:
        """Return which machines lack any of the labels."""
        if labels not in self._without_labels:
            if len(self._without_labels) == _LABEL_SETS_KEPT:
                self._without_labels.clear()
            needed = {*labels}
            lacking = [not needed.issubset(machine.spec.labels) for machine in self.machines]
            self._without_labels[labels] = np.array(lacking, np.bool_)
        return self._without_labels[labels]

    def seconds_to_fetch(self, sizes: Mapping[Machine | None, float]) -> Column:
        """Return `MachineSpec.seconds_to_fetch` for every machine, summed over the holders."""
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


def speed_bands(speeds: Column) -> NDArray[np.int64]:
    """Number each speed's band, from 0 for the fastest. Where there are many, neighbours share."""
    distinct, ranks = np.unique(-speeds, return_inverse=True)
    return ranks * min(len(distinct), MAX_SPEED_BANDS) // max(len(distinct), 1)
