"""Random scenarios to train on: many pools, units, loads, mixes of workflows and ways to ask.

Pools have 2 to 72 machines at 3% to 88% load. Workflows are four Pegasus shapes and random graphs.
None has transfers, or an engine that sends no DAG.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from service.core.dag import Dag
from service.core.specs import MachineSpec
from service.simulation.scenario import Arrival, Scenario
from simulator_client.files.machines import PAPER_SPEEDS, paper_machines
from simulator_client.workloads.distortions import with_noise
from simulator_client.workloads.load import seconds_of_capacity
from simulator_client.workloads.random_shapes import generate_layered, generate_tangled
from simulator_client.workloads.shapes import generate

# Epigenomics is left out, so that one named shape shows how the model does on what is new to it.
_TRAINING_SHAPES = {"cybershake": 30, "montage": 25, "inspiral": 30, "sipht": 30}
_FEWEST_WORKFLOWS = 10
_NOISY_SHARE = _BATCHED_SHARE = 0.2
_PAPER_RATE_PER_HOUR = 5.4


@dataclass(frozen=True)
class Curriculum:
    """Draws scenarios from the given workflows and machines, or from generated ones."""

    dags: Sequence[Dag] = ()
    machines: Sequence[MachineSpec] = ()

    def __call__(self, rng: np.random.Generator, decisions: int) -> Scenario:
        machines = self.machines or random_machines(rng)
        dags = self.dags or random_mix(rng)
        capacity = sum((machine.speed or 1.0) * machine.slots for machine in machines)
        load = rng.uniform(0.05, 0.88)
        mean_gap = fmean(dag.total_work for dag in dags) / (capacity * load)
        if any(spec.slots > 1 or spec.resources for dag in self.dags for spec in dag.specs):
            mean_gap = seconds_of_capacity(dags, machines) / load
        scenario = Scenario(
            machines,
            random_arrivals(dags, mean_gap, decisions, rng),
            asking="batch" if rng.random() < _BATCHED_SHARE else "single",
        )
        if rng.random() < _NOISY_SHARE:
            return with_noise(scenario, rng.uniform(0.05, 0.8), int(rng.integers(2**62)))
        return scenario


def papers_offline_scenario(rng: np.random.Generator, decisions: int) -> Scenario:
    """Draw the paper's training scenario: its four small workflows on 5x5, at 5.4 an hour."""
    dags = [generate(shape, size, rng) for shape, size in _TRAINING_SHAPES.items()]
    mean_gap = 3600 / _PAPER_RATE_PER_HOUR
    return Scenario(paper_machines(5, 5), random_arrivals(dags, mean_gap, decisions, rng))


def random_arrivals(
    dags: Sequence[Dag], mean_gap: float, decisions: int, rng: np.random.Generator
) -> list[Arrival]:
    count = max(_FEWEST_WORKFLOWS, round(decisions / fmean(map(len, dags))))
    times = np.cumsum(rng.exponential(mean_gap, count)).tolist()
    picks = rng.integers(len(dags), size=count).tolist()
    return [Arrival(times[i], str(i), dags[picks[i]]) for i in range(count)]


def random_machines(rng: np.random.Generator) -> list[MachineSpec]:
    kind = rng.random()
    if kind < 0.45:
        speeds = np.repeat(PAPER_SPEEDS[: rng.integers(3, 7)], rng.integers(2, 11))
    elif kind < 0.85:
        types = int(rng.integers(2, 7))
        speeds = np.repeat(random_speeds(rng, types), rng.integers(1, 13, types))
    else:
        speeds = random_speeds(rng, int(rng.integers(4, 41)))
    has_slots = len(speeds) <= 12 and rng.random() < 0.4
    slots = rng.integers(1, 7 if has_slots else 2, len(speeds)).tolist()
    # A power of two scales exactly, so equal speeds stay equal.
    speeds = (speeds * 2.0 ** rng.integers(-8, 9)).tolist()
    return [MachineSpec(f"m{i}", speed, slots[i]) for i, speed in enumerate(speeds)]


def random_speeds(rng: np.random.Generator, count: int) -> np.ndarray:
    return 8 * rng.uniform(1.5, 16) ** rng.random(count)


def random_mix(rng: np.random.Generator, largest: int | None = None) -> list[Dag]:
    largest = largest or int(rng.choice([40, 110, 250], p=[0.65, 0.28, 0.07]))

    def named(shape: str) -> Dag:
        return generate(shape, int(rng.integers(20, largest + 1)), rng)

    def any_kind() -> Dag:
        kind, size = rng.random(), int(rng.integers(largest // 8, largest + 1))
        if kind < 0.7:
            return (generate_layered if kind < 0.45 else generate_tangled)(size, rng)
        return named(str(rng.choice(list(_TRAINING_SHAPES))))

    if rng.random() < 0.45:
        return [named(shape) for shape in [*_TRAINING_SHAPES] * 2]
    return [any_kind() for _ in range(1 if rng.random() < 0.35 else rng.integers(2, 7))]
