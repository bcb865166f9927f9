"""How one type's workload depends on size: a line in logarithms, bent towards each size seen."""

from bisect import bisect_left
from dataclasses import dataclass, field
from math import log
from typing import NamedTuple

# Sizes within about a sixth of each other share a bin. The lightest bins are dropped first.
_BIN_WIDTH, _MOST_BINS = 0.15, 24
# The total weight that is remembered. One run of a workflow weighs 1 or more.
_MEMORY = 40.0
_STEEPEST = 3.0
# Outside the sizes seen, the slope holds for as far again as they span. Then it is at most 1, and
# after this many spans and this much more it ends. The part of it that is only assumed adds no
# more than the last number. A task that seems endless would wait behind all others.
_REACH_IN_SPANS, _LEAST_REACH, _MOST_ASSUMED = 3.0, log(10), 2.5
# However well a line fits, its slope may be off by this much out there.
_LEAST_SLOPE_VARIANCE = 0.25**2


class SlopePrior(NamedTuple):
    mean: float
    variance: float
    least: float


class Curve(NamedTuple):
    """The logarithm of a workload by that of a size: straight between knots, and beyond them."""

    sizes: tuple[float, ...]
    values: tuple[float, ...]
    # Beyond the knots: the slope's measured part, its assumed part, and its variance.
    slope: float
    assumed_slope: float
    slope_variance: float
    # The variance of a value at a knot, and the variance of the values among the tasks seen.
    variance: float
    spread: float

    def at(self, size: float) -> float:
        sizes, values = self.sizes, self.values
        place = bisect_left(sizes, size)
        if 0 < place < len(sizes):
            share = (size - sizes[place - 1]) / (sizes[place] - sizes[place - 1])
            return values[place - 1] + share * (values[place] - values[place - 1])
        end = -1 if place else 0
        distance, span = abs(size - sizes[end]), sizes[-1] - sizes[0]
        rise = min(self.slope, 1.0) * min(distance, _REACH_IN_SPANS * span + _LEAST_REACH)
        rise += max(self.slope - 1.0, 0.0) * min(distance, span)
        rise += min(self.assumed_slope * distance, _MOST_ASSUMED)
        return values[end] + (rise if place else -rise)

    def variance_at(self, size: float) -> float:
        beyond = max(self.sizes[0] - size, size - self.sizes[-1], 0.0)
        return self.variance + max(self.slope_variance, _LEAST_SLOPE_VARIANCE) * beyond**2


@dataclass
class SizeBins:
    """The observations of one type. Each bin has its weight, mean size and mean value."""

    bins: dict[int, tuple[float, float, float]] = field(default_factory=dict)

    def add(self, size: float, value: float, weight: float) -> None:
        if sum(each[0] for each in self.bins.values()) > _MEMORY:
            self.fade(0.9)
        number = round(size / _BIN_WIDTH)
        if number not in self.bins and len(self.bins) == _MOST_BINS:
            del self.bins[min(self.bins, key=self.bins.__getitem__)]
        total, mean_size, mean_value = self.bins.get(number, (0.0, size, value))
        share = weight / (total + weight)
        mean_size += share * (size - mean_size)
        self.bins[number] = total + weight, mean_size, mean_value + share * (value - mean_value)

    def shift(self, amount: float) -> None:
        self.bins = {number: (w, x, y + amount) for number, (w, x, y) in self.bins.items()}

    def fade(self, factor: float) -> None:
        """Scale the weights, and drop the bins that no longer count."""
        faded = ((number, (w * factor, x, y)) for number, (w, x, y) in self.bins.items())
        self.bins = {number: each for number, each in faded if each[0] > 1e-3}

    def fit(self, noise: float, prior: SlopePrior) -> Curve:
        """Fit a line by ridge regression, and keep as much of each bin's residual as is real.

        `noise` is the variance of an observation of weight 1.
        """
        bins = [self.bins[number] for number in sorted(self.bins)]
        total = sum(w for w, _, _ in bins)
        mean_x = sum(w * x for w, x, _ in bins) / total
        mean_y = sum(w * y for w, _, y in bins) / total
        xx = xy = yy = 0.0
        for w, x, y in bins:
            xx += w * (x - mean_x) ** 2
            xy += w * (x - mean_x) * (y - mean_y)
            yy += w * (y - mean_y) ** 2
        # Bins that no line of a likely slope fits make the slope less certain.
        best = min(max(xy / xx, -1.0), _STEEPEST) if xx else 0.0
        scatter = max(noise, (yy - 2 * best * xy + best**2 * xx) / max(1, len(bins) - 2))
        ridge = scatter / prior.variance
        measured, assumed = xy / (xx + ridge), prior.mean * ridge / (xx + ridge)
        slope = min(max(measured + assumed, prior.least), _STEEPEST)
        assumed = min(assumed, max(slope, 0.0))
        misfit = yy - 2 * slope * xy + slope**2 * xx
        bend = max(0.0, misfit - (len(bins) - 1) * noise) / total
        values = []
        for w, x, y in bins:
            on_line = mean_y + slope * (x - mean_x)
            values.append(on_line + (y - on_line) * bend / (bend + noise / w))
        return Curve(
            sizes=tuple([x for _, x, _ in bins]),
            values=tuple(values),
            slope=slope - assumed,
            assumed_slope=assumed,
            slope_variance=scatter / (xx + ridge),
            variance=noise / total + bend * noise / (bend * total / len(bins) + noise),
            spread=max(0.0, yy - (len(bins) - 1) * noise) / total,
        )
