"""MOHEFT, from "Multi-objective workflow scheduling in Amazon EC2" (Durillo and Prodan)."""

import time

import moocore
import numpy as np

from service.planning.front import rounded
from service.planning.partial_schedules import (
    COST_GROWTH,
    FINISH,
    OFFER_SIZE,
    Partials,
    distinct_machines,
    make_offers,
    place_all,
)
from service.planning.problem import Problem
from service.planning.search import Search
from service.policies.arrays import Doubles, Ints
from service.policies.compiled import compiled

_FIRST_WIDTH = 10
# The limit on the width times the tasks, machines or needs, which bounds the memory.
_MAX_CELLS = 2_000_000


def moheft(search: Search) -> None:
    """Run ever wider passes. A pass's width is how many partial schedules it keeps."""
    problem, width, last_width = search.problem, _FIRST_WIDTH, 0
    while not search.is_over:
        # Each partial schedule is tried on every machine, which counts as that many evaluations.
        affordable = max(1, search.evaluations_left // problem.machine_count)
        if affordable <= 2 * width:  # No wider pass could follow, so this one takes all.
            width = affordable
        width = min(width, _MAX_CELLS // max(*problem.run_time.shape, problem.needs.size))
        if width <= last_width:
            return
        started = time.monotonic()
        if (batch := _one_pass(search, width)) is None:
            return
        search.submit(batch.order, batch.machines, width * problem.machine_count)
        if len(batch.cost) < width:  # Nothing was left out, so more room would change nothing.
            return
        passes_left = search.seconds_left / max(time.monotonic() - started, 1e-6)
        last_width, width = width, int(width * min(3, 0.8 * passes_left))


def _one_pass(search: Search, width: int) -> Partials | None:
    problem = search.problem
    batch = Partials.empty(problem, 1)
    for step, task in enumerate(problem.heft_order):
        if search.seconds_left <= 0:
            return None
        offers = np.empty((len(batch.cost), problem.machine_count, OFFER_SIZE))
        _offer_to_all(problem, batch, task, offers)
        rows, machines = np.nonzero(offers[..., FINISH] < np.inf)
        offers = offers[rows, machines]
        makespans = np.maximum(batch.makespan[rows], offers[:, FINISH])
        points = np.column_stack([makespans, batch.cost[rows] + offers[:, COST_GROWTH]])
        kept = _survivors(rounded(points), offers[:, FINISH], width)
        batch = batch.select(rows[kept])
        place_all(problem, batch, step, np.full(len(kept), task), machines[kept], offers[kept])
    return batch


def _survivors(points: Doubles, finishes: Doubles, width: int) -> Ints:
    """Select points by Pareto rank, then crowding distance. Of equals, the earliest finish wins."""
    ranked = np.lexsort([finishes, points[:, 1], points[:, 0]])
    ranked = ranked[np.diff(points[ranked], axis=0, prepend=-1).any(1)]
    if len(ranked) <= width:
        return ranked
    ranks = moocore.pareto_rank(points[ranked])
    last_rank = np.partition(ranks, width - 1)[width - 1]
    safe, contested = ranked[ranks < last_rank], ranked[ranks == last_rank]
    edge = points[contested]
    crowding = np.full(len(edge), np.inf)
    crowding[1:-1] = (np.abs(edge[2:] - edge[:-2]) / np.ptp(edge, axis=0)).sum(1)
    return np.concatenate([safe, contested[np.argsort(-crowding, kind="stable")]])[:width]


@compiled
def _offer_to_all(problem: Problem, batch: Partials, task: int, offers: Doubles) -> None:
    for row in range(len(offers)):
        distinct = distinct_machines(problem, batch.used[row])
        make_offers(problem, batch, row, task, distinct, offers[row])
