"""Fits speeds and workloads together, over the first tasks of a pool that declares neither.

The Kalman filter keeps no covariances. So it takes a type that first ran on a slow machine for a
heavy one, and does not correct that when it finds the machine to be slow.

The fit ends early at a task with a hint or no type, at a machine with a speed or a kind, and once a
speed-up or a change is found or run times are taught. While it lasts, a machine's only run time is
believed, so equal machines can seem unequal at first if run times scatter widely.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import log, sqrt
from statistics import fmean
from typing import NamedTuple

from service.core.forecast.run_times.runs import TypeKey
from service.core.forecast.run_times.speeds import UNKNOWN_VARIANCE, Speeds
from service.core.forecast.run_times.task_types import OF_A_SIZE, TypeTerm
from service.core.forecast.run_times.terms import CLIP, clipped
from service.core.task import Task

MAX_TIMINGS = 100
# Each fit starts from the one before, so a few sweeps are enough.
_SWEEPS = 20
# A machine's only task may have hung.
_LARGEST_TERM = CLIP * sqrt(UNKNOWN_VARIANCE)


class Timing(NamedTuple):
    """One finished task. The numbers are logarithms."""

    type: str | None
    machine_id: str
    # Its workload, if the machine's term were 0.
    value: float
    size: float | None


class Fit(NamedTuple):
    machine_terms: dict[str, float]
    # How far each type's term must move to go with those.
    type_shifts: dict[str | None, float]


class _TypeLine:
    """A line in the logarithm of size through one type's timings."""

    def __init__(self, term: TypeTerm, timings: Sequence[Timing]) -> None:
        self.term, self.timings = term, timings
        self.variance = term.noise + term.between
        sizes = [each.size for each in timings if each.size is not None]
        centre = fmean(sizes) if sizes else 0.0
        self._sizes = [0.0 if each.size is None else each.size - centre for each in timings]
        self._slope = OF_A_SIZE.mean
        self.weights = [1 / self.variance] * len(timings)
        self.expected: list[float] = []

    def update(self, machine_terms: Mapping[str, float]) -> None:
        """Fit the line to these speeds, and then weigh outliers less, by Huber's loss."""
        values = [each.value + machine_terms[each.machine_id] for each in self.timings]
        rows = list(zip(self.weights, self._sizes, values, strict=True))
        level = sum(w * (value - self._slope * size) for w, size, value in rows) / sum(self.weights)
        prior = 1 / OF_A_SIZE.variance
        rise = prior * OF_A_SIZE.mean + sum(w * size * (value - level) for w, size, value in rows)
        self._slope = rise / (prior + sum(w * size * size for w, size, _ in rows))
        self.expected = [level + self._slope * size for size in self._sizes]
        limit = CLIP * sqrt(self.variance)
        self.weights = [
            limit / max(limit, abs(value - expected)) / self.variance
            for value, expected in zip(values, self.expected, strict=True)
        ]

    def shift(self) -> float:
        term = self.term
        return fmean(self.expected) - fmean(
            term.mean if each.size is None else term.prior(each.size)[0] for each in self.timings
        )


class ColdStart:
    """A pool's first timings, for as long as each has a type, and no hint, speed or kind."""

    def __init__(self, timings: Iterable[Timing] = ()) -> None:
        self.timings = list(timings)

    def add(self, task: Task, machine_id: str, seconds: float, speeds: Speeds) -> bool:
        """Take in a finished task. Return False if that ends the cold start."""
        size = None if task.size_is_inherited else task.log_size
        value = log(seconds) + log(speeds.terms[machine_id].base)
        self.timings.append(Timing(task.spec.type, machine_id, value, size))
        if (
            len(self.timings) > MAX_TIMINGS
            or task.spec.workload is not None
            or task.spec.type is None
            or not all(speeds.is_undeclared(each.machine_id) for each in self.timings)
        ):
            self.end()
        return bool(self.timings)

    def end(self) -> None:
        self.timings.clear()

    def fit(self, speeds: Speeds, types: Mapping[TypeKey, TypeTerm]) -> Fit:
        """Return the most probable terms, by least squares on types and on machines in turn."""
        by_type = defaultdict[str | None, list[Timing]](list)
        for each in self.timings:
            by_type[each.type].append(each)
        lines = {name: _TypeLine(types[name, False], own) for name, own in by_type.items()}
        terms = {each.machine_id: speeds.terms[each.machine_id].published for each in self.timings}
        for _ in range(_SWEEPS):
            sums = dict.fromkeys(terms, speeds.level / UNKNOWN_VARIANCE)
            weights = dict.fromkeys(terms, 1 / UNKNOWN_VARIANCE)
            for line in lines.values():
                line.update(terms)
                for each, weight, at in zip(line.timings, line.weights, line.expected, strict=True):
                    sums[each.machine_id] += weight * (at - each.value)
                    weights[each.machine_id] += weight
            terms = {name: clipped(sums[name] / weights[name], _LARGEST_TERM) for name in terms}
        return Fit(terms, {name: line.shift() for name, line in lines.items()})
