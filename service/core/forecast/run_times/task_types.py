"""One type's workload: its level, its dependence on size, and its scatter in and between runs."""

from dataclasses import dataclass, field
from math import exp, log, sqrt

from service.core.forecast.run_times import runs
from service.core.forecast.run_times.accuracy import Accuracy
from service.core.forecast.run_times.runs import Run, TypeKey
from service.core.forecast.run_times.sizes import Curve, SizeBins, SlopePrior
from service.core.forecast.run_times.terms import LEAST_MOVE, Term, clipped
from service.core.task import Task

FIRST_NOISE, _LEAST_NOISE, _NOISE_MEMORY = 0.3**2, 0.02**2, 30
# Without a hint, tasks finish in order of their errors, so the memory must span several runs.
_LONGER = 4
# The variance between runs before any evidence, where there is no hint, and about how many runs
# it is measured over.
_FIRST_BETWEEN, _RUNS_REMEMBERED = 0.2**2, 12.0
# Doubt that a task's first siblings will settle raises its mean by no more than this variance does.
_MOST_DOUBT_IN_A_MEAN = 0.5
# A type with fewer observations has too little history to keep any of it through a change.
_YOUNG = 8
# More input seldom takes less time. A hint can still overrate the large tasks.
OF_A_SIZE = SlopePrior(0.7, 0.5**2, 0.0)
_OF_A_STAND_IN = SlopePrior(0.6, 0.5**2, 0.0)
_OF_A_HINT = SlopePrior(0.0, 0.3**2, -1.0)


