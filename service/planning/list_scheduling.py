"""List scheduling: order the tasks by priority, and then give each the best machine in turn."""

import numpy as np

from service.planning.evaluator import evaluate_all
from service.planning.partial_schedules import (
    COST_GROWTH,
    FINISH,
    OFFER_SIZE,
    Partials,
    make_offers,
    place,
)
from service.planning.problem import Problem
from service.policies.arrays import Bools, Doubles, Ints
from service.policies.compiled import compiled

_MAX_JITTER = 0.3
_TYPES_TRIED_ALONE = 24


def orders_by_priority(problem: Problem, priorities: Doubles) -> Ints:
    """Return a task order for each row of priorities: parents first, then the highest."""
    inherited = np.array(priorities, float, order="C")
    _inherit_from_children(problem, inherited)
    return problem.heft_order[np.argsort(-inherited[:, problem.heft_order], kind="stable")]


def jittered_orders(problem: Problem, count: int, rng: np.random.Generator) -> Ints:
    """Return random task orders near HEFT's, most of them very near."""
    spread = _MAX_JITTER * rng.random((count, 1)) ** 4
    noise = np.exp(spread * rng.standard_normal((count, problem.task_count)))
    return orders_by_priority(problem, problem.upward_rank * noise)


def list_schedule(problem: Problem, orders: Ints, fleets: Bools, cost_weights: Doubles) -> Ints:
    """Return the machines of a schedule for each order, on the fleet (a mask) of the same row.

    Each task goes where `finish + cost_weight * added cost` is least, so a weight of 0 is HEFT.
    A task that may not run in its fleet goes outside it.
    """
    batch = Partials.empty(problem, len(orders))
    _place_greedily(problem, batch, orders, fleets, cost_weights)
    return batch.machines


def heft(problem: Problem, fleets: Bools) -> tuple[Ints, Ints]:
    """Return the orders and machines of HEFT's schedule on each fleet."""
    orders = np.tile(problem.heft_order, (len(fleets), 1))
    return orders, list_schedule(problem, orders, fleets, np.zeros(len(fleets)))


def fastest_and_cheapest(problem: Problem) -> tuple[Ints, Ints]:
    """Return the orders and machines of HEFT's schedule, and of the cheapest on one machine."""
    types = np.flatnonzero(problem.previous_twin < 0)
    if problem.shares_machines:  # A schedule on a large machine is slow to score.
        types = np.sort(types[np.argsort(problem.price_of_work[types])[:_TYPES_TRIED_ALONE]])
    alone = np.eye(problem.machine_count, dtype=bool)[types]
    orders, machines = heft(problem, np.vstack([np.ones(problem.machine_count, bool), alone]))
    cheapest = np.lexsort(evaluate_all(problem, orders, machines).T)[0]
    return orders[:2], machines[[0, cheapest]]


@compiled
def _inherit_from_children(problem: Problem, priorities: Doubles) -> None:
    for row in range(len(priorities)):
        for step in range(priorities.shape[1] - 1, -1, -1):
            task = problem.heft_order[step]
            for edge in range(problem.parent_offsets[task], problem.parent_offsets[task + 1]):
                parent = problem.parents[edge]
                priorities[row, parent] = max(priorities[row, parent], priorities[row, task])


@compiled
def _place_greedily(
    problem: Problem, batch: Partials, orders: Ints, fleets: Bools, cost_weights: Doubles
) -> None:
    offers = np.empty((len(problem.speed), OFFER_SIZE))
    everywhere = np.ones(len(offers), np.bool_)
    is_shared = problem.needs.shape[1] > 0
    for row, weight in enumerate(cost_weights):
        for step, task in enumerate(orders[row]):
            among, best, least = fleets[row], -1, np.inf
            while best < 0:
                make_offers(problem, batch, row, task, among, offers)
                for machine in range(len(offers)):
                    if offers[machine, FINISH] < np.inf:
                        score = offers[machine, FINISH] + weight * offers[machine, COST_GROWTH]
                        if best < 0 or score < least:
                            best, least = machine, score
                        elif is_shared and score == least:
                            # Instance types often differ in size alone, so ties are the rule.
                            is_cheaper = offers[machine, COST_GROWTH] < offers[best, COST_GROWTH]
                            best = machine if is_cheaper else best
                among = everywhere
            place(problem, batch, row, step, task, best, offers[best])
