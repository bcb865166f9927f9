"""The random workflows, machines and billing units that the planning networks train on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import structs

from service.core.dag import Dag
from service.core.specs import Input, MachineSpec
from service.planning.problem import Problem, build_problem
from service.planning.request import Rental
from simulator_client.files.catalogue import paper_catalogue
from simulator_client.files.traces.trace import REFERENCE_SPEED
from simulator_client.workloads.random_shapes import generate_layered, generate_tangled

_BILLING_UNITS = (1.0, 60.0, 3600.0, 3600.0)
_USUAL_BANDWIDTH = 8e7


@dataclass(frozen=True)
class PlanningCurriculum:
    """Draws planning problems from the given workflows and machines, or from random ones."""

    workflows: Sequence[Dag] = ()
    rentals: Sequence[Rental] = ()

    def __call__(self, rng: np.random.Generator, size: int) -> Problem:
        if self.workflows:
            dag = self.workflows[int(rng.integers(len(self.workflows)))]
        else:
            generate = generate_layered if rng.random() < 0.75 else generate_tangled
            dag = _with_random_data(generate(size, rng), rng)
        rentals = self.rentals or (
            paper_catalogue(int(rng.integers(2, 7))) if rng.random() < 0.6 else _random_rentals(rng)
        )
        return build_problem(dag, rentals, rng.choice(_BILLING_UNITS))


def _with_random_data(dag: Dag, rng: np.random.Generator) -> Dag:
    """Scale the work to between minutes and days, and add transfers up to as long as the tasks."""
    stretch = 10 ** rng.uniform(2.5, 5.3) * REFERENCE_SPEED / dag.total_work
    mean_seconds = stretch * dag.total_work / len(dag) / REFERENCE_SPEED
    usual_size = mean_seconds * _USUAL_BANDWIDTH * 10 ** rng.uniform(-4, -0.7)
    sizes = usual_size * rng.lognormal(0, 1.2, len(dag))
    return Dag(
        structs.replace(
            spec,
            workload=workload * stretch,
            inputs=tuple(Input(sizes[dag.positions[parent]], parent) for parent in spec.parents),
        )
        for spec, workload in zip(dag.specs, dag.workloads, strict=True)
    )


def _random_rentals(rng: np.random.Generator) -> list[Rental]:
    """Draw machine types whose speed comes at a discount or at a premium."""
    premium, rentals = rng.uniform(0.8, 1.6), []
    for kind in range(rng.integers(2, 8)):
        power = 2 ** rng.uniform(0, 4)
        price = 0.05 * power**premium * rng.lognormal(0, 0.2)
        bandwidth = _USUAL_BANDWIDTH * rng.lognormal(0, 0.5)
        rentals += [
            Rental(MachineSpec(f"{kind}-{n}", power * REFERENCE_SPEED, bandwidth=bandwidth), price)
            for n in range(rng.integers(1, 7))
        ]
    return rentals
