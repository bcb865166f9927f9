"""How much of a pool is in use, and by whom. `/status` and the metrics both show it."""

from heapq import nsmallest

from service.api.schemas.answers import OwnerOut, ResourceUse
from service.core.machines import Machine
from service.core.owners import Owner, dominant_share
from service.core.pool import Pool
from service.core.resources import SLOTS, Totals


def free_amounts(machine: Machine) -> dict[str, float]:
    """Return what the running tasks leave of each resource that the machine declares."""
    return {name: machine.free_resources.get(name, 0.0) for name, _ in machine.spec.resources}


def resource_use(pool: Pool) -> dict[str, ResourceUse]:
    """Return the slots, and each resource, summed over the machines that are not lost."""
    machines = pool.fleet.machines
    capacity, used = Totals(), Totals()
    for machine in machines:
        if machine.spec.resources:
            capacity.add(machine.spec.resources)
            if machine.running:
                used.add(machine.spec.resources)
                used.add(machine.free_resources.items(), -1)
    capacity[SLOTS] = sum(machine.spec.slots for machine in machines)
    used[SLOTS] = sum(machine.busy_slots for machine in machines)
    return {
        name: ResourceUse(capacity=amount, used=used.get(name, 0.0))
        for name, amount in sorted(capacity.items())
    }


def owners(pool: Pool, use: dict[str, ResourceUse], most: int) -> list[OwnerOut]:
    """Return the owners that have a weight or a running workflow, the largest share first."""
    totals = {name: each.capacity for name, each in use.items()}
    by_name: dict[str | None, Owner] = {name: Owner() for name in pool.owners.weights}
    by_name |= pool.owners.by_name
    shares = {name: dominant_share(owner.held, totals) for name, owner in by_name.items()}
    return [
        OwnerOut(
            owner=name,
            weight=pool.owners.weight(name),
            share=shares[name],
            running_workflows=by_name[name].running_workflows,
        )
        for name in nsmallest(most, shares, key=lambda name: (-shares[name], name or ""))
    ]


def oldest_wait(pool: Pool, now: float) -> float:
    """Return the seconds since the first of the tasks in the line was offered, or 0."""
    return now - min((task.offer.time for task in pool.line.tasks if task.offer), default=now)
