"""Pareto fronts of points, each of which is a row of makespan and cost."""

from collections.abc import Collection

import moocore
import numpy as np

from service.planning.problem import Problem
from service.policies.arrays import Doubles, Ints

_MAX_FRONT_SIZE = 400
_BITS_COMPARED = 36
_ALMOST_EQUAL = 1 + 2.0 ** (2 - _BITS_COMPARED)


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


def thinned(points: Doubles, count: int, kept_anyway: Collection[int] = ()) -> Ints:
    """Return the indices of at most `count` points of a front: its ends, and what adds most.

    Those in `kept_anyway` go before the ends, and stay even if there are more than `count`.
    """
    kept, is_safe = np.arange(len(points)), np.zeros(len(points), bool)
    is_safe[[*kept_anyway]] = True
    count = max(count, int(is_safe.sum()))
    while len(kept) > count and not is_safe[kept[1:-1]].all():
        steps = np.abs(np.diff(points[kept], axis=0))
        gains = np.where(is_safe[kept[1:-1]], np.inf, steps[1:, 0] * steps[:-1, 1])
        kept = np.delete(kept, 1 + np.argmin(gains))
    return np.sort(kept[np.argsort(~is_safe[kept], kind="stable")[:count]])


def covering(points: Doubles, targets: Doubles, given: Collection[int] = ()) -> set[int]:
    """Return `given` and the fewest more points of a front that match or beat every target.

    A target that no point matches is passed over.
    """
    matches = [np.flatnonzero((points <= each * _ALMOST_EQUAL).all(1)) for each in targets]
    chosen = set(given)
    # A target's matches are neighbours on the front, so the greedy cover of intervals applies.
    for row in sorted(filter(len, matches), key=max):
        if chosen.isdisjoint(row.tolist()):
            chosen.add(int(row[-1]))
    return chosen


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
        # However it is thinned, it keeps a schedule at least as good as each of these points.
        self.required: Doubles = np.empty((0, 2))
        # An answer does the same for these, as far as it has room.
        self.preferred: Doubles = np.empty((0, 2))

    def __len__(self) -> int:
        return len(self.points)

    def add(self, points: Doubles, orders: Ints, machines: Ints, method: str) -> None:
        known = len(self)
        merged = np.vstack([self.points, points])
        kept = non_dominated(merged)
        if len(kept) > _MAX_FRONT_SIZE:
            safe = covering(merged[kept], np.vstack([self.required, self.preferred]))
            kept = kept[thinned(merged[kept], _MAX_FRONT_SIZE, safe)]
        if (kept < known).all():
            return
        self.points = merged[kept]
        self.orders = np.vstack([self.orders, orders])[kept]
        self.machines = np.vstack([self.machines, machines])[kept]
        self.methods = [self.methods[at] if at < known else method for at in kept.tolist()]
