"""One owner's large job, beside another's stream of small ones that could fill the cluster."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from service.core.dag import Dag
from service.core.specs import MachineSpec, TaskSpec
from service.simulation.baselines import times_alone
from service.simulation.scenario import Arrival, Scenario
from simulator_client.workloads.load import seconds_of_capacity
from simulator_client.workloads.shared_nodes import Size

_NODE, _NODES = Size(8, 32), 4
_LARGE_TASK, _LARGE_TASKS = Size(2, 8), 160
_SMALL_TASK, _MOST_SMALL_TASKS, _SMALL_LOAD = Size(1, 4), 3, 0.9
_MEAN_SECONDS, _SIGMA = 100, 0.3
# The small jobs start this long before the large one, and go on well past its fair end.
_HEAD_START, _STREAM_OVER_FAIR_TIME = 300.0, 1.5


class TwoOwners(NamedTuple):
    scenario: Scenario
    # The large job's time alone on half of the machines.
    fair_seconds: float


LARGE_OWNER, SMALL_OWNER = "large", "small"


def two_owners(seed: int) -> TwoOwners:
    rng = np.random.default_rng([seed, 6])

    def bag(size: Size, count: int) -> Dag:
        workloads = (_MEAN_SECONDS * rng.lognormal(-(_SIGMA**2) / 2, _SIGMA, count)).tolist()
        return Dag(
            TaskSpec(f"t{n}", workload, slots=size.cores, resources=size.resources)
            for n, workload in enumerate(workloads)
        )

    machines = [
        MachineSpec(f"node-{n}", 1.0, _NODE.cores, resources=_NODE.resources) for n in range(_NODES)
    ]
    arrivals = [Arrival(_HEAD_START, "large", bag(_LARGE_TASK, _LARGE_TASKS), owner=LARGE_OWNER)]
    on_half = Scenario(machines[: _NODES // 2], arrivals, asking="dispatch")
    [fair_seconds] = times_alone(on_half, [0])
    time = 0.0
    while time < _HEAD_START + _STREAM_OVER_FAIR_TIME * fair_seconds:
        small = bag(_SMALL_TASK, int(rng.integers(_MOST_SMALL_TASKS)) + 1)
        arrivals.append(Arrival(time, f"small-{len(arrivals)}", small, owner=SMALL_OWNER))
        time += float(rng.exponential(seconds_of_capacity([small], machines) / _SMALL_LOAD))
    arrivals.sort(key=lambda arrival: arrival.time)
    return TwoOwners(replace(on_half, machines=machines, arrivals=arrivals), fair_seconds)
