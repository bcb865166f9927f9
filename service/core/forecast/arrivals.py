"""The rate and size of the workflows that have arrived lately, which set a pool's scale."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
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

    @classmethod
    def of(cls, workflows: Sequence[Arrival], combine: Callable[[list[float]], float]) -> "Size":
        uses: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * len(workflows))
        for place, workflow in enumerate(workflows):
            for name, amount in workflow.mean_extras:
                uses[name][place] = workflow.total_work * amount
        return cls(
            combine([workflow.critical_path for workflow in workflows]),
            combine([workflow.total_work for workflow in workflows]),
            tuple((name, combine(use)) for name, use in uses.items()),
        )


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
        usual = median_low(workflow.critical_path for workflow in self.workflows)
        kept = [w for w in self.workflows if not usual or w.critical_path <= OUTLIER_RATIO * usual]
        paths = [workflow.critical_path for workflow in kept]
        self.mean_work = sum(workflow.total_work for workflow in kept) / len(kept)
        closed = [workflow for workflow in kept if not workflow.open]
        self.closed_sizes = (Size.of(closed, fmean), Size.of(closed, max)) if closed else ()
        self.mean_critical_path = mean = sum(paths) / len(paths)
        logs = [log(max(path / mean, 1 / OUTLIER_RATIO)) for path in paths] if mean else [0.0]
        self.span_inequality = exp(-sum(logs) / len(logs)) - 1
