"""Makes a scenario less like the paper's: poor hints, transfers, labels and slow machines."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from math import isfinite
from statistics import fmean

import numpy as np
from msgspec import structs

from service.core.dag import Dag
from service.core.errors import InvalidInputError
from service.core.specs import MAX_WORKLOAD, Input, TaskSpec
from service.simulation.scenario import Arrival, Scenario

_LABELS = ("licence",)


def with_noise(scenario: Scenario, sigma: float, seed: int) -> Scenario:
    """Make each real runtime its hint times a log-normal factor of its own."""
    if not 0 <= sigma <= 10:
        raise InvalidInputError("invalid_noise", f"the noise is {sigma}; give 0 to 10")
    rng = np.random.default_rng([seed, 2])

    def noisy(arrival: Arrival) -> Arrival:
        dag = arrival.true_dag
        workloads = np.minimum(dag.workloads * rng.lognormal(0, sigma, len(dag)), MAX_WORKLOAD)
        specs = zip(dag.specs, workloads.tolist(), strict=True)
        return arrival._replace(truth=Dag(structs.replace(spec, workload=w) for spec, w in specs))

    return replace(scenario, arrivals=[noisy(arrival) for arrival in scenario.arrivals])


def without_workloads(scenario: Scenario) -> Scenario:
    """Hide the workloads, so that the scheduler gets only the tasks' types."""
    return _told(scenario, lambda spec: structs.replace(spec, workload=None))


def without_sizes(scenario: Scenario) -> Scenario:
    return _told(scenario, lambda spec: structs.replace(spec, size=None))


def without_borrowed_sizes(scenario: Scenario) -> Scenario:
    """Give entry tasks without a size all the same one, in place of their children's."""
    return _told(
        scenario,
        lambda spec: spec if spec.parents or spec.size else structs.replace(spec, size=1.0),
    )


def _told(scenario: Scenario, change: Callable[[TaskSpec], TaskSpec]) -> Scenario:
    """Change what the scheduler is told of each task, and keep the truth."""
    dags = {dag: Dag(map(change, dag.specs)) for dag in {each.dag for each in scenario.arrivals}}
    arrivals = [a._replace(dag=dags[a.dag], truth=a.true_dag) for a in scenario.arrivals]
    return replace(scenario, arrivals=arrivals)


def without_speeds(scenario: Scenario) -> Scenario:
    return replace(
        scenario,
        machines=[structs.replace(machine, speed=None) for machine in scenario.machines],
        true_speeds={machine.id: scenario.true_speed(machine) for machine in scenario.machines},
    )


def with_transfers(scenario: Scenario, share: float, seed: int) -> Scenario:
    """Have each task read its parents' outputs, which take about that share of its run time."""
    rng, bandwidth = np.random.default_rng([seed, 6]), 1e8
    speed = fmean(machine.speed or 1.0 for machine in scenario.machines)
    factors: defaultdict[str | None, float] = defaultdict(lambda: rng.lognormal(-0.5, 1))

    def reading(spec: TaskSpec) -> TaskSpec:
        size = share * factors[spec.type] * (spec.workload or 0.0) / speed * bandwidth
        inputs = tuple(Input(size / len(spec.parents), parent) for parent in spec.parents)
        return structs.replace(spec, inputs=inputs)

    machines = [structs.replace(machine, bandwidth=bandwidth) for machine in scenario.machines]
    return replace(_told(scenario, reading), machines=machines)


def with_label(scenario: Scenario, types: Collection[str | None], ids: Collection[str]) -> Scenario:
    """Restrict the tasks of these types to the machines with these ids."""
    machines = [
        structs.replace(machine, labels=_LABELS) if machine.id in ids else machine
        for machine in scenario.machines
    ]
    told = _told(scenario, lambda s: structs.replace(s, labels=_LABELS) if s.type in types else s)
    return replace(told, machines=machines)


def with_slow_machines(scenario: Scenario, factors: Mapping[str, float]) -> Scenario:
    """Scale these machines' real speeds by their factors, and leave the declared speeds."""
    machines = {machine.id: machine for machine in scenario.machines}
    for machine_id, factor in factors.items():
        if machine_id not in machines:
            some = ", ".join(list(machines)[-8:])
            raise InvalidInputError(
                "unknown_machine", f"no machine {machine_id!r}; some are: {some}"
            )
        if not (isfinite(factor) and 1e-6 <= factor <= 1e6):
            raise InvalidInputError(
                "invalid_speed", f"the factor of {machine_id!r} must be above 0"
            )
    speeds = {
        name: scenario.true_speed(machines[name]) * factor for name, factor in factors.items()
    }
    return replace(scenario, true_speeds={**scenario.true_speeds, **speeds})
