"""The non-dominated schedules found so far."""

import moocore
import numpy as np

from service.planning.problem import Problem
from service.policies.arrays import Doubles, Ints

_MOST_KEPT = 400
# Sums in another order differ in their last bits, which must not count as a trade-off.
_BITS_COMPARED = 36


def comparable(points: Doubles) -> Doubles:
    fractions, exponents = np.frexp(points)
    digits = np.round(np.ldexp(fractions, _BITS_COMPARED))
    rounded: Doubles = np.ldexp(digits, exponents - _BITS_COMPARED)
    return rounded


def non_dominated(points: Doubles) -> Ints:
    """Their positions, fastest first. Of equal points, the earliest stays."""
    makespans, costs = comparable(points).T
    ranked = np.lexsort([costs, makespans])
    is_cheaper = np.diff(np.minimum.accumulate(costs[ranked]), prepend=np.inf) < 0
    return ranked[is_cheaper]


def thinned(points: Doubles, count: int) -> Ints:
    """The positions of at most `count` points of a front: its ends, and those that add most."""
    kept = np.arange(len(points))
    while len(kept) > max(count, 2):
        steps = np.abs(np.diff(points[kept], axis=0))
        kept = np.delete(kept, 1 + np.argmin(steps[1:, 0] * steps[:-1, 1]))
    return kept[:count]


def balanced(points: Doubles) -> int:
    """The knee of a front: its point nearest to the best of both, each on its own range."""
    span = np.ptp(points, axis=0)
    return int(np.hypot(*((points - points.min(0)) / np.where(span > 0, span, 1)).T).argmin())


def hypervolume(points: Doubles, among: Doubles) -> float:
    """The area that `points` dominate, on axes where the front of `among` spans 0 to 1.

    The reference point is (1.1, 1.1). An axis on which that front is flat spans its own value.
    """
    front = among[non_dominated(among)]
    best, span = front.min(0), np.ptp(front, axis=0)
    span = np.where(span > 0, span, np.where(best > 0, best, 1))
    return float(moocore.hypervolume((points - best) / span, ref=[1.1, 1.1]))


class Front:
    """Fastest first. A schedule is credited to the first method that reached its point."""

    def __init__(self, problem: Problem) -> None:
        self.points: Doubles = np.empty((0, 2))
        self.orders: Ints = np.empty((0, problem.task_count), np.int64)
        self.machines: Ints = np.empty((0, problem.task_count), np.int64)
        self.methods: list[str] = []

    def __len__(self) -> int:
        return len(self.points)

    def add(self, points: Doubles, orders: Ints, machines: Ints, method: str) -> None:
        known = len(self)
        merged = np.vstack([self.points, points])
        kept = non_dominated(merged)
        kept = kept[thinned(merged[kept], _MOST_KEPT)]
        if (kept < known).all():
            return
        self.points = merged[kept]
        self.orders = np.vstack([self.orders, orders])[kept]
        self.machines = np.vstack([self.machines, machines])[kept]
        self.methods = [self.methods[at] if at < known else method for at in kept.tolist()]
