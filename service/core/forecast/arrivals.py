"""The rate and size of the workflows that have arrived lately, which set a pool's scale."""

from collections import defaultdict, deque
from collections.abc import Sequence
from math import exp, log
from statistics import fmean, median_low
from typing import NamedTuple, Protocol

from service.core.resources import Resources

ARRIVALS_REMEMBERED = 32
# A critical path of this many times the median is an outlier, such as a mistake of units.
OUTLIER_RATIO = 300


class Arrival(Protocol):
    """A running workflow, or a `PastArrival`."""

    @property
    def id(self) -> str: ...
    @property
    def arrival(self) -> float: ...
    @property
    def critical_path(self) -> float: ...
    @property
    def total_work(self) -> float: ...
    @property
    def mean_extras(self) -> Resources: ...
    @property
    def open(self) -> bool: ...


class PastArrival(NamedTuple):
    """What is kept of a workflow that has ended, so that its tasks can be freed."""

    id: str
    arrival: float
    critical_path: float
    total_work: float
    mean_extras: Resources = ()

    @property
    def open(self) -> bool:
        return False

    @classmethod
    def of(cls, workflow: Arrival) -> "PastArrival":
        return cls(
            workflow.id,
            workflow.arrival,
            workflow.critical_path,
            workflow.total_work,
            workflow.mean_extras,
        )


class Size(NamedTuple):
    critical_path: float
    work: float
    # The work times what is held beyond one slot.
    extra_use: Resources


class RecentArrivals:
    def __init__(self) -> None:
        self.workflows: deque[Arrival] = deque(maxlen=ARRIVALS_REMEMBERED)
        self.mean_work = self.mean_critical_path = 0.0
        # The mean and the largest, without open workflows: those grow for as long as they live.
        self.closed_sizes: tuple[Size, ...] = ()
        # How far the mean critical path is above the geometric mean, as a share of the latter.
        self.span_inequality = 0.0

    def replace(self, workflow: Arrival) -> None:
        """Put it in the place of the entry for the same arrival, if there still is one."""
        for place, each in enumerate(list(self.workflows)):
            if each.id == workflow.id and each.arrival == workflow.arrival:
                self.workflows[place] = workflow

    def update_means(self) -> None:
        """Work out the means again, without the outliers."""
        sizes = [(w.critical_path, w.total_work, w.mean_extras, w.open) for w in self.workflows]
        usual = median_low([size[0] for size in sizes])
        kept = [size for size in sizes if not usual or size[0] <= OUTLIER_RATIO * usual]
        paths = [size[0] for size in kept]
        self.mean_work = sum([size[1] for size in kept]) / len(kept)
        closed = [(path, work, extras) for path, work, extras, is_open in kept if not is_open]
        self.closed_sizes = _mean_and_largest(closed) if closed else ()
        self.mean_critical_path = mean = sum(paths) / len(paths)
        logs = [log(max(path / mean, 1 / OUTLIER_RATIO)) for path in paths] if mean else [0.0]
        self.span_inequality = exp(-sum(logs) / len(logs)) - 1


def _mean_and_largest(workflows: Sequence[tuple[float, float, Resources]]) -> tuple[Size, Size]:
    """Combine the workflows' critical paths, work and mean extras."""
    uses: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * len(workflows))
    for place, (_, work, extras) in enumerate(workflows):
        for name, amount in extras:
            uses[name][place] = work * amount
    paths, works, _ = zip(*workflows, strict=True)
    return (
        Size(fmean(paths), fmean(works), tuple([(name, fmean(n)) for name, n in uses.items()])),
        Size(max(paths), max(works), tuple([(name, max(n)) for name, n in uses.items()])),
    )
