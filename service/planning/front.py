"""Pareto fronts of points, each of which is a row of makespan and cost."""

import moocore
import numpy as np

from service.planning.problem import Problem
from service.policies.arrays import Doubles, Ints

_MAX_FRONT_SIZE = 400
_BITS_COMPARED = 36


def rounded(points: Doubles) -> Doubles:
    """Round off the last bits, so that sums in another order do not look like a trade-off."""
    fractions, exponents = np.frexp(points)
    digits = np.round(np.ldexp(fractions, _BITS_COMPARED))
    return np.asarray(np.ldexp(digits, exponents - _BITS_COMPARED))


def non_dominated(points: Doubles, limit: int | None = None) -> Ints:
    """Return the indices of the front, fastest first. Of equal points, the first is kept."""
    makespans, costs = rounded(points).T
    ranked = np.lexsort([costs, makespans])
    kept = ranked[np.diff(np.minimum.accumulate(costs[ranked]), prepend=np.inf) < 0]
    return kept if limit is None else kept[thinned(points[kept], limit)]


def thinned(points: Doubles, count: int) -> Ints:
    """Return the indices of at most `count` points of a front: its ends, and what adds most."""
    kept = np.arange(len(points))
    while len(kept) > max(count, 2):
        steps = np.abs(np.diff(points[kept], axis=0))
        kept = np.delete(kept, 1 + np.argmin(steps[1:, 0] * steps[:-1, 1]))
    return kept[:count]


def knee(points: Doubles) -> int:
    """Return the index of the point nearest to the ideal one, with each axis scaled to 1."""
    span = np.ptp(points, axis=0)
    return int(np.hypot(*((points - points.min(0)) / np.where(span > 0, span, 1)).T).argmin())


def hypervolume(points: Doubles, among: Doubles) -> float:
    """Return the area that `points` dominate, on axes where the front of `among` spans 0 to 1.

    The reference point is (1.1, 1.1). An axis on which that front is flat spans its own value.
    """
    front = among[non_dominated(among)]
    best, span = front.min(0), np.ptp(front, axis=0)
    span = np.where(span > 0, span, np.where(best > 0, best, 1))
    return float(moocore.hypervolume((points - best) / span, ref=[1.1, 1.1]))


class Front:
    """The non-dominated schedules found so far, fastest first."""

    def __init__(self, problem: Problem) -> None:
        self.points: Doubles = np.empty((0, 2))
        self.orders: Ints = np.empty((0, problem.task_count), np.int64)
        self.machines: Ints = np.empty((0, problem.task_count), np.int64)
        # The first method that reached each point.
        self.methods: list[str] = []

    def __len__(self) -> int:
        return len(self.points)

    def add(self, points: Doubles, orders: Ints, machines: Ints, method: str) -> None:
        known = len(self)
        merged = np.vstack([self.points, points])
        kept = non_dominated(merged, _MAX_FRONT_SIZE)
        if (kept < known).all():
            return
        self.points = merged[kept]
        self.orders = np.vstack([self.orders, orders])[kept]
        self.machines = np.vstack([self.machines, machines])[kept]
        self.methods = [self.methods[at] if at < known else method for at in kept.tolist()]
