"""What a simulation runs, and what comes of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from service.core.dag import Dag
from service.core.events import MachineSpec


class Arrival(NamedTuple):
    time: float
    workflow_id: str
    dag: Dag


@dataclass(frozen=True)
class Scenario:
    """Machines, and the workflows that arrive at them in order of time."""

    machines: Sequence[MachineSpec]
    arrivals: Sequence[Arrival]

    @property
    def task_count(self) -> int:
        return sum(len(arrival.dag) for arrival in self.arrivals)

    @property
    def lower_bound(self) -> float:
        """The mean flowtime that no scheduler can beat: longest paths at the fastest speed."""
        fastest = max(machine.speed for machine in self.machines)
        return fmean(arrival.dag.critical_path for arrival in self.arrivals) / fastest


@dataclass(frozen=True)
class Outcome:
    # In order of arrival.
    flowtimes: list[float]
    # The position of the machine picked, for each decision in turn.
    placements: list[int]

    @property
    def mean_flowtime(self) -> float:
        return fmean(self.flowtimes)
