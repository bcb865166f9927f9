"""One type's tasks in one workflow: how far they are from the type's usual run time."""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import erfc, exp, inf, pi, sqrt

from msgspec import Struct

from service.core.forecast.run_times.terms import CLIP, LEAST_MOVE, SURPRISE
from service.core.specs import TaskSpec
from service.core.task import Task

# A task's type, and whether it has a hint.
TypeKey = tuple[str | None, bool]

# An open workflow may never end, so only about this many of its latest tasks count.
MEMORY = 64
# A run this many standard deviations from its type is unlike the others, if enough tasks say so.
_UNLIKE, _WITNESSES = 3.0, 2
_MOST_BOUNDS = 16
_EARLY = 2
_MOST_AHEAD = 1.0


def key_of(spec: TaskSpec) -> TypeKey:
    return spec.type, spec.workload is not None


class Run(Struct, gc=False):
    """The means over the finished tasks. All are logarithms, as in `TypeTerm`."""

    finished: int = 0
    # How many of them the means stand for.
    count: int = 0
    value: float = 0.0
    # How many had a size. Their mean size, and the mean of the type's curve less its value there.
    sized: int = 0
    size: float = 0.0
    bend: float = 0.0
    # How many were running when it was last looked at.
    running: int = 0
    # By how much they raised the offset, as lower bounds.
    raised_by: float = 0.0
    # When a task last surprised, and the outliers in a row, signed by their direction.
    surprised_at: float = -inf
    outliers: int = 0
    # What scheduling uses: the offset from the type's estimate, and its variance.
    published: float = 0.0
    variance: float | None = None

    def is_early(self, siblings: int = 0) -> bool:
        """Say whether those that have finished are still a small part of those that started."""
        if not self.finished:
            return siblings > _EARLY
        return self.running > _EARLY * self.finished

    def is_fresh_evidence(self, task: Task, deviations: float) -> bool:
        """Say whether a finished task started after the run's last surprise, and note its own."""
        if task.start < self.surprised_at:
            return False
        if abs(deviations) > SURPRISE:
            self.surprised_at = task.finish
        return True

    def note_outlier(self, deviations: float, siblings: int) -> bool:
        """Count outliers in a row. Say whether they are so many that the run's mean is wrong."""
        direction = (deviations > CLIP) - (deviations < -CLIP)
        self.outliers = direction + (self.outliers if direction * self.outliers > 0 else 0)
        needed = max(_WITNESSES, (self.count + 1) / 2)
        if abs(self.outliers) < needed or (direction < 0 and self.is_early(siblings)):
            return False
        self.outliers = 0
        return True

    def publish(self, offset: float, variance: float, has_hint: bool) -> bool:
        """Update `published`, and say whether it changed. A hint stands until clearly wrong."""
        self.variance, spread = variance, sqrt(variance)
        if has_hint and abs(offset) <= max(5 * LEAST_MOVE, spread * (1 if self.published else 2.5)):
            offset = 0.0
        elif abs(offset - self.published) <= max(LEAST_MOVE, spread / 4):
            return False
        changed, self.published = offset != self.published, offset
        return changed


class WorkflowRuns:
    """A workflow's runs, by type."""

    __slots__ = ("as_of", "by_type", "changes", "revision", "task_counts")

    def __init__(self) -> None:
        self.by_type: dict[TypeKey, Run] = {}
        self.task_counts: Counter[TypeKey] = Counter()
        # Goes up whenever an offset is published.
        self.revision = 0
        # Events since its running tasks were last looked at.
        self.changes = 0
        # The revision of the pool's estimates at that time.
        self.as_of = 0

    def add_tasks(self, specs: Iterable[TaskSpec]) -> None:
        self.task_counts.update(map(key_of, specs))


def posterior(run: Run, residual: float, between: float, noise: float) -> tuple[float, float]:
    """Return the mean and variance of a run's offset, given its finished tasks' mean residual.

    `between` is the variance of offsets among runs, and `noise` that of tasks within a run.
    """
    if not run.count:
        return 0.0, between
    within = noise / run.count
    has_witnesses = run.finished >= _WITNESSES and not (residual < 0 and run.is_early())
    if has_witnesses and residual**2 > _UNLIKE**2 * (between + within):
        between = residual**2
    share = between / (between + within)
    return share * residual, share * within


def with_bounds(
    mean: float, variance: float, bounds: Sequence[float], noise: float, finished: int
) -> tuple[float, float]:
    """Update an offset by residuals that running tasks are known to exceed.

    Each is a censored observation, and is taken in by matching the moments of a truncated normal.
    """
    bounds = sorted(bounds, reverse=True)[:_MOST_BOUNDS]
    limit = mean + CLIP * sqrt(variance + noise)
    late = [bound for bound in bounds if bound > limit]
    if len(late) >= _WITNESSES and len(late) >= finished:
        limit = late[_WITNESSES - 1]
        variance += (limit - mean) ** 2
    # A run that has only just outgrown its estimate is not written off as endless.
    most = max(mean, min(bounds[0], limit) + _MOST_AHEAD) if bounds else mean
    for bound in bounds:
        spread = sqrt(variance + noise)
        # Capped, as the tail's probability underflows far out.
        z = min((min(bound, limit) - mean) / spread, 2 * CLIP)
        if z < -CLIP:
            break
        hazard = sqrt(2 / pi) * exp(-z * z / 2) / erfc(z / sqrt(2))
        mean += variance / spread * hazard
        variance *= 1 - variance / spread**2 * hazard * (hazard - z)
    return min(mean, most), variance
