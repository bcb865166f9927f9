"""What a simulation runs, and what comes of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Literal, NamedTuple

from msgspec import structs

from service.core.commands import Submission
from service.core.dag import Dag
from service.core.specs import MachineSpec

# How the engine asks: a request for each task, one for all that are ready, that with `defer`, a
# request for each task that also describes it, with no DAG sent, or through `/dispatch`.
Asking = Literal["single", "batch", "defer", "inline", "dispatch"]


class Arrival(NamedTuple):
    time: float
    workflow_id: str
    # What the scheduler is told, and the same tasks with their real workloads if those differ.
    dag: Dag
    truth: Dag | None = None
    owner: str | None = None
    priority: float = 0.0
    # On the scenario's clock.
    deadline: float | None = None

    @property
    def true_dag(self) -> Dag:
        return self.truth or self.dag

    def moved_to(self, time: float) -> "Arrival":
        """Return the same arrival at another time, with as long to its deadline."""
        deadline = None if self.deadline is None else self.deadline - self.time + time
        return self._replace(time=time, deadline=deadline)

    @property
    def submission(self) -> Submission:
        terms = self.owner, self.priority, self.deadline
        return Submission(self.workflow_id, self.dag, False, None, self.time, *terms)


class Join(NamedTuple):
    time: float
    machine: MachineSpec


class SpeedChange(NamedTuple):
    """A machine's real speed changes, and nobody tells the scheduler."""

    time: float
    machine_id: str
    speed: float


class MachineIncident(NamedTuple):
    """A broken machine fails each task at once. Only the first three are reported."""

    time: float
    machine_id: str
    kind: Literal["draining", "restarted", "lost", "broken", "repaired"]


class Cancellation(NamedTuple):
    """The workflow's running tasks cannot be stopped, and go on to their ends."""

    time: float
    workflow_id: str


class LostResult(NamedTuple):
    time: float
    workflow_id: str
    task_id: str


class Outage(NamedTuple):
    """The scheduler is out of reach. The engine places tasks itself, and then sends its state."""

    time: float
    until: float


Incident = Join | SpeedChange | MachineIncident | Cancellation | LostResult | Outage


@dataclass(frozen=True)
class Scenario:
    """Machines as they are declared, and the workflows that arrive at them in order of time."""

    machines: Sequence[MachineSpec]
    arrivals: Sequence[Arrival]
    # Where they differ from the declared speeds.
    true_speeds: Mapping[str, float] = field(default_factory=dict)
    incidents: Sequence[Incident] = ()
    asking: Asking = "single"
    # The chance that an attempt fails, part of the way through.
    failure_rate: float = 0.0
    # The engine sends each failure again, once the retry is under way.
    echoes_failures: bool = False
    seed: int = 0
    # The owners' weights. One that is not listed has 1.
    shares: Mapping[str, float] = field(default_factory=dict)
    # By type and machine, and unknown to the scheduler: how many times faster it really runs there,
    # and after how many seconds it fails there.
    speedups: Mapping[tuple[str | None, str], float] = field(default_factory=dict)
    fails_after: Mapping[tuple[str | None, str], float] = field(default_factory=dict)
    # The engine's own seconds, under any scheduler: from a task's end until it offers the children,
    # and for which each attempt holds its room before it runs.
    handover_seconds: float = 0.0
    startup_seconds: float = 0.0

    @property
    def task_count(self) -> int:
        return sum(len(arrival.dag) for arrival in self.arrivals)

    @property
    def lower_bound(self) -> float:
        """The mean flowtime that no scheduler can beat: longest paths at the fastest speed."""
        joining = [event.machine for event in self.incidents if isinstance(event, Join)]
        changed = [event.speed for event in self.incidents if isinstance(event, SpeedChange)]
        fastest = max([*map(self.true_speed, [*self.machines, *joining]), *changed])
        fastest *= max([1.0, *self.speedups.values()])
        return fmean(arrival.true_dag.critical_path for arrival in self.arrivals) / fastest

    def true_speed(self, machine: MachineSpec) -> float:
        return self.true_speeds.get(machine.id) or machine.speed or 1.0

    def with_true_hints(self) -> "Scenario":
        """Return the same scenario, with the scheduler told the real speeds and workloads."""
        return replace(
            self,
            machines=[structs.replace(m, speed=self.true_speed(m)) for m in self.machines],
            arrivals=[a._replace(dag=a.true_dag, truth=None) for a in self.arrivals],
        )


class Attempt(NamedTuple):
    workflow_id: str
    task_id: str
    machine_id: str
    start: float
    end: float
    succeeded: bool
    gpus: tuple[int, ...] = ()


@dataclass(frozen=True)
class Outcome:
    # In order of arrival. None for a workflow that was cancelled.
    flowtimes: list[float | None]
    # The position of the machine picked, for each decision in turn.
    placements: list[int]
    # Those that ran to a finish or a failure, in order of their ends.
    attempts: list[Attempt]

    @property
    def mean_flowtime(self) -> float:
        return fmean(flowtime for flowtime in self.flowtimes if flowtime is not None)
