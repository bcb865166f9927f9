"""Chooses, from a long price list, the few instance types that are worth a search."""

from collections.abc import Sequence

import numpy as np

from service.core.dag import Dag
from service.planning.baselines import on_one_machine
from service.planning.front import Front
from service.planning.problem import Problem, build_problem
from service.planning.request import Billing, Rental, check_placeable, check_size
from service.policies.arrays import Doubles

SHORTLIST_SIZE = 24


def shortlist(
    dag: Dag, types: Sequence[Rental], billing_unit: float, billing: Billing
) -> list[Rental]:
    """Return about SHORTLIST_SIZE of the types, in their order.

    Every task fits one of them, and no type left out has a better list schedule on one machine.
    """
    check_size(dag.specs, 0)
    check_placeable(dag.specs, types)
    if len(types) <= SHORTLIST_SIZE:
        return list(types)
    problem = build_problem(dag, types, billing_unit, billing)
    front = Front(problem)
    on_one_machine(problem, front)
    chosen = set(front.machines[:, 0].tolist())

    votes, fits = _votes(problem), np.isfinite(problem.run_time)
    for kind in np.argsort(-votes, kind="stable")[: np.count_nonzero(votes)].tolist():
        if len(chosen) < SHORTLIST_SIZE or (fits[:, kind] & ~fits[:, [*chosen]].any(1)).any():
            chosen.add(kind)
    return [types[kind] for kind in sorted(chosen)]


def _votes(problem: Problem) -> Doubles:
    """Return a score for each type: the work of the tasks for which it is the best of its kind.

    A task votes for the cheapest type that fits it, for the fastest, and in each class of size
    for the type on which its own share of the machine costs least.
    """
    fits, price = np.isfinite(problem.run_time), problem.price_per_second
    share, slots = np.ones(fits.shape), np.ones(len(price))
    if problem.shares_machines:
        share.fill(0)
        for needed, available in zip(problem.needs.T, problem.capacity.T, strict=True):
            np.maximum(share, needed[:, None] / np.maximum(available, 1e-100), out=share)
        slots = np.minimum(problem.capacity[:, 0], problem.needs[:, 0].sum())
    rent = np.where(fits, share * price / problem.speed, np.inf)
    sizes, top_speed = np.ceil(np.log2(slots)), (fits * problem.speed).max(1, keepdims=True)
    # Of types that are as good for the task, the cheapest gets the vote.
    by_price = np.argsort(price, kind="stable")
    ballots = [
        (by_price, ~fits[:, by_price] * 1.0),
        (by_price, np.where(problem.speed == top_speed, rent, np.inf)[:, by_price]),
        *(
            (alike, rent[:, alike])
            for alike in (by_price[sizes[by_price] == size] for size in np.unique(sizes))
        ),
    ]
    votes, weights = np.zeros(len(price)), np.maximum(problem.work, 1e-100)
    for kinds, scores in ballots:
        np.add.at(votes, kinds[scores.argmin(1)], weights * np.isfinite(scores).any(1))
    return votes
