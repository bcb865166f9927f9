"""Scores every method's schedules, by equations 1 to 11 of TFP-RL's paper.

A schedule is an order of the tasks, parents first, and a machine for each task. A task starts
as soon as its inputs have arrived and the tasks before it in the order leave it room.
"""

from typing import NamedTuple

import numpy as np

from service.planning.occupancy import END, earliest_start, occupy
from service.planning.problem import Problem
from service.policies.arrays import Doubles, Ints
from service.policies.compiled import allocation_free, compiled

# A lease of exactly three units must not become four by a rounding error.
_ALMOST_ONE = 1 - 1e-12


class Timeline(NamedTuple):
    """The arrays that `evaluate` fills. One timeline serves many calls."""

    # By task.
    start: Doubles
    finish: Doubles
    leased_from: Doubles
    leased_until: Doubles
    # By machine.
    leased_seconds: Doubles
    scratch: Doubles
    # The lists of `occupancy`, and afterwards of the leases.
    links: Ints
    held: Doubles

    @classmethod
    def empty(cls, problem: Problem) -> "Timeline":
        tasks, machines = problem.run_time.shape
        lists = np.zeros(tasks + machines, np.int64), np.zeros(problem.needs.shape)
        return cls._make([*np.zeros((4, tasks)), *np.zeros((2, machines)), *lists])


@compiled
def billed_seconds(leased: float, billing_unit: float) -> float:
    return float(np.ceil(leased / billing_unit * _ALMOST_ONE)) * billing_unit


@allocation_free
def evaluate(
    problem: Problem, order: Ints, machines: Ints, timeline: Timeline
) -> tuple[float, float]:
    """Return a schedule's makespan and cost, and write its times into `timeline`."""
    start, finish, leased_from, leased_until, leased_seconds, free, links, held = timeline
    per_byte, needs, capacity = problem.seconds_per_byte, problem.needs, problem.capacity
    is_shared = needs.shape[1] > 0
    free.fill(0.0)
    if is_shared:
        links.fill(END)
    makespan = 0.0
    for task in order:
        machine = machines[task]
        fetch = problem.fetch_time[task, machine]
        begin = max(free[machine], fetch)
        first, last = problem.parent_offsets[task], problem.parent_offsets[task + 1]
        first_output = np.inf if last > first else 0.0
        for edge in range(first, last):
            parent = problem.parents[edge]
            arrival, sender = finish[parent], machines[parent]
            first_output = min(first_output, arrival)
            if sender != machine:
                arrival += problem.edge_bytes[edge] * max(per_byte[machine], per_byte[sender])
                leased_until[parent] = max(leased_until[parent], arrival)
            begin = max(begin, arrival)
        if is_shared:
            begin = earliest_start(needs, capacity, finish, links, held, task, machine, begin)
        start[task] = begin
        finish[task] = leased_until[task] = begin + problem.run_time[task, machine]
        if is_shared:
            occupy(needs, capacity, finish, links, held, task, machine, begin)
        else:
            free[machine] = finish[task]
        leased_from[task] = min(first_output, begin - fetch)
        makespan = max(makespan, finish[task])

    leased_seconds.fill(0.0)
    if problem.bills_span:
        _measure_spans(order, machines, start, finish, free, leased_seconds)
    elif is_shared:
        _measure_leases(order, machines, leased_from, leased_until, links, leased_seconds)
    else:
        _measure_queued_leases(order, machines, leased_from, leased_until, free, leased_seconds)
    cost = 0.0
    for machine in range(len(per_byte)):
        billed = billed_seconds(leased_seconds[machine], problem.billing_unit)
        cost += billed * problem.price_per_second[machine]
    return makespan, cost


@allocation_free
def _measure_spans(
    order: Ints, machines: Ints, start: Doubles, finish: Doubles, first: Doubles, seconds: Doubles
) -> None:
    """Write the time from each machine's first start to its last finish into `seconds`."""
    first.fill(np.inf)
    for task in order:
        first[machines[task]] = min(first[machines[task]], start[task])
    for task in order:
        seconds[machines[task]] = max(seconds[machines[task]], finish[task] - first[machines[task]])


@allocation_free
def _measure_leases(
    order: Ints, machines: Ints, since: Doubles, until: Doubles, links: Ints, seconds: Doubles
) -> None:
    """Write the length of the union of each machine's leases into `seconds`."""
    # Each machine has a linked list of leases that do not overlap, from the latest down.
    links.fill(END)
    for task in order:
        later = len(order) + machines[task]
        while links[later] != END and since[links[later]] > until[task]:
            later = links[later]
        other = links[later]
        while other != END and until[other] >= since[task]:
            since[task], until[task] = (
                min(since[task], since[other]),
                max(until[task], until[other]),
            )
            other = links[other]
        links[later], links[task] = task, other
    for machine in range(len(seconds)):
        task = links[len(order) + machine]
        while task != END:
            seconds[machine] += until[task] - since[task]
            task = links[task]


@allocation_free
def _measure_queued_leases(
    order: Ints, machines: Ints, since: Doubles, until: Doubles, scratch: Doubles, seconds: Doubles
) -> None:
    """Do as `_measure_leases`, but faster, for machines that run one task at a time."""
    # Stretching each lease back to the earliest start of any later one leaves their union as it
    # is, and sorts them, so that one sweep measures it.
    earliest = scratch
    earliest.fill(np.inf)
    for step in range(len(order) - 1, -1, -1):
        task = order[step]
        since[task] = earliest[machines[task]] = min(since[task], earliest[machines[task]])
    counted_until = scratch
    counted_until.fill(0.0)
    for task in order:
        machine = machines[task]
        if until[task] > counted_until[machine]:
            seconds[machine] += until[task] - max(since[task], counted_until[machine])
            counted_until[machine] = until[task]


def evaluate_all(problem: Problem, orders: Ints, machines: Ints) -> Doubles:
    """Return a point, which is a row of makespan and cost, for each schedule."""
    points = np.empty((len(orders), 2))
    orders, machines = (np.ascontiguousarray(each, np.int64) for each in (orders, machines))
    _evaluate_rows(problem, orders, machines, Timeline.empty(problem), points)
    return points


@allocation_free
def _evaluate_rows(
    problem: Problem, orders: Ints, machines: Ints, timeline: Timeline, points: Doubles
) -> None:
    for row in range(len(orders)):
        points[row, 0], points[row, 1] = evaluate(problem, orders[row], machines[row], timeline)
