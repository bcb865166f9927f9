"""One summand in the logarithm of a run time, with its variance, as a Kalman filter keeps it."""

from dataclasses import dataclass, field
from math import inf, sqrt

# Added at each observation, so that old evidence fades.
_DRIFT_VARIANCE = 0.01**2
_MEMORY = 30
# In standard deviations. One run time counts for no more than the clip.
CLIP, SURPRISE = 2.5, 2.0
# Smaller moves are not passed on, since each one re-times queues.
LEAST_MOVE = 0.02
_LARGEST_TERM = 60.0


def clipped(value: float, limit: float = _LARGEST_TERM) -> float:
    return limit if value > limit else -limit if value < -limit else value


@dataclass(eq=False)
class Term:
    """A type's or a machine's term."""

    mean: float
    variance: float
    has_hint: bool
    # What scheduling uses: the mean, relative to the pool's level, once it has moved enough.
    published: float = 0.0
    count: int = 0
    # Surprises in a row, signed by their direction, and the other term if all were with one.
    streak: int = 0
    streak_partner: "Term | None" = field(default=None, kw_only=True, repr=False)
    least_surprise: float = field(default=0.0, kw_only=True)

    def note_surprise(self, surprise: float, partner: "Term") -> None:
        """Count a surprise, which is 0 for a task that was as expected."""
        if surprise * self.streak <= 0:
            self.streak, self.streak_partner, self.least_surprise = 0, partner, abs(surprise)
        elif partner is not self.streak_partner:
            self.streak_partner = None
        self.streak += (surprise > 0) - (surprise < 0)
        self.least_surprise = min(self.least_surprise or inf, abs(surprise))

    def move(self, surprise: float, total_variance: float) -> None:
        gain = self.variance / total_variance
        self.mean += gain * surprise
        self.variance += _DRIFT_VARIANCE - gain * self.variance
        self.count += 1

    def follow(self, value: float) -> None:
        """Average in a value that another term has already accounted for."""
        self.count += 1
        self.mean += (value - self.mean) / min(self.count, _MEMORY)

    def publish(self, level: float, exact: bool = False) -> bool:
        """Update `published`, and say whether it changed. A hint stands until clearly wrong."""
        value, spread = clipped(self.mean - level), sqrt(self.variance)
        if self.has_hint and abs(value) <= max(LEAST_MOVE, spread * (1 if self.published else 2.5)):
            value = 0.0
        elif not exact and abs(value - self.published) <= max(LEAST_MOVE, spread / 2):
            return False
        changed, self.published = value != self.published, value
        return changed
