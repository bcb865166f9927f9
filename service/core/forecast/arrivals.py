"""The rate and size of the workflows that have arrived lately, which set a pool's scale."""

from collections import deque
from math import exp, log
from statistics import median_low
from typing import Protocol

ARRIVALS_REMEMBERED = 32
# A critical path of this many times the median is an outlier, such as a mistake of units.
OUTLIER_RATIO = 300


class Arrival(Protocol):
    """A workflow, or what a snapshot kept of one that has ended."""

    @property
    def id(self) -> str: ...
    @property
    def arrival(self) -> float: ...
    @property
    def critical_path(self) -> float: ...
    @property
    def total_work(self) -> float: ...


class RecentArrivals:
    def __init__(self) -> None:
        self.workflows: deque[Arrival] = deque(maxlen=ARRIVALS_REMEMBERED)
        self.mean_work = self.mean_critical_path = 0.0
        # How far the mean critical path is above the geometric mean, as a share of the latter.
        self.span_inequality = 0.0

    def update_means(self) -> None:
        """Work out the means again, without the outliers."""
        usual = median_low(workflow.critical_path for workflow in self.workflows)
        kept = [w for w in self.workflows if not usual or w.critical_path <= OUTLIER_RATIO * usual]
        paths = [workflow.critical_path for workflow in kept]
        self.mean_work = sum(workflow.total_work for workflow in kept) / len(kept)
        self.mean_critical_path = mean = sum(paths) / len(paths)
        logs = [log(max(path / mean, 1 / OUTLIER_RATIO)) for path in paths] if mean else [0.0]
        self.span_inequality = exp(-sum(logs) / len(logs)) - 1
