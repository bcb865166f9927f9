"""A stream's load: the work that it offers over the capacity of the busiest resource."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from service.core.dag import Dag
from service.core.resources import SLOTS
from service.core.specs import MachineSpec, TaskSpec


def weighted_amounts(holders: Iterable[tuple[TaskSpec | MachineSpec, float]]) -> dict[str, float]:
    """Add up the slots and each resource of some tasks or machines, each times its factor."""
    totals: defaultdict[str, float] = defaultdict(float)
    for spec, factor in holders:
        for name, amount in ((SLOTS, spec.slots), *spec.resources):
            totals[name] += amount * factor
    return dict(totals)


def seconds_of_capacity(dags: Sequence[Dag], machines: Sequence[MachineSpec]) -> float:
    """Return for how long the mean workflow would keep all of the busiest resource in use."""
    capacity = weighted_amounts((machine, machine.speed or 1.0) for machine in machines)
    work = weighted_amounts(
        (spec, workload * copies)
        for dag, copies in Counter(dags).items()
        for spec, workload in zip(dag.specs, dag.workloads, strict=True)
    )
    return max(work.get(name, 0.0) / amount for name, amount in capacity.items()) / len(dags)
