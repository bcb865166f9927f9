"""Random scenarios to train `/dispatch` on: one-slot pools and shared nodes, at any load."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from service.core.dag import Dag
from service.core.specs import MachineSpec
from service.simulation.scenario import Scenario
from simulator_client.workloads import distortions
from simulator_client.workloads.curriculum import (
    random_arrivals,
    random_machines,
    random_mix,
    random_speeds,
)
from simulator_client.workloads.load import seconds_of_capacity
from simulator_client.workloads.shared_nodes import NodeKind, Site, Size, shared_nodes

_SHARED_NODES_SHARE = 0.4
# The most tasks of a workflow, each with its chance.
_LARGEST = {40: 0.62, 110: 0.29, 250: 0.08, 1000: 0.01}
_TASKS_OF_A_RUN = 25
# The chance of each distortion.
_TRANSFERS, _LABELS, _NOISE, _NO_HINTS, _FAILURES = 0.08, 0.08, 0.15, 0.12, 0.08


@dataclass(frozen=True)
class DispatchCurriculum:
    """Draws scenarios from the given workflows and machines, or from generated ones."""

    dags: Sequence[Dag] = ()
    machines: Sequence[MachineSpec] = ()

    def __call__(self, rng: np.random.Generator, decisions: int) -> Scenario:
        load, seed = 0.05 + 1.25 * rng.beta(2, 2.2), int(rng.integers(2**62))
        is_generated = not (self.dags or self.machines)
        if is_generated and rng.random() < _SHARED_NODES_SHARE:
            runs = max(10, decisions // _TASKS_OF_A_RUN)
            scenario = shared_nodes(seed, load, _random_site(rng), runs)
        else:
            machines = self.machines or _random_pool(rng)
            largest = int(rng.choice(list(_LARGEST), p=list(_LARGEST.values())))
            dags = self.dags or random_mix(rng, largest)
            arrivals = random_arrivals(
                dags, seconds_of_capacity(dags, machines) / load, decisions, rng
            )
            scenario = Scenario(machines, arrivals, asking="dispatch")
            if is_generated and rng.random() < 2 * _LABELS:
                scenario = _with_random_label(scenario, rng)
        if is_generated and rng.random() < _TRANSFERS:
            scenario = distortions.with_transfers(scenario, rng.uniform(0.05, 0.8), seed)
        if rng.random() < _NOISE:
            scenario = distortions.with_noise(scenario, rng.uniform(0.05, 0.8), seed)
        if rng.random() < _NO_HINTS:
            scenario = distortions.without_workloads(scenario)
        failure_rate = rng.uniform(0.01, 0.1) if rng.random() < _FAILURES else 0.0
        return replace(scenario, failure_rate=failure_rate, seed=seed)


def _random_pool(rng: np.random.Generator) -> list[MachineSpec]:
    if rng.random() < 0.85:
        return random_machines(rng)
    speeds, slots = random_speeds(rng, int(rng.integers(1, 5))), int(rng.choice([1, 2, 4, 8, 16]))
    speeds = rng.choice(speeds, int(rng.integers(2, 9)))
    return [MachineSpec(f"m{n}", speed, slots) for n, speed in enumerate(speeds.tolist())]


def _with_random_label(scenario: Scenario, rng: np.random.Generator) -> Scenario:
    """Restrict some types to some machines, which can do about twice those types' share."""
    dags, machines = dict.fromkeys(a.dag for a in scenario.arrivals), scenario.machines
    work: dict[str | None, float] = {}
    for spec in (spec for dag in dags for spec in dag.specs):
        work[spec.type] = work.get(spec.type, 0.0) + (spec.workload or 0.0)
    types = [name for name in work if rng.random() < 0.25]
    share = min(1.0, 2 * sum(work[name] for name in types) / sum(work.values()))
    count = max(1, round(len(machines) * max(share, rng.uniform(0, 0.3))))
    ids = [machines[row].id for row in rng.permutation(len(machines))[:count]]
    return distortions.with_label(scenario, types, ids)


def _random_site(rng: np.random.Generator) -> Site:
    """Draw two to five kinds of node, and needs that each fit at least one of them."""
    kinds, spread, gib_a_core = [], rng.uniform(1.2, 3.2), float(rng.choice([2, 4, 6, 8]))
    has_gpus = rng.random() < 0.7
    for number in range(rng.integers(2, 6)):
        cores = int(rng.choice([8, 16, 16, 24, 32, 32, 48]))
        gib = cores * gib_a_core * float(rng.choice([0.5, 1, 1, 1, 1.5, 3]))
        is_gpu = has_gpus and (number == 1 or (number > 1 and rng.random() < 0.2))
        size = Size(cores, gib, int(rng.choice([1, 2, 3, 4, 8])) * is_gpu)
        speed = 1.0 if number == 0 else float(spread ** rng.uniform(-0.1, 1))
        kinds.append(NodeKind(f"k{number}", int(rng.integers(1, 4 if number else 9)), speed, size))
    needs = []
    for _ in range(rng.integers(3, 8)):
        host = kinds[0 if rng.random() < 0.45 else rng.integers(len(kinds))].size
        cores = max(1, round(host.cores ** rng.uniform(0, 0.95)))
        gib = min(host.gib, cores * gib_a_core * float(rng.choice([0.25, 1, 1, 1, 2, 4])))
        gpus = round(host.gpus ** rng.uniform(-0.3, 0.7)) if host.gpus else 0
        size = Size(cores, gib) if not gpus else Size(min(cores, 6 * gpus), gib / 2, gpus)
        needs.append((size, rng.uniform(1, 3)))
    fewest_stages = int(rng.integers(2, 6))
    return Site(
        kinds,
        needs,
        pipelines=int(rng.integers(2, 12)),
        stages=(fewest_stages, fewest_stages + int(rng.integers(1, 6))),
        stage_time=(5.0, rng.uniform(0.6, 1.4)),
        scatter_chance=rng.uniform(0.4, 0.85),
        sample_counts=np.rint(rng.uniform(8, 30) ** rng.random(6)).astype(int).tolist(),
        size_sigma=rng.uniform(0.2, 0.9),
    )
