"""Schedules that are built a task at a time, many side by side.

A draft's times are exact. Its cost is a running estimate, since a later task can stretch an earlier
lease. It only guides the building: the evaluator scores the finished schedule.
"""

from typing import NamedTuple

import numpy as np

from service.planning.evaluator import billed_seconds
from service.planning.problem import Problem
from service.policies.arrays import Bools, Doubles, Ints
from service.policies.compiled import compiled

# The columns of an offer: what would come of putting a task on one machine.
START, FINISH, LEASED_FROM, LEASE_GROWTH, COST_GROWTH = range(5)
OFFER_SIZE = 5


class Drafts(NamedTuple):
    """Each array has a row for each draft."""

    order: Ints
    # By task.
    machines: Ints
    finish: Doubles
    # By machine. The last lease is the last unbroken stretch for which the machine is held.
    used: Bools
    free: Doubles
    leased_seconds: Doubles
    last_lease_from: Doubles
    last_lease_until: Doubles
    makespan: Doubles
    cost: Doubles

    @classmethod
    def blank(cls, problem: Problem, count: int) -> "Drafts":
        by_task, by_machine = (count, problem.task_count), (count, problem.machine_count)
        return cls(
            order=np.zeros(by_task, np.int64),
            machines=np.zeros(by_task, np.int64),
            finish=np.zeros(by_task),
            used=np.zeros(by_machine, bool),
            free=np.zeros(by_machine),
            leased_seconds=np.zeros(by_machine),
            last_lease_from=np.zeros(by_machine),
            last_lease_until=np.zeros(by_machine),
            makespan=np.zeros(count),
            cost=np.zeros(count),
        )

    def copies_of(self, rows: Ints) -> "Drafts":
        return Drafts._make(array[rows] for array in self)


@compiled
def mark_distinct(problem: Problem, used: Bools, distinct: Bools) -> None:
    """Of the unused machines that differ only by name, one is enough to consider."""
    for machine, twin in enumerate(problem.twin):
        distinct[machine] = twin < 0 or used[twin]


@compiled
def make_offers(
    problem: Problem, drafts: Drafts, row: int, task: int, among: Bools, offers: Doubles
) -> None:
    """A row of `offers` for each machine. Its finish is infinite where there is no offer."""
    pace, unit = problem.seconds_per_byte, problem.billing_unit
    first, last = problem.parent_offsets[task], problem.parent_offsets[task + 1]
    for machine in range(len(pace)):
        if not among[machine] or problem.run_time[task, machine] == np.inf:
            offers[machine, FINISH] = np.inf
            continue
        fetch = problem.fetch_time[task, machine]
        start = max(drafts.free[row, machine], fetch)
        since = np.inf if last > first else 0.0
        for edge in range(first, last):
            parent = problem.parents[edge]
            arrival, sender = drafts.finish[row, parent], drafts.machines[row, parent]
            since = min(since, arrival)
            if sender != machine:
                arrival += problem.edge_bytes[edge] * max(pace[machine], pace[sender])
            start = max(start, arrival)
        finish = start + problem.run_time[task, machine]
        since = min(since, start - fetch)

        leased, until = drafts.leased_seconds[row, machine], drafts.last_lease_until[row, machine]
        gaps_filled = min(drafts.last_lease_from[row, machine] - since, until - leased)
        growth = max(0.0, finish - max(since, until)) + max(0.0, gaps_filled)
        billed = billed_seconds(leased + growth, unit) - billed_seconds(leased, unit)
        offers[machine, START] = start
        offers[machine, FINISH] = finish
        offers[machine, LEASED_FROM] = since
        offers[machine, LEASE_GROWTH] = growth
        offers[machine, COST_GROWTH] = billed * problem.price_per_second[machine]


@compiled
def place(
    problem: Problem, drafts: Drafts, row: int, step: int, task: int, machine: int, offer: Doubles
) -> None:
    pace, unit = problem.seconds_per_byte, problem.billing_unit
    since, finish = offer[LEASED_FROM], offer[FINISH]
    drafts.order[row, step] = task
    drafts.machines[row, task] = machine
    drafts.used[row, machine] = True
    drafts.finish[row, task] = drafts.free[row, machine] = finish
    drafts.makespan[row] = max(drafts.makespan[row], finish)
    drafts.leased_seconds[row, machine] += offer[LEASE_GROWTH]
    drafts.cost[row] += offer[COST_GROWTH]
    if not drafts.last_lease_from[row, machine] <= since <= drafts.last_lease_until[row, machine]:
        drafts.last_lease_from[row, machine] = since
    drafts.last_lease_until[row, machine] = max(drafts.last_lease_until[row, machine], finish)

    # A parent's machine is held until its output has arrived.
    for edge in range(problem.parent_offsets[task], problem.parent_offsets[task + 1]):
        parent = problem.parents[edge]
        sender = drafts.machines[row, parent]
        transfer = problem.edge_bytes[edge] * max(pace[machine], pace[sender])
        longer = drafts.finish[row, parent] + transfer - drafts.last_lease_until[row, sender]
        if sender != machine and longer > 0:
            leased = drafts.leased_seconds[row, sender]
            billed = billed_seconds(leased + longer, unit) - billed_seconds(leased, unit)
            drafts.cost[row] += billed * problem.price_per_second[sender]
            drafts.leased_seconds[row, sender] += longer
            drafts.last_lease_until[row, sender] += longer


@compiled
def place_all(
    problem: Problem, drafts: Drafts, step: int, tasks: Ints, machines: Ints, offers: Doubles
) -> None:
    for row in range(len(tasks)):
        place(problem, drafts, row, step, tasks[row], machines[row], offers[row])
