"""Streams of recorded workflow runs, on five machines of unequal speed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import structs

from service.core.dag import Dag
from service.core.specs import MachineSpec
from service.simulation.scenario import Arrival, Scenario
from simulator_client.files.traces.trace import Trace
from simulator_client.workloads.load import seconds_of_capacity

RUNS = 70
_LOAD = 0.6
_SPEEDS, _SLOTS = (0.5, 0.5, 1.0, 1.0, 2.5), 8


class RecordedRun(NamedTuple):
    family: str
    # Each task's workload is its recorded run time, and its size is its input bytes.
    dag: Dag

    @classmethod
    def of(cls, family: str, trace: Trace) -> "RecordedRun":
        sizes = trace.input_bytes
        specs = (structs.replace(s, size=sizes.get(s.id)) for s in trace.in_seconds().specs)
        return cls(family, Dag(specs))


def recorded_stream(runs: Sequence[RecordedRun], seed: int, count: int = RUNS) -> Scenario:
    """Draw Poisson arrivals of the runs, with true workloads. Each id starts with its family."""
    rng = np.random.default_rng([seed, 4])
    drawn = [runs[pick] for pick in rng.integers(len(runs), size=count).tolist()]
    machines = [MachineSpec(f"m{n}", speed, _SLOTS) for n, speed in enumerate(_SPEEDS, 1)]
    gap = seconds_of_capacity([run.dag for run in drawn], machines) / _LOAD
    times = [0.0, *np.cumsum(rng.exponential(gap, count - 1)).tolist()]
    arrivals = [Arrival(times[n], f"{run.family}-{n}", run.dag) for n, run in enumerate(drawn)]
    return Scenario(machines, arrivals, asking="dispatch")


def family_of(arrival: Arrival) -> str:
    return arrival.workflow_id.rpartition("-")[0]
