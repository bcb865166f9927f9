"""Equation 9 of the RAISE paper: a gradient that is too large is dropped, not rescaled."""

from collections.abc import Sequence
from math import inf, isfinite
from statistics import fmean, pstdev


def mean_plus_deviation(norms: Sequence[float]) -> float:
    return fmean(norms) + pstdev(norms)


class GradientControl:
    """Admits a norm up to the previous update's mean plus deviation, and never above the cap."""

    def __init__(self, cap: float | None, enabled: bool = True) -> None:
        self._enabled = enabled
        self._cap = self.threshold = inf if cap is None else cap
        self._norms: list[float] = []

    def admits(self, norm: float) -> bool:
        if not isfinite(norm):
            return False
        # Dropped norms count too, or the threshold could only ever fall.
        self._norms.append(norm)
        return norm <= self.threshold or not self._enabled

    def finish_update(self) -> None:
        if self._norms:
            self.threshold = min(mean_plus_deviation(self._norms), self._cap)
        self._norms = []
