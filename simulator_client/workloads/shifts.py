"""Pools and work that are unlike those of training, for online learning through `/dispatch`."""

from collections.abc import Callable, Sequence

import numpy as np

from service.core.dag import Dag
from service.core.specs import MachineSpec, TaskSpec
from service.simulation.scenario import Scenario
from simulator_client.workloads.curriculum import random_arrivals
from simulator_client.workloads.load import seconds_of_capacity
from simulator_client.workloads.shapes import generate

_Draw = Callable[[np.random.Generator], Dag]
_GRAPHS = 200


def at_load(
    machines: Sequence[MachineSpec], draw: _Draw, load: float, seed: int, tasks: int
) -> Scenario:
    """Return Poisson arrivals of about that many tasks, in workflows that `draw` makes."""
    rng = np.random.default_rng([seed, 7])
    dags = [draw(rng) for _ in range(_GRAPHS)]
    arrivals = random_arrivals(dags, seconds_of_capacity(dags, machines) / load, tasks, rng)
    return Scenario(machines, arrivals, asking="dispatch")


def one_slot_each(*groups: tuple[int, float]) -> list[MachineSpec]:
    """Return that many machines of each speed."""
    return [MachineSpec(f"s{speed:g}-{n}", speed) for count, speed in groups for n in range(count)]


def mice_and_elephants(seed: int, tasks: int) -> Scenario:
    """Many short chains share a few machines with rare workflows of very long tasks."""

    def draw(rng: np.random.Generator) -> Dag:
        if rng.random() < 0.1:
            return Dag(TaskSpec(f"t{n}", rng.uniform(600, 1800), "long") for n in range(8))
        steps = range(rng.integers(3, 9))
        return Dag(
            TaskSpec(f"t{n}", rng.uniform(5, 25), "short", (f"t{n - 1}",) * (n > 0)) for n in steps
        )

    return at_load(one_slot_each((4, 1), (4, 2), (2, 4)), draw, 0.7, seed, tasks)


def whole_node_jobs(seed: int, tasks: int) -> Scenario:
    """Long tasks of one core share equal nodes with chains of short tasks that fill a node."""

    def draw(rng: np.random.Generator) -> Dag:
        if rng.random() < 0.5:
            width = range(rng.integers(4, 13))
            return Dag(TaskSpec(f"t{n}", rng.lognormal(6.5, 0.6), "narrow") for n in width)
        return Dag(
            TaskSpec(f"t{n}", rng.uniform(40, 120), "wide", (f"t{n - 1}",) * (n > 0), slots=16)
            for n in range(4)
        )

    return at_load([MachineSpec(f"node-{n}", 1.0, 16) for n in range(6)], draw, 0.7, seed, tasks)


def one_very_fast_machine(seed: int, tasks: int) -> Scenario:
    """One machine is 30 times as fast as the 24 others."""

    def draw(rng: np.random.Generator) -> Dag:
        return generate(str(rng.choice(["cybershake", "montage", "inspiral", "sipht"])), 25, rng)

    return at_load(one_slot_each((24, 8), (1, 240)), draw, 0.6, seed, tasks)