@dataclass(eq=False)
class TypeTerm(Term):
    """Values are logarithms of a workload, or of a workload over its hint. Sizes are logarithms.

    `mean` stands for a task of any size. Published values are relative to the pool's level.
    """

    # The variance of single tasks within a run, and the logarithm of their mean over their median.
    noise: float = FIRST_NOISE
    skew: float = 0.0
    # The variance of runs about the type, and the weight of the evidence for it.
    between: float = 0.0
    between_weight: float = 1.0
    sizes: SizeBins | None = None
    sizes_are_inherited: bool = False
    first_size: float = 0.0
    curve: Curve | None = None
    published_curve: Curve | None = None
    # What turns a published median into a mean, and the part of that which is due to `between`.
    lift: float = 0.0
    run_lift: float = 0.0
    # How often it was placed on a kind that was due a trial.
    trials: int = 0
    accuracy: Accuracy = field(default_factory=Accuracy)

    def size_of(self, task: Task) -> float | None:
        """Return the task's size, unless it is of another sort than those that the curve has."""
        return task.log_size if task.size_is_inherited == self.sizes_are_inherited else None

    def choose_sizes(self, task: Task) -> None:
        """Learn from stand-ins until a task has a real size, and from real sizes after that."""
        if task.log_size is None or task.size_is_inherited == self.sizes_are_inherited:
            return
        if self.sizes_are_inherited or self.sizes is None:
            self.sizes = self.curve = None
            self.published_curve, self.sizes_are_inherited = None, task.size_is_inherited

    def prior(self, size: float | None) -> tuple[float, float]:
        """Return the median value of a task in a new run, and the variance of that median."""
        if self.curve is None:
            return self.mean, self.variance
        if size is None:
            return self.mean, self.variance + self.curve.spread
        return self.curve.at(size), self.curve.variance_at(size)

    def at_first_size(self) -> float:
        return self.curve.at(self.first_size) if self.curve else self.mean

    def residual_of(self, run: Run) -> float:
        """Return how far the run's finished tasks are, on average, from what `prior` now says."""
        return run.value - self._mean_prior(run)

    def offset_of(self, run: Run) -> tuple[float, float]:
        return runs.posterior(run, self.residual_of(run), self.between, self.noise)

    def expect(self, size: float | None, run: Run) -> tuple[float, float]:
        """Return the median value of the run's next task, and the variance of that median."""
        prior, prior_variance = self.prior(size)
        offset, doubt = self.offset_of(run)
        # The more that the run itself says, the less does the doubt about its type matter.
        doubt += prior_variance * (min(1.0, doubt / self.between) ** 2 if self.between else 1.0)
        return prior + offset + (0.0 if self.has_hint else run.raised_by), doubt

    def published_offset_of(self, run: Run, level: float) -> tuple[float, float]:
        """Return `offset_of`, relative to the published values, which lag behind."""
        offset, variance = self.offset_of(run)
        if self.has_hint:
            return offset, variance
        if not run.count:
            return offset, variance + (self.curve or self).variance
        size = run.size if run.sized else None
        return offset + self.prior(size)[0] - level + self.lift - self.published_value(
            size
        ), variance

    def learn_scatter(self, surprise: float, total_variance: float) -> None:
        """Take in the part of a surprise that is left to noise, and the doubt about that part."""
        share = self.noise / total_variance
        seen = (share * surprise) ** 2 + self.noise * (1 - share)
        step = 1 / min(self.count + 1, _NOISE_MEMORY * (1 if self.has_hint else _LONGER))
        self.noise = max(self.noise + (seen - self.noise) * step, _LEAST_NOISE)
        if not self.has_hint:
            # Measured and not derived from the variance, since run times are seldom log-normal.
            own = clipped(share * surprise, 3.0)
            self.skew += (exp(own) - 1 - own - self.skew) * step

    def learn(
        self, value: float, size: float | None, run: Run, siblings: int, other_variance: float
    ) -> None:
        """Take in one task of a run of that many. `other_variance` is the doubt of its machine."""
        # Tasks of one run resemble each other, so together they say less than as many runs would.
        shared = min(siblings, runs.MEMORY) * self.between
        alone = self.noise + self.between + other_variance
        own = self.noise + shared + other_variance
        by_size = self.curve.spread if self.curve else 0.0
        self.move(value - self.mean, self.variance + own + by_size)
        if size is not None:
            if self.sizes is None:
                self.sizes, self.first_size = SizeBins(), size
            self.sizes.add(size, value, alone / own)
            self.curve = self.sizes.fit(self.noise + self.between, self._slope_prior())
        self._add_to(run, value, size)
        run.finished += 1
        # Until then, the finished tasks are the short ones.
        if run.finished >= siblings or not run.finished % runs.MEMORY:
            self._learn_between(run)

    def note_change(self, surprise: float) -> None:
        """Distrust what was learned, after several surprises in a row."""
        self.variance += surprise**2
        if self.count < _YOUNG and not self.has_hint:
            self.noise, self.skew = min(self.noise, FIRST_NOISE), 0.0
        if self.sizes:
            self.sizes.fade(0.0 if self.count < _YOUNG else 0.1)

    def start_again(self, shift: float, variance: float) -> None:
        """Move the whole type, and forget the scatter that a speed-up turns out to explain."""
        self.shift(shift)
        self.noise = min(self.noise, max(variance, _LEAST_NOISE))
        self.between, self.skew = min(self.between, self.noise), min(self.skew, self.noise / 2)
        self.streak = 0
        if self.sizes and self.curve:
            self.sizes.fade(0.3)

    def shift(self, amount: float) -> None:
        self.mean += amount
        if self.sizes and self.curve:
            self.sizes.shift(amount)
            self.curve = self.curve._replace(values=tuple([v + amount for v in self.curve.values]))

    def publish_all(self, level: float, size: float | None, exact: bool = False) -> bool:
        """Publish whatever has moved enough, going by this size. Say whether anything changed."""
        changed = self.publish(level, exact)
        if not self.has_hint:
            measured = self.between * (1 - 1 / self.between_weight) if self.count > 1 else 0.0
            run_lift = min(measured, _MOST_DOUBT_IN_A_MEAN) / 2
            if abs((lift := log(1 + self.skew) + run_lift) - self.lift) > 2 * LEAST_MOVE:
                self.lift, self.run_lift, changed = lift, run_lift, True
        return self._publish_curve(level, size, exact) or changed

    def published_value(self, size: float | None) -> float:
        """Return the logarithm of the mean that scheduling uses."""
        return published_value(self.published + self.lift, self.published_curve, self.lift, size)

    def _publish_curve(self, level: float, size: float | None, exact: bool) -> bool:
        curve, old = self.curve, self.published_curve
        if curve is None:
            return False
        # Beside a hint, or of a stand-in, a curve must explain more than it leaves to chance.
        needs_proof = self.has_hint or self.sizes_are_inherited
        if needs_proof and curve.spread <= (self.noise + self.between) / (4 if old else 1):
            self.published_curve = None
            return old is not None
        if old and not exact and abs(curve.high.value - old.high.value) <= 2 * LEAST_MOVE:
            size = curve.sizes[0] if size is None else size
            moved = abs(curve.at(size) - level - old.at(size))
            if moved <= max(LEAST_MOVE, sqrt(curve.variance) / 4):
                return False
        values = tuple([value - level for value in curve.values])
        self.published_curve = curve._replace(values=values)
        return True

    def _slope_prior(self) -> SlopePrior:
        if self.has_hint:
            return _OF_A_HINT
        return _OF_A_STAND_IN if self.sizes_are_inherited else OF_A_SIZE

    def _mean_prior(self, run: Run) -> float:
        if not (run.sized and self.curve):
            return self.mean
        share = run.sized / run.count
        return share * (self.curve.at(run.size) + run.bend) + (1 - share) * self.mean

    def _add_to(self, run: Run, value: float, size: float | None) -> None:
        if run.count == runs.MEMORY:
            run.sized -= run.sized == run.count or (size is None and run.sized > 0)
        else:
            run.count += 1
        run.value += (value - run.value) / run.count
        if size is not None and self.curve:
            run.sized += 1
            mean = self.curve.at(run.size) + run.bend if run.sized > 1 else 0.0
            mean += (self.curve.at(size) - mean) / run.sized
            run.size += (size - run.size) / run.sized
            run.bend = mean - self.curve.at(run.size)

    def _learn_between(self, run: Run) -> None:
        """Take a step of expectation maximisation."""
        offset, variance = self.offset_of(run)
        # The type has followed this very run, which hides part of the run's offset.
        hidden = min(self.variance, self.between - min(variance, self.between))
        self.between_weight = min(self.between_weight + 1, _RUNS_REMEMBERED)
        seen = offset**2 + variance + hidden
        self.between += (seen - self.between) / self.between_weight
        if self.has_hint and self.between < self.noise / 100:
            self.between = 0.0


def first_between(key: TypeKey) -> float:
    """Return the variance between runs to assume. Tasks without a type form no runs."""
    task_type, has_hint = key
    return 0.0 if has_hint or task_type is None else _FIRST_BETWEEN


def published_value(level: float, curve: Curve | None, lift: float, size: float | None) -> float:
    if curve is None:
        return level
    if size is None:
        return level + min(curve.spread, _MOST_DOUBT_IN_A_MEAN) / 2
    return curve.at(size) + lift
