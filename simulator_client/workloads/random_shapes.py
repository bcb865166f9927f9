"""Workflows of no named application, so that training sees more than five shapes."""

import numpy as np

from service.core.dag import Dag
from simulator_client.files.traces.trace import REFERENCE_SPEED
from simulator_client.workloads.shapes import Builder


def generate_layered(size: int, rng: np.random.Generator) -> Dag:
    """Generate stages of random widths and run times. Some follow the last stage task for task."""
    builder = Builder(rng, REFERENCE_SPEED)
    previous: list[str] = []
    while (room := size - len(builder.tasks)) > 0:
        kind = rng.random()
        if kind < 0.25 and len(previous) > 1:
            width, fan_in = min(room, len(previous)), 1
        else:
            width = min(room, 1 if kind < 0.5 else int(rng.integers(2, max(3, size * 2 // 3))))
            fan_in = min(len(previous), max(int(rng.integers(1, 3)), -(-len(previous) // width)))
        seconds, spread = rng.lognormal(4, 1.4), rng.uniform(0.02, 0.95)
        previous = [
            builder.add(
                f"stage{room}",
                seconds * (1 - spread),
                seconds * (1 + spread),
                [previous[(task * fan_in + k) % len(previous)] for k in range(fan_in)],
            )
            for task in range(width)
        ]
    return Dag(builder.tasks)


def generate_tangled(size: int, rng: np.random.Generator) -> Dag:
    """Generate tasks that each follow a few recent ones, with long-tailed run times."""
    builder = Builder(rng, REFERENCE_SPEED)
    reach, mean_parents, tail = (
        rng.integers(3, size + 3),
        rng.uniform(0.6, 2.5),
        rng.uniform(0.3, 2),
    )
    ids: list[str] = []
    for number in range(size):
        seconds = rng.lognormal(4, tail)
        steps_back = rng.integers(1, reach + 1, rng.poisson(mean_parents)).tolist()
        parents = [ids[-step] for step in steps_back if step <= number]
        ids.append(builder.add(f"step{number}", seconds, seconds, parents))
    return Dag(builder.tasks)
