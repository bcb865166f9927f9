"""Scores every method's schedules, by equations 1 to 11 of TFP-RL's paper.

A schedule is an order of the tasks, parents first, and a machine for each task.
"""

from typing import NamedTuple

import numpy as np

from service.planning.problem import Problem
from service.policies.arrays import Doubles, Ints
from service.policies.compiled import compiled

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

    @classmethod
    def empty(cls, problem: Problem) -> "Timeline":
        return cls(*np.zeros((4, problem.task_count)), *np.zeros((2, problem.machine_count)))


@compiled
def billed_seconds(leased: float, billing_unit: float) -> float:
    return float(np.ceil(leased / billing_unit * _ALMOST_ONE)) * billing_unit


@compiled
def evaluate(
    problem: Problem, order: Ints, machines: Ints, timeline: Timeline
) -> tuple[float, float]:
    """Return a schedule's makespan and cost, and write its times into `timeline`."""
    start, finish, leased_from, leased_until, leased_seconds, free = timeline
    per_byte = problem.seconds_per_byte
    free.fill(0.0)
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
        start[task] = begin
        finish[task] = leased_until[task] = free[machine] = begin + problem.run_time[task, machine]
        leased_from[task] = min(first_output, begin - fetch)
        makespan = max(makespan, finish[task])

    # A machine's leases overlap. Stretching each back to the earliest start of any later one
    # leaves their union as it is, and sorts them, so that one sweep measures it.
    earliest = free
    earliest.fill(np.inf)
    for step in range(len(order) - 1, -1, -1):
        task = order[step]
        leased_from[task] = min(leased_from[task], earliest[machines[task]])
        earliest[machines[task]] = leased_from[task]
    counted_until = free
    counted_until.fill(0.0)
    leased_seconds.fill(0.0)
    for task in order:
        machine = machines[task]
        if leased_until[task] > counted_until[machine]:
            since = max(leased_from[task], counted_until[machine])
            leased_seconds[machine] += leased_until[task] - since
            counted_until[machine] = leased_until[task]

    cost = 0.0
    for machine in range(len(per_byte)):
        billed = billed_seconds(leased_seconds[machine], problem.billing_unit)
        cost += billed * problem.price_per_second[machine]
    return makespan, cost


def evaluate_all(problem: Problem, orders: Ints, machines: Ints) -> Doubles:
    """Return a point, which is a row of makespan and cost, for each schedule."""
    points = np.empty((len(orders), 2))
    orders, machines = (np.ascontiguousarray(each, np.int64) for each in (orders, machines))
    _evaluate_rows(problem, orders, machines, Timeline.empty(problem), points)
    return points


@compiled
def _evaluate_rows(
    problem: Problem, orders: Ints, machines: Ints, timeline: Timeline, points: Doubles
) -> None:
    for row in range(len(orders)):
        points[row, 0], points[row, 1] = evaluate(problem, orders[row], machines[row], timeline)
