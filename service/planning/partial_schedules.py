"""Partial schedules, which are built a task at a time, many side by side.

Their times are exact. Their cost is a running estimate, since a later task can stretch an earlier
lease. The estimate only guides the building: the evaluator scores the finished schedule.
"""

from typing import NamedTuple

import numpy as np

from service.planning.evaluator import billed_seconds
from service.planning.occupancy import END, earliest_start, occupy
from service.planning.problem import Problem
from service.policies.arrays import Bools, Doubles, Ints
from service.policies.compiled import allocation_free, compiled

# The columns of an offer: the predicted result of putting a task on one machine.
START, FINISH, LEASED_FROM, LEASE_GROWTH, COST_GROWTH = range(5)
OFFER_SIZE = 5


class Partials(NamedTuple):
    """A batch of partial schedules. Each array has a row for each schedule."""

    order: Ints
    # By task. The machine of a task that is not placed yet is -1.
    machines: Ints
    finish: Doubles
    # By machine. The last lease is the last unbroken stretch for which the machine is held.
    used: Bools
    # When it comes free. For a machine with several slots, that is their mean.
    free: Doubles
    leased_seconds: Doubles
    last_lease_from: Doubles
    last_lease_until: Doubles
    makespan: Doubles
    cost: Doubles
    # The lists of `occupancy`, which are empty unless machines are shared.
    links: Ints
    held: Doubles

    @classmethod
    def empty(cls, problem: Problem, count: int) -> "Partials":
        by_task, by_machine = (count, problem.task_count), (count, problem.machine_count)
        link_count = (problem.task_count + problem.machine_count) * problem.shares_machines
        return cls(
            order=np.zeros(by_task, np.int64),
            machines=np.full(by_task, -1, np.int64),
            finish=np.zeros(by_task),
            used=np.zeros(by_machine, bool),
            free=np.zeros(by_machine),
            leased_seconds=np.zeros(by_machine),
            last_lease_from=np.zeros(by_machine),
            last_lease_until=np.zeros(by_machine),
            makespan=np.zeros(count),
            cost=np.zeros(count),
            links=np.full((count, link_count), END, np.int64),
            held=np.zeros((count, *problem.needs.shape)),
        )

    def select(self, rows: Ints) -> "Partials":
        return Partials._make(array[rows] for array in self)


@compiled
def distinct_machines(problem: Problem, used: Bools) -> Bools:
    """Return a mask of the machines worth trying. Of unused twins, only the first is."""
    distinct = np.empty(len(used), np.bool_)
    for machine, twin in enumerate(problem.previous_twin):
        distinct[machine] = twin < 0 or used[twin]
    return distinct


@allocation_free
def make_offers(
    problem: Problem, batch: Partials, row: int, task: int, among: Bools, offers: Doubles
) -> None:
    """Fill a row of `offers` for each machine. The finish is infinite where there is no offer."""
    per_byte, unit = problem.seconds_per_byte, problem.billing_unit
    first, last = problem.parent_offsets[task], problem.parent_offsets[task + 1]
    needs, capacity = problem.needs, problem.capacity
    finishes, links, held = batch.finish[row], batch.links[row], batch.held[row]
    is_shared = needs.shape[1] > 0
    for machine in range(len(per_byte)):
        if not among[machine] or problem.run_time[task, machine] == np.inf:
            offers[machine, FINISH] = np.inf
            continue
        fetch = problem.fetch_time[task, machine]
        start = fetch if is_shared else max(batch.free[row, machine], fetch)
        since = np.inf if last > first else 0.0
        for edge in range(first, last):
            parent = problem.parents[edge]
            arrival, sender = batch.finish[row, parent], batch.machines[row, parent]
            since = min(since, arrival)
            if sender != machine:
                arrival += problem.edge_bytes[edge] * max(per_byte[machine], per_byte[sender])
            start = max(start, arrival)
        if is_shared and batch.used[row, machine]:
            start = earliest_start(needs, capacity, finishes, links, held, task, machine, start)
        finish = start + problem.run_time[task, machine]

        leased, until = batch.leased_seconds[row, machine], batch.last_lease_until[row, machine]
        lease_from = batch.last_lease_from[row, machine]
        if problem.bills_span:
            since = min(start, lease_from) if batch.used[row, machine] else start
            growth = max(0.0, max(finish, until) - since - leased)
        else:
            since = min(since, start - fetch)
            gaps_filled = min(min(lease_from, finish) - since, until - leased)
            growth = max(0.0, finish - max(since, until)) + max(0.0, gaps_filled)
        billed = billed_seconds(leased + growth, unit) - billed_seconds(leased, unit)
        offers[machine, START] = start
        offers[machine, FINISH] = finish
        offers[machine, LEASED_FROM] = since
        offers[machine, LEASE_GROWTH] = growth
        offers[machine, COST_GROWTH] = billed * problem.price_per_second[machine]


@allocation_free
def place(
    problem: Problem, batch: Partials, row: int, step: int, task: int, machine: int, offer: Doubles
) -> None:
    """Append a task to one schedule, on the machine whose offer is given."""
    per_byte, unit = problem.seconds_per_byte, problem.billing_unit
    since, finish = offer[LEASED_FROM], offer[FINISH]
    batch.order[row, step] = task
    batch.machines[row, task] = machine
    batch.used[row, machine] = True
    batch.finish[row, task] = finish
    if problem.needs.shape[1]:
        finishes, links, held = batch.finish[row], batch.links[row], batch.held[row]
        batch.free[row, machine] += occupy(
            problem.needs, problem.capacity, finishes, links, held, task, machine, offer[START]
        )
    else:
        batch.free[row, machine] = finish
    batch.makespan[row] = max(batch.makespan[row], finish)
    batch.leased_seconds[row, machine] += offer[LEASE_GROWTH]
    batch.cost[row] += offer[COST_GROWTH]
    lease_from, until = batch.last_lease_from[row, machine], batch.last_lease_until[row, machine]
    if problem.bills_span or since > until or since < lease_from <= finish:
        batch.last_lease_from[row, machine] = since
    batch.last_lease_until[row, machine] = max(until, finish)
    if problem.bills_span:
        return

    # A parent's machine is held until its output has arrived.
    for edge in range(problem.parent_offsets[task], problem.parent_offsets[task + 1]):
        parent = problem.parents[edge]
        sender = batch.machines[row, parent]
        transfer = problem.edge_bytes[edge] * max(per_byte[machine], per_byte[sender])
        longer = batch.finish[row, parent] + transfer - batch.last_lease_until[row, sender]
        if sender != machine and longer > 0:
            leased = batch.leased_seconds[row, sender]
            billed = billed_seconds(leased + longer, unit) - billed_seconds(leased, unit)
            batch.cost[row] += billed * problem.price_per_second[sender]
            batch.leased_seconds[row, sender] += longer
            batch.last_lease_until[row, sender] += longer


@allocation_free
def place_all(
    problem: Problem, batch: Partials, step: int, tasks: Ints, machines: Ints, offers: Doubles
) -> None:
    """Append one task to each schedule of the batch."""
    for row in range(len(tasks)):
        place(problem, batch, row, step, tasks[row], machines[row], offers[row])
