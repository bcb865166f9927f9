"""The pools and streams that speed is measured on. Run times differ from their hints by noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from statistics import fmean

import numpy as np
from msgspec import structs

from service.core.dag import Dag
from service.core.reports import Report
from service.core.specs import Input, MachineSpec, TaskSpec
from service.models.loading import Model
from service.scheduling.requests.asks import Ask
from service.simulation.scenario import Arrival, Scenario
from simulator_client.bench.flowtime.scenarios import at_load
from simulator_client.bench.speed.scripts import Script, Starts, Step, record
from simulator_client.files.machines import paper_machines
from simulator_client.workloads.arrivals import NamedDag, poisson_arrivals
from simulator_client.workloads.distortions import with_noise
from simulator_client.workloads.shapes import generate
from simulator_client.workloads.sources import DEFAULT_SHAPES, Runtimes, load_workflows

_SEED, _NOISE = 1, 0.3
# This keeps about 100 tasks unfinished on the usual pool.
_USUAL_RATE = 44
_SMALL_WORKFLOW, _JOINS = 30, 30
# Workflows this far apart never meet.
_SECONDS_APART = 1e5
_BANDWIDTH, _INPUT_BYTES = 1e8, 1e5


@dataclass(frozen=True)
class Sizes:
    decisions: int = 4000
    # For the plain modules, which are slow.
    plain_decisions: int = 200
    large_machines: int = 1000
    large_tasks: int = 100_000
    long_workflow: int = 10_000
    batch: int = 100
    clients: int = 32
    trial_seconds: float = 10.0
    window: int | None = None


def montage(size: int, seed: int = _SEED) -> Dag:
    return generate("montage", size, np.random.default_rng(seed))


class Workloads:
    def __init__(self, model: Model, sizes: Sizes, stores: Sequence[str]) -> None:
        self.model = model
        self.sizes = sizes
        self.stores = stores
        self.machines = paper_machines(4, 10)
        self._dags: list[NamedDag] = load_workflows(DEFAULT_SHAPES, Runtimes(), print)
        self._mean_size = fmean(len(dag) for _, dag in self._dags)

    def usual(self, decisions: int) -> Script:
        """A stream of the default shapes on 40 machines."""
        count = ceil(2 * decisions / self._mean_size) + 20
        arrivals = poisson_arrivals(self._dags, count, [_USUAL_RATE], _SEED)
        return self._record(self.machines, arrivals, decisions, _asks_from(arrivals[10].time))

    @cached_property
    def large(self) -> Script:
        """Machines of distinct speeds, with a backlog that comes at once and is then kept up."""
        sizes = self.sizes
        speeds = np.geomspace(8, 64, sizes.large_machines).tolist()
        machines = [MachineSpec(f"m{number}", speed) for number, speed in enumerate(speeds)]
        backlog = ceil(1.15 * sizes.large_tasks / self._mean_size)
        stream = at_load(self._dags, machines, 1.0, backlog + sizes.decisions // 4, _SEED).arrivals
        start = stream[backlog].time
        arrivals = [each._replace(time=max(0.0, each.time - start)) for each in stream]
        return self._record(
            machines, arrivals, 3 * sizes.decisions, lambda step: isinstance(step.what, Report)
        )

    @cached_property
    def short_workflows(self) -> Script:
        """Small Montages that run one at a time."""
        dag, count = montage(_SMALL_WORKFLOW), ceil(self.sizes.decisions / _SMALL_WORKFLOW)
        arrivals = [Arrival(_SECONDS_APART * number, f"w{number}", dag) for number in range(count)]
        return self._record(self.machines, arrivals, self.sizes.decisions, _asks_from(0))

    @cached_property
    def long_workflow(self) -> Script:
        """A large Montage, whose widest stage queues two thirds of its tasks at once."""
        dag = montage(self.sizes.long_workflow)
        return self._record(self.machines, [Arrival(0.0, "w", dag)], len(dag), _asks_from(0))

    def joins(self, with_inputs: bool) -> Script:
        """Tasks that each have all the others as parents, and may read a file from each."""
        parents = [TaskSpec(f"p{n}", 100.0, "part") for n in range(self.sizes.long_workflow)]
        ids = tuple(parent.id for parent in parents)
        inputs = tuple(Input(_INPUT_BYTES, parent) for parent in ids if with_inputs)
        joins = [TaskSpec(f"j{n}", 100.0, "join", ids, inputs=inputs) for n in range(_JOINS)]
        machines = [structs.replace(machine, bandwidth=_BANDWIDTH) for machine in self.machines]

        def starts(step: Step) -> bool:
            return isinstance(step.what, Ask) and step.what.task_id.startswith("j")

        return self._record(machines, [Arrival(0.0, "w", Dag([*parents, *joins]))], _JOINS, starts)

    def _record(
        self, machines: list[MachineSpec], arrivals: list[Arrival], decisions: int, starts: Starts
    ) -> Script:
        scenario = with_noise(Scenario(machines, arrivals), _NOISE, _SEED)
        return record(scenario, self.model.ensemble(), decisions, starts)


def _asks_from(time: float) -> Starts:
    return lambda step: isinstance(step.what, Ask) and step.time >= time
