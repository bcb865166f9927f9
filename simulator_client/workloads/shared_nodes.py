"""Streams of pipeline runs on clusters whose nodes are shared by cores, memory and GPUs."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from service.core.dag import Dag
from service.core.resources import GPU, MEMORY, Resources, resources_from
from service.core.specs import MachineSpec, TaskSpec
from service.simulation.scenario import Arrival, Scenario
from simulator_client.workloads.load import seconds_of_capacity
from simulator_client.workloads.terms import with_deadlines, with_priority

RUNS = 150
URGENT_LOAD = 0.8
_GIB = 2**30


class Size(NamedTuple):
    """What a node has, or what a task holds."""

    cores: int
    gib: float
    gpus: int = 0

    @property
    def resources(self) -> Resources:
        return resources_from({MEMORY: self.gib * _GIB, GPU: self.gpus})


class NodeKind(NamedTuple):
    name: str
    nodes: int
    speed: float
    size: Size


@dataclass(frozen=True)
class Site:
    """A cluster, and the distributions that its pipelines are drawn from."""

    kinds: Sequence[NodeKind]
    # Each need of a stage, with its weight.
    needs: Sequence[tuple[Size, float]]
    pipelines: int = 8
    stages: tuple[int, int] = (4, 7)
    # The mu and sigma of a stage's log-normal time.
    stage_time: tuple[float, float] = (5.3, 1.0)
    # The chance that a stage after the first runs once for each sample.
    scatter_chance: float = 0.65
    sample_counts: Sequence[int] = (1, 2, 3, 4, 8, 16)
    size_sigma: float = 0.6
    noise_sigma: float = 0.15

    @property
    def machines(self) -> list[MachineSpec]:
        return [
            MachineSpec(f"{name}-{number}", speed, size.cores, resources=size.resources, kind=name)
            for name, nodes, speed, size in self.kinds
            for number in range(1, nodes + 1)
        ]


SITES = {
    # Three generations of nodes, one with much memory and one with GPUs.
    "lab": Site(
        [
            NodeKind("old", 5, 1.0, Size(16, 96)),
            NodeKind("new", 2, 2.2, Size(32, 192)),
            NodeKind("fat", 1, 1.4, Size(24, 512)),
            NodeKind("gpu", 1, 1.8, Size(16, 128, 3)),
        ],
        [
            (Size(1, 6), 2),
            (Size(2, 12), 2),
            (Size(6, 36), 2),
            (Size(12, 72), 1),
            (Size(4, 24, 1), 1),
        ],
    ),
    # Memory is the bottleneck, speeds are close, and one need fits only the two large nodes.
    "genomics": Site(
        [
            NodeKind("standard", 8, 1.0, Size(16, 64)),
            NodeKind("compute", 2, 1.3, Size(32, 64)),
            NodeKind("highmem", 2, 0.9, Size(32, 384)),
        ],
        [(Size(1, 2), 3), (Size(2, 16), 3), (Size(8, 12), 2), (Size(4, 48), 2), (Size(8, 160), 1)],
        stages=(3, 9),
        stage_time=(5.8, 1.2),
        scatter_chance=0.75,
        sample_counts=(1, 2, 2, 4, 6, 12),
        size_sigma=0.8,
    ),
    # Most nodes have GPUs, of two generations, and some tasks take a whole node's.
    "training": Site(
        [
            NodeKind("cpu", 3, 1.0, Size(32, 128)),
            NodeKind("gpu-old", 3, 1.0, Size(24, 192, 4)),
            NodeKind("gpu-new", 2, 2.5, Size(48, 384, 8)),
        ],
        [
            (Size(2, 8), 3),
            (Size(16, 64), 2),
            (Size(4, 32, 1), 3),
            (Size(8, 64, 2), 1),
            (Size(16, 128, 4), 1),
        ],
        stages=(2, 5),
        stage_time=(6.2, 1.1),
        scatter_chance=0.5,
        sample_counts=(1, 1, 2, 4, 8, 24),
        size_sigma=0.3,
    ),
}


class _Stage(NamedTuple):
    type: str
    seconds: float
    need: Size
    is_per_sample: bool


def shared_nodes(
    seed: int, load: float, site: Site = SITES["lab"], runs: int = RUNS, with_sizes: bool = False
) -> Scenario:
    """Draw Poisson arrivals that offer `load` times the capacity of the busiest resource.

    One seed has the same runs at every load. `with_sizes` gives each task its sample's `size`.
    """
    rng = np.random.default_rng([seed, 3])
    pipelines = [_pipeline(site, f"p{number}", rng) for number in range(site.pipelines)]
    picks = rng.integers(len(pipelines), size=runs).tolist()
    dags = [_run(site, pipelines[pick], rng, with_sizes) for pick in picks]
    machines = site.machines
    gaps = rng.exponential(seconds_of_capacity(dags, machines) / load, runs - 1)
    times = [0.0, *np.cumsum(gaps).tolist()]
    arrivals = [Arrival(times[n], f"p{picks[n]}-{n}", dags[n]) for n in range(runs)]
    return Scenario(machines, arrivals, asking="dispatch")


def urgent_mix(seed: int, site: Site = SITES["lab"], runs: int = RUNS) -> Scenario:
    """Give every tenth run a priority, and another fifth a deadline at twice its time alone."""
    scenario = shared_nodes(seed, URGENT_LOAD, site, runs)
    return with_deadlines(with_priority(scenario, range(9, runs, 10)), range(2, runs, 5))


def _pipeline(site: Site, name: str, rng: np.random.Generator) -> list[_Stage]:
    weights = np.array([weight for _, weight in site.needs], float)
    return [
        _Stage(
            f"{name}-s{number}",
            float(rng.lognormal(*site.stage_time)),
            site.needs[rng.choice(len(weights), p=weights / weights.sum())][0],
            number == 0 or rng.random() < site.scatter_chance,
        )
        for number in range(rng.integers(*site.stages, endpoint=True))
    ]


def _run(site: Site, pipeline: Sequence[_Stage], rng: np.random.Generator, with_sizes: bool) -> Dag:
    sizes = rng.lognormal(0, site.size_sigma, rng.choice(site.sample_counts)).tolist()
    specs: list[TaskSpec] = []
    before: tuple[str, ...] = ()
    for number, stage in enumerate(pipeline):
        stage_sizes = sizes if stage.is_per_sample else [fmean(sizes)]
        ids = tuple(f"s{number}-{sample}" for sample in range(len(stage_sizes)))
        cores, resources = stage.need.cores, stage.need.resources
        for sample, size in enumerate(stage_sizes):
            workload = stage.seconds * size * float(rng.lognormal(0, site.noise_sigma))
            parents = before[sample : sample + 1] if len(before) == len(ids) else before
            specs.append(
                TaskSpec(
                    ids[sample],
                    workload,
                    stage.type,
                    parents,
                    cores,
                    resources=resources,
                    size=size * _GIB if with_sizes else None,
                )
            )
        before = ids
    return Dag(specs)
