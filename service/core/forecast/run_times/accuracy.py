"""How well run times were predicted when their tasks were placed.

The cautious estimate is the 90th percentile of a log-normal distribution, whose variance includes
the doubt about the type and the run. Its width is corrected here, for the pool and for each type,
until one task in ten outruns it.
"""

from math import exp, log

from msgspec import Struct

from service.core.task import Prediction

_MEMORY = 200
# One absurd report counts as an error of this factor.
_LARGEST_ERROR = log(100)
# The share of tasks that should outrun the cautious estimate.
_RISK = 0.1
# A prediction this close is exact, and says nothing of how wide the quantile should be.
_EXACT = 1e-3
_MOST_CORRECTION = 1.0


class Accuracy(Struct, gc=False):
    """Of one type, or of a whole pool."""

    count: int = 0
    # How many of those outran their cautious estimates.
    outran: int = 0
    # Over recent tasks: the mean absolute logarithm of run time over prediction, and that share.
    error: float = 0.0
    recent_outran: float = 0.0
    # Standard deviations that are added to the quantile, so that its share comes out right.
    correction: float = 0.0

    @property
    def error_factor(self) -> float:
        return exp(self.error)

    def add(self, seconds: float, predicted: Prediction, step: float) -> None:
        """Count one task. `step` is how fast the quantile is corrected."""
        error = min(abs(log(seconds) - log(predicted.mean)), _LARGEST_ERROR)
        outran = seconds > predicted.cautious
        self.count += 1
        self.outran += outran
        memory = min(self.count, _MEMORY)
        self.error += (error - self.error) / memory
        self.recent_outran += (outran - self.recent_outran) / memory
        if error > _EXACT:
            moved = self.correction + step * (outran - _RISK)
            self.correction = min(max(moved, -_MOST_CORRECTION), _MOST_CORRECTION)
