"""Random scenarios to train on: many pools, loads and mixes of workflows."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from service.core.dag import Dag
from service.core.specs import MachineSpec
from service.simulation.scenario import Arrival, Scenario
from simulator_client.machines import PAPER_SPEEDS
from simulator_client.shapes import generate, generate_layered

# Epigenomics is left out, so that one family shows how the model does on shapes new to it.
_TRAINING_SHAPES = ("cybershake", "montage", "inspiral", "sipht")
_FEWEST_WORKFLOWS = 4


@dataclass(frozen=True)
class Curriculum:
    """Draws scenarios from the given workflows and machines, or from generated ones."""

    dags: Sequence[Dag] = ()
    machines: Sequence[MachineSpec] = ()

    def __call__(self, rng: np.random.Generator, decisions: int) -> Scenario:
        machines = self.machines or _random_machines(rng)
        dags = self.dags or _random_mix(rng)
        capacity = sum((machine.speed or 1.0) * machine.slots for machine in machines)
        mean_gap = fmean(dag.total_work for dag in dags) / (capacity * rng.uniform(0.05, 0.85))
        count = max(_FEWEST_WORKFLOWS, round(decisions / fmean(map(len, dags))))
        times = np.cumsum(rng.exponential(mean_gap, count)).tolist()
        picks = rng.integers(len(dags), size=count).tolist()
        return Scenario(machines, [Arrival(times[i], str(i), dags[picks[i]]) for i in range(count)])


def _random_machines(rng: np.random.Generator) -> list[MachineSpec]:
    kind = rng.random()
    if kind < 0.5:
        speeds = np.repeat(PAPER_SPEEDS[: rng.integers(3, 7)], rng.integers(2, 11))
    elif kind < 0.85:
        types = int(rng.integers(2, 7))
        speeds = np.repeat(_random_speeds(rng, types), rng.integers(1, 10, types))
    else:
        speeds = _random_speeds(rng, int(rng.integers(4, 41)))
    return [MachineSpec(f"m{i}", float(speed)) for i, speed in enumerate(speeds)]


def _random_speeds(rng: np.random.Generator, count: int) -> np.ndarray:
    return 8 * rng.uniform(2, 16) ** rng.random(count)


def _random_mix(rng: np.random.Generator) -> list[Dag]:
    largest = 40 if rng.random() < 0.7 else 110

    def size() -> int:
        return int(rng.integers(20, largest + 1))

    if rng.random() < 0.5:
        return [generate(shape, size(), rng) for shape in _TRAINING_SHAPES * 2]
    return [
        generate_layered(size(), rng)
        if rng.random() < 0.5
        else generate(str(rng.choice(_TRAINING_SHAPES)), size(), rng)
        for _ in range(rng.integers(1, 7))
    ]
