"""A pool's machines as columns, so that a decision needs no Python loop over them."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import accumulate
from math import inf
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from service.core.failures import Place
from service.core.forecast.timeline import Timeline
from service.core.machines import Machine
from service.core.resources import SLOTS, TOLERANCE, Resources
from service.core.specs import Need, kind_key

Column = NDArray[np.float64]
Mask = NDArray[np.bool_]
_Result = TypeVar("_Result")

# Bounds the candidates that a policy scores when every machine has its own speed.
MAX_SPEED_BANDS = 8
_LABEL_SETS_KEPT, _RESULTS_KEPT = 256, 384
# Bounds the memory that a task with inputs on thousands of machines takes.
_HOLDERS_AT_ONCE = 64


class Suitability(NamedTuple):
    """The machines that meet a need, and for each reason those that it is the first to rule out."""

    suitable: Mask
    exclusions: dict[str, Mask]


class FleetTable:
    """A row for each machine that is not lost.

    It is built again when a declaration or a state changes. Only what is free and the speeds are
    updated in between, so any other column must hold what is declared.
    """

    def __init__(self, machines: list[Machine]) -> None:
        self.machines = machines
        self.rows = {machine.id: row for row, machine in enumerate(machines)}
        specs = [machine.spec for machine in machines]
        self.slots = np.array([spec.slots for spec in specs], np.int64)
        self._bandwidths = np.array([spec.bandwidth or inf for spec in specs], float)
        # These three are None where they would rule out nothing.
        draining = [machine.state != "active" for machine in machines]
        self.draining = np.array(draining) if any(draining) else None
        cordoned = [machine.cordoned for machine in machines]
        self.cordoned = np.array(cordoned) if any(cordoned) else None
        ends = [inf if spec.available_until is None else spec.available_until for spec in specs]
        self.available_until = np.array(ends) if min(ends, default=inf) < inf else None
        # When each slot is free, one machine's after another's.
        self._first_slots = [0, *accumulate(spec.slots for spec in specs)]
        self.first_slots = np.array(self._first_slots)
        self.slot_free_at = np.zeros(self.first_slots[-1])
        # A column for each resource: what is declared, and what is free when each slot is.
        names = sorted({name for spec in specs for name, _ in spec.resources})
        self.columns = {name: column for column, name in enumerate(names)}
        self.resources = np.zeros((len(machines), len(names)))
        for row, spec in enumerate(specs if names else ()):
            self.resources[row] = self.amounts(spec.resources)
        self.slot_resources = np.zeros((len(self.slot_free_at), len(names)))
        self.totals = dict(zip(names, self.resources.sum(axis=0).tolist(), strict=True))
        self.totals[SLOTS] = len(self.slot_free_at)
        # What no task holds or is queued for, whatever the estimates say. See `Forecast.room`.
        self.free_slots = np.zeros(len(machines), np.int64)
        self.has_queue = np.zeros(len(machines), np.bool_)
        self.free_resources = np.zeros_like(self.resources)
        self._by_need: dict[tuple[object, Need], Any] = {}
        self._without_labels: dict[tuple[str, ...], Mask] = {}
        self.copy_speeds()

    @cached_property
    def cleared_at(self) -> Column:
        return np.array([machine.cleared_at for machine in self.machines], float)

    @cached_property
    def mean_seconds_per_byte(self) -> float:
        return float((1 / self._bandwidths).mean()) if self.machines else 0.0

    @cached_property
    def rows_by_kind(self) -> dict[str, list[int]]:
        """The rows of each `MachineSpec.kind_key`."""
        rows: dict[str, list[int]] = {}
        for row, machine in enumerate(self.machines):
            rows.setdefault(machine.spec.kind_key, []).append(row)
        return rows

    @cached_property
    def kinds_set_apart(self) -> list[str]:
        """The kinds on which types are tried. A pool of one kind has none."""
        kinds = self.rows_by_kind
        apart = [kind for kind, rows in kinds.items() if self.machines[rows[0]].spec.is_set_apart]
        return apart if len(kinds) > 1 else []

    def rows_of(self, place: Place) -> list[int]:
        is_kind, name = place
        if is_kind:
            return self.rows_by_kind.get(kind_key(name), [])
        return [self.rows[name]] if name in self.rows else []

    def speeds_with(self, speedups: Mapping[str, float]) -> Column:
        """Return the speeds for a type that has these factors by kind."""
        speeds = self.speeds.copy()
        for kind, factor in speedups.items():
            speeds[self.rows_by_kind.get(kind, [])] *= factor
        return speeds

    def copy_speeds(self) -> None:
        """Read the speeds, and sort the active machines into bands."""
        self.speeds = np.array([machine.speed for machine in self.machines], float)
        active = np.arange(len(self.machines))
        if self.draining is not None or self.cordoned is not None:
            active = np.flatnonzero([machine.takes_work for machine in self.machines])
        self.bands = np.zeros(len(self.machines), np.int64)
        self.bands[active] = speed_bands(self.speeds[active])
        by_band = active[self.bands[active].argsort(kind="stable")]
        self.active_by_band = [self.machines[row] for row in by_band.tolist()]

    def copy_timeline(self, row: int, timeline: Timeline) -> None:
        first, free_at = self._first_slots[row], timeline.free_at
        if timeline.holdings:
            free, start = (
                timeline.holdings.free_at(free_at, self.columns),
                first * len(self.columns),
            )
            self.slot_resources.ravel()[start : start + len(free)] = free
        if len(free_at) == 1:  # The usual case, in which a slice costs several times as much.
            self.slot_free_at[first] = free_at[0]
        else:
            self.slot_free_at[first : first + len(free_at)] = free_at

    def copy_room(self, row: int) -> None:
        machine = self.machines[row]
        self.has_queue[row] = bool(machine.waiting)
        self.free_slots[row] = 0 if machine.waiting else machine.spec.slots - machine.busy_slots
        if machine.spec.resources:
            self.free_resources[row] = self.amounts(machine.free_resources.items())

    def cached(self, function: "Callable[[FleetTable, Need], _Result]", need: Need) -> _Result:
        """Return the result of a function that reads only what is declared. Do not change it."""
        result: _Result | None = self._by_need.get((function, need))
        if result is None:
            if len(self._by_need) >= _RESULTS_KEPT:
                self._by_need.clear()
            result = self._by_need[function, need] = function(self, need)
        return result

    def amounts(self, resources: Iterable[tuple[str, float]]) -> Column:
        """Return the amounts in the order of `columns`, less those that no machine has."""
        amounts = np.zeros(len(self.columns))
        for name, amount in resources:
            if name in self.columns:
                amounts[self.columns[name]] = amount
        return amounts

    def needed(self, need: Need) -> Column:
        """Return the `amounts` of a need. Do not change them."""
        return self.cached(_amounts_needed, need)

    def short_of(self, resources: Resources, available: Column) -> Mask:
        """Return which rows of `available` lack any of the amounts."""
        short = np.zeros(len(available), np.bool_)
        for name, amount in resources:
            column = self.columns.get(name)
            short |= column is None or available[:, column] < amount - TOLERANCE
        return short

    def has_room(self, need: Need) -> Mask:
        """Return where the need fits beside every task that has not been reported ended."""
        has_room: Mask = self.free_slots >= need.slots
        if need.resources:
            has_room &= ~self.short_of(need.resources, self.free_resources)
        return has_room

    def free_at(self, slots: int = 1, resources: Resources = ()) -> Column:
        """Return when each machine has that much free, or all that it has. Do not change it."""
        if len(self.slot_free_at) == len(self.machines):
            return self.slot_free_at
        counts = np.minimum(self.slots, slots)
        if resources:
            # A machine's free resources only grow from one of its slots' times to the next.
            short = self.short_of(resources, self.slot_resources)
            too_early = np.add.reduceat(short, self.first_slots[:-1], dtype=np.int64)
            counts = np.clip(too_early + 1, counts, self.slots)
        free_at: Column = self.slot_free_at[self.first_slots[:-1] + counts - 1]
        return free_at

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


def _amounts_needed(table: FleetTable, need: Need) -> Column:
    return table.amounts(need.resources)


def speed_bands(speeds: Column) -> NDArray[np.int64]:
    """Number each speed's band, from 0 for the fastest. Where there are many, neighbours share."""
    distinct, ranks = np.unique(-speeds, return_inverse=True)
    return ranks * min(len(distinct), MAX_SPEED_BANDS) // max(len(distinct), 1)
