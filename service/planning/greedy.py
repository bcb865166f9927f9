"""List scheduling on a chosen fleet, and with it the two ends of the trade-off."""

import numpy as np

from service.planning.drafts import (
    COST_GROWTH,
    FINISH,
    OFFER_SIZE,
    Drafts,
    make_offers,
    place,
)
from service.planning.evaluator import evaluate_all
from service.planning.problem import Problem
from service.policies.arrays import Bools, Doubles, Ints
from service.policies.compiled import compiled


def list_schedule(problem: Problem, orders: Ints, fleets: Bools, thrifts: Doubles) -> Ints:
    """Each task goes where `finish + thrift * added cost` is least. No thrift is HEFT.

    A task that may not run in its row's fleet goes outside it.
    """
    drafts = Drafts.blank(problem, len(orders))
    offers = np.empty((problem.machine_count, OFFER_SIZE))
    _fill(problem, drafts, orders, fleets, thrifts, np.ones(problem.machine_count, bool), offers)
    return drafts.machines


def extremes(problem: Problem) -> tuple[Ints, Ints]:
    """The orders and machines of two schedules: HEFT's, and the cheapest on one machine."""
    alone = np.eye(problem.machine_count, dtype=bool)[problem.twin < 0]
    fleets = np.vstack([np.ones(problem.machine_count, bool), alone])
    orders = np.tile(problem.most_urgent_first, (len(fleets), 1))
    machines = list_schedule(problem, orders, fleets, np.zeros(len(fleets)))
    cheapest = np.lexsort(evaluate_all(problem, orders, machines).T)[0]
    return orders[:2], machines[[0, cheapest]]


@compiled
def _fill(
    problem: Problem,
    drafts: Drafts,
    orders: Ints,
    fleets: Bools,
    thrifts: Doubles,
    everywhere: Bools,
    offers: Doubles,
) -> None:
    for row in range(len(orders)):
        for step in range(orders.shape[1]):
            task, best, least = orders[row, step], -1, np.inf
            among = fleets[row]
            while best < 0:
                make_offers(problem, drafts, row, task, among, offers)
                for machine in range(len(offers)):
                    if offers[machine, FINISH] < np.inf:
                        score = (
                            offers[machine, FINISH] + thrifts[row] * offers[machine, COST_GROWTH]
                        )
                        if best < 0 or score < least:
                            best, least = machine, score
                among = everywhere
            place(problem, drafts, row, step, task, best, offers[best])
