"""Streams in which the shape of what follows a task should matter, for the ablations."""

from collections.abc import Callable

import numpy as np

from service.core.dag import Dag
from service.core.resources import GPU
from service.core.specs import MachineSpec, TaskSpec
from service.simulation.scenario import Scenario
from simulator_client.workloads.distortions import with_noise, with_transfers, without_workloads
from simulator_client.workloads.shifts import at_load, one_slot_each

_POOL = one_slot_each((6, 1), (6, 2), (4, 4))
_LOAD = 0.7


def _stages(rng: np.random.Generator, join_chance: float) -> Dag:
    """Draw four stages of equal width. Each follows the last task for task, or after a join."""
    width, specs = int(rng.integers(2, 9)), list[TaskSpec]()
    before: list[tuple[str, ...]] = [()] * width
    for stage in range(4):
        kind = int(rng.integers(6))
        ids = [f"s{stage}-{lane}" for lane in range(width)]
        for task_id, parents in zip(ids, before, strict=True):
            specs.append(TaskSpec(task_id, rng.lognormal(3 + kind / 2, 0.5), f"k{kind}", parents))
        is_join = rng.random() < join_chance
        before = [tuple(ids) if is_join else (task_id,) for task_id in ids]
    return Dag(specs)


def joins(seed: int, tasks: int) -> Scenario:
    """Half of the stages wait for the whole stage before them, and half for one task."""
    return at_load(_POOL, lambda rng: _stages(rng, 0.5), _LOAD, seed, tasks)


def scarce_later(seed: int, tasks: int) -> Scenario:
    """Chains that are alike but for their third task, which in some needs one of two GPUs."""
    gpu = ((GPU, 1.0),)

    def draw(rng: np.random.Generator) -> Dag:
        return Dag(
            TaskSpec(
                f"{lane}-{step}",
                rng.lognormal(4, 0.5),
                f"step{step}",
                (f"{lane}-{step - 1}",) * (step > 0),
                resources=gpu if step == 2 and has_gpu else (),
            )
            for lane, has_gpu in enumerate(rng.random(rng.integers(2, 9)) < 0.4)
            for step in range(4)
        )

    nodes = [MachineSpec(f"cpu-{n}", speed, 4) for n, speed in enumerate([1, 1, 1, 2])]
    return at_load(
        [*nodes, MachineSpec("gpu", 1.0, 3, resources=((GPU, 2.0),))], draw, 0.8, seed, tasks
    )


def locality(seed: int, tasks: int) -> Scenario:
    """Chains whose outputs take about as long to move as their tasks take to run."""
    return with_transfers(
        at_load(_POOL, lambda rng: _stages(rng, 0.1), 0.5, seed, tasks), 1.0, seed
    )


def uncertain(seed: int, tasks: int) -> Scenario:
    """No hints, and run times that scatter widely within each type."""
    return without_workloads(with_noise(joins(seed, tasks), 0.4, seed))


STRUCTURES: dict[str, Callable[[int, int], Scenario]] = {
    "joins": joins,
    "a GPU two stages later": scarce_later,
    "data locality": locality,
    "uncertain run times": uncertain,
}
