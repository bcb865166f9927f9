"""How one type's workload depends on size: a line in logarithms, bent towards each size seen."""

from bisect import bisect_left
from dataclasses import dataclass, field
from math import log
from typing import NamedTuple

from service.core.events import CurveFields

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
# The slope at either end is fitted to the sizes this near to it, if they span enough.
_NEAR, _LEAST_SPAN = log(30), log(1.6)
_ABSURD_STEP = log(100)

# The total weight, the means of size and value, and their weighted squares and product about those.
_Sums = tuple[float, float, float, float, float, float]


class SlopePrior(NamedTuple):
    mean: float
    variance: float
    least: float


class Slope(NamedTuple):
    """Its part that was measured, its part that is only assumed, and its variance."""

    measured: float
    assumed: float
    variance: float

    @property
    def value(self) -> float:
        return self.measured + self.assumed


class Bin(NamedTuple):
    weight: float
    # The means of its observations, and their number.
    size: float
    value: float
    tasks: int


class Curve(NamedTuple):
    """The logarithm of a workload by that of a size: straight between knots, and beyond them."""

    sizes: tuple[float, ...]
    values: tuple[float, ...]
    # Below the knots and above them. A fixed overhead makes the two differ.
    low: Slope
    high: Slope
    # The variance of a value at a knot, and the variance of the values among the tasks seen.
    variance: float
    spread: float

    @classmethod
    def of(cls, fields: CurveFields) -> "Curve":
        sizes, values, low, high, variance, spread = fields
        return cls(sizes, values, Slope(*low), Slope(*high), variance, spread)

    def at(self, size: float) -> float:
        sizes, values = self.sizes, self.values
        place = bisect_left(sizes, size)
        if 0 < place < len(sizes):
            share = (size - sizes[place - 1]) / (sizes[place] - sizes[place - 1])
            return values[place - 1] + share * (values[place] - values[place - 1])
        end, slope = (-1, self.high) if place else (0, self.low)
        distance, span = abs(size - sizes[end]), sizes[-1] - sizes[0]
        rise = min(slope.measured, 1.0) * min(distance, _REACH_IN_SPANS * span + _LEAST_REACH)
        rise += max(slope.measured - 1.0, 0.0) * min(distance, span)
        rise += min(slope.assumed * distance, _MOST_ASSUMED)
        return values[end] + (rise if place else -rise)

    def variance_at(self, size: float) -> float:
        beyond = max(self.sizes[0] - size, size - self.sizes[-1], 0.0)
        slope = self.low if size < self.sizes[0] else self.high
        return self.variance + max(slope.variance, _LEAST_SLOPE_VARIANCE) * beyond**2


@dataclass
class SizeBins:
    """The observations of one type."""

    bins: dict[int, Bin] = field(default_factory=dict)

    def add(self, size: float, value: float, weight: float) -> None:
        if sum([each.weight for each in self.bins.values()]) > _MEMORY:
            self.fade(0.9)
        self._drop_absurd_ends()
        number = round(size / _BIN_WIDTH)
        if number not in self.bins and len(self.bins) == _MOST_BINS:
            del self.bins[min(self.bins, key=self.bins.__getitem__)]
        total, x, y, tasks = self.bins.get(number, (0.0, size, value, 0))
        share = weight / (total + weight)
        x, y = x + share * (size - x), y + share * (value - y)
        self.bins[number] = Bin(total + weight, x, y, tasks + 1)

    def shift(self, amount: float) -> None:
        self.bins = {n: each._replace(value=each.value + amount) for n, each in self.bins.items()}

    def fade(self, factor: float) -> None:
        """Scale the weights, and drop the bins that no longer count."""
        faded = ((n, each._replace(weight=each.weight * factor)) for n, each in self.bins.items())
        self.bins = {number: each for number, each in faded if each.weight > 1e-3}

    def fit(self, noise: float, prior: SlopePrior) -> Curve:
        """Fit a line, and keep as much of each bin's residual as is real.

        `noise` is the variance of an observation of weight 1.
        """
        bins = [self.bins[number] for number in sorted(self.bins)]
        sums = total, mean_x, mean_y, xx, xy, yy = _sums(bins)
        line = _slope(sums, len(bins), noise, prior)
        slope, chance = line.value, (len(bins) - 1) * noise
        bend = max(0.0, yy - 2 * slope * xy + slope**2 * xx - chance) / total
        values = []
        for weight, x, y, _ in bins:
            on_line = mean_y + slope * (x - mean_x)
            values.append(on_line + (y - on_line) * bend / (bend + noise / weight))

        def slope_near(end: Bin) -> Slope:
            near = [each for each in bins if abs(each.size - end.size) <= _NEAR]
            if not bend or len(near) == len(bins) or near[-1].size - near[0].size < _LEAST_SPAN:
                return line
            return _slope(_sums(near), len(near), noise, prior)

        return Curve(
            sizes=tuple([each.size for each in bins]),
            values=tuple(values),
            low=slope_near(bins[0]),
            high=slope_near(bins[-1]),
            variance=noise / total + bend * noise / (bend * total / len(bins) + noise),
            spread=max(0.0, yy - chance) / total,
        )

    def _drop_absurd_ends(self) -> None:
        """Drop a lone task at either end that no slope could join to the next sizes."""
        numbers = sorted(self.bins)
        for end, inner in ((0, 1), (-1, -2)) if len(numbers) > 2 else ():
            lone, next_to_it = self.bins[numbers[end]], self.bins[numbers[inner]]
            step = lone.value - next_to_it.value
            is_joined = -0.2 < step / (lone.size - next_to_it.size) < _STEEPEST / 2
            if lone.tasks == 1 and abs(step) > _ABSURD_STEP and not is_joined:
                del self.bins[numbers[end]]
                return


def _sums(bins: list[Bin]) -> _Sums:
    total = sum([each.weight for each in bins])
    mean_x = sum([w * x for w, x, _, _ in bins]) / total
    mean_y = sum([w * y for w, _, y, _ in bins]) / total
    xx = xy = yy = 0.0
    for w, x, y, _ in bins:
        xx += w * (x - mean_x) ** 2
        xy += w * (x - mean_x) * (y - mean_y)
        yy += w * (y - mean_y) ** 2
    return total, mean_x, mean_y, xx, xy, yy


def _slope(sums: _Sums, count: int, noise: float, prior: SlopePrior) -> Slope:
    """Fit the slope of that many bins by ridge regression."""
    xx, xy, yy = sums[3:]
    # Bins that no line of a likely slope fits make the slope less certain.
    best = min(max(xy / xx, -1.0), _STEEPEST) if xx else 0.0
    scatter = max(noise, (yy - 2 * best * xy + best**2 * xx) / max(1, count - 2))
    ridge = scatter / prior.variance
    assumed = prior.mean * ridge / (xx + ridge)
    slope = min(max(xy / (xx + ridge) + assumed, prior.least), _STEEPEST)
    assumed = min(assumed, max(slope, 0.0))
    return Slope(slope - assumed, assumed, scatter / (xx + ridge))
