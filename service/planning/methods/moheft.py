"""MOHEFT, from "Multi-objective workflow scheduling in Amazon EC2" (Durillo and Prodan)."""

import time

import moocore
import numpy as np

from service.planning.drafts import (
    COST_GROWTH,
    FINISH,
    OFFER_SIZE,
    Drafts,
    make_offers,
    mark_distinct,
    place_all,
)
from service.planning.front import comparable
from service.planning.problem import Problem
from service.planning.search import Search
from service.policies.arrays import Bools, Doubles, Ints
from service.policies.compiled import compiled

_FIRST_WIDTH = 10
# Of drafts times tasks or machines, which bounds the memory.
_MOST_CELLS = 2_000_000


def moheft(search: Search) -> None:
    """Runs with ever more drafts. A draft is tried on each machine: that many evaluations."""
    problem, width, last_width = search.problem, _FIRST_WIDTH, 0
    while not search.is_over:
        affordable = max(1, search.evaluations_left // problem.machine_count)
        if affordable <= 2 * width:  # No wider pass could follow, so this one takes all.
            width = affordable
        width = min(width, _MOST_CELLS // max(problem.task_count, problem.machine_count))
        if width <= last_width:
            return
        started = time.monotonic()
        if (drafts := _one_pass(search, width)) is None:
            return
        search.submit(drafts.order, drafts.machines, width * problem.machine_count)
        if len(drafts.cost) < width:  # Nothing was left out, so more room would change nothing.
            return
        passes_left = search.seconds_left / max(time.monotonic() - started, 1e-6)
        last_width, width = width, int(width * min(3, 0.8 * passes_left))


def _one_pass(search: Search, width: int) -> Drafts | None:
    problem = search.problem
    drafts, distinct = Drafts.blank(problem, 1), np.empty(problem.machine_count, bool)
    for step, task in enumerate(problem.most_urgent_first):
        if search.seconds_left <= 0:
            return None
        offers = np.empty((len(drafts.cost), problem.machine_count, OFFER_SIZE))
        _offer_to_all(problem, drafts, task, distinct, offers)
        rows, machines = np.nonzero(offers[..., FINISH] < np.inf)
        offers = offers[rows, machines]
        makespans = np.maximum(drafts.makespan[rows], offers[:, FINISH])
        points = np.column_stack([makespans, drafts.cost[rows] + offers[:, COST_GROWTH]])
        kept = _survivors(comparable(points), offers[:, FINISH], width)
        drafts = drafts.copies_of(rows[kept])
        place_all(problem, drafts, step, np.full(len(kept), task), machines[kept], offers[kept])
    return drafts


def _survivors(points: Doubles, finishes: Doubles, width: int) -> Ints:
    """By Pareto rank, then crowding distance. Among equals, the one that ends this task first."""
    ranked = np.lexsort([finishes, points[:, 1], points[:, 0]])
    ranked = ranked[np.diff(points[ranked], axis=0, prepend=-1).any(1)]
    if len(ranked) <= width:
        return ranked
    ranks = moocore.pareto_rank(points[ranked])
    last_rank = np.partition(ranks, width - 1)[width - 1]
    safe, contested = ranked[ranks < last_rank], ranked[ranks == last_rank]
    edge = points[contested]
    room = np.full(len(edge), np.inf)
    room[1:-1] = (np.abs(edge[2:] - edge[:-2]) / np.ptp(edge, axis=0)).sum(1)
    return np.concatenate([safe, contested[np.argsort(-room, kind="stable")[: width - len(safe)]]])


@compiled
def _offer_to_all(
    problem: Problem, drafts: Drafts, task: int, distinct: Bools, offers: Doubles
) -> None:
    for row in range(len(offers)):
        mark_distinct(problem, drafts.used[row], distinct)
        make_offers(problem, drafts, row, task, distinct, offers[row])
