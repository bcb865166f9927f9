"""Improves the front found so far, by trying other fleets and by annealing its schedules."""

import numpy as np

from service.planning.backfilling import backfilled
from service.planning.front import hypervolume
from service.planning.list_scheduling import (
    fastest_and_cheapest,
    heft,
    jittered_orders,
    list_schedule,
)
from service.planning.methods.annealing import anneal, positive
from service.planning.search import Search

# The tasks and edges that one move may visit, which keeps a move to some milliseconds.
_WORK_PER_MOVE = 1_000_000
_STEPS_PER_TASK = 60
_MAX_BATCH = 64
_FLEET_SIZES = 32


def local_search(search: Search) -> None:
    problem = search.problem
    size = problem.task_count + len(problem.parents)
    if problem.shares_machines:  # Placing a task also visits the tasks that run beside it.
        size += (
            problem.needs.size * int(min(problem.capacity[:, 0].max(), problem.task_count)) // 16
        )
    steps = min(_STEPS_PER_TASK * problem.task_count, _WORK_PER_MOVE // size)
    steps = min(steps, max(50, search.max_evaluations // 50))
    batch = min(_MAX_BATCH, max(1, _WORK_PER_MOVE // (size * problem.machine_count)))
    search.submit(*fastest_and_cheapest(problem))
    _sweep_fleets(search, batch)

    # Whichever move has lately added more to the front gets more of the turns.
    moves, gains = ((_reschedule, batch), (anneal, steps)), np.full(2, 1e-9)
    while not search.is_over:
        reschedule_odds = np.clip(gains[0] / gains.sum(), 0.15, 0.7)
        chosen = int(search.rng.random() > reschedule_odds)
        (move, count), before = moves[chosen], search.front.points
        move(search, min(count, search.evaluations_left))
        after, gain = search.front.points, 0.0
        if after is not before:
            gain = max(0.0, hypervolume(after, after) - hypervolume(before, after))
        gains[chosen] += 0.1 * (gain + 1e-12 - gains[chosen])


def _sweep_fleets(search: Search, batch: int) -> None:
    """Run HEFT on the best 1, 2, 3... machines: the best for the money, and then the fastest."""
    problem = search.problem
    rankings = (
        np.lexsort([-problem.throughput, problem.price_of_work]),
        np.lexsort([-problem.throughput, -problem.speed]),
    )
    sizes = np.unique(np.geomspace(1, problem.machine_count, _FLEET_SIZES).round())
    fleets = np.vstack([np.argsort(ranking) < sizes[:, None] for ranking in rankings])
    fleets = fleets[: search.evaluations_left]
    for first in range(0, len(fleets), batch):
        if search.is_over:
            return
        search.submit(*heft(problem, fleets[first : first + batch]))


def _reschedule(search: Search, count: int) -> None:
    """List-schedule again on the fleets of known schedules, give or take a few machines."""
    problem, front, rng = search.problem, search.front, search.rng
    picks, rows = rng.integers(len(front), size=count), np.arange(count)
    fleets = np.zeros((count, problem.machine_count), bool)
    fleets[rows[:, None], front.machines[picks]] = True
    for chance in (0.6, 0.2):
        leaving = front.machines[picks, rng.integers(problem.task_count, size=count)]
        fleets[rows, leaving] &= rng.random(count) > chance
        joining = rng.integers(problem.machine_count, size=count)
        fleets[rows, joining] |= rng.random(count) < chance

    orders = jittered_orders(problem, count, rng)
    unchanged = rng.random(count) < 0.2
    orders[unchanged] = front.orders[picks[unchanged]]
    makespans, costs = positive(front.points[picks]).T
    cost_weights = makespans / costs * 10 ** rng.uniform(-2, 1.5, count) * (rng.random(count) < 0.5)
    machines = list_schedule(problem, orders, fleets, cost_weights)
    if problem.shares_machines:  # Half of them fill the gaps that wide tasks leave.
        orders[::2] = backfilled(problem, orders[::2], machines[::2])[0]
    search.submit(orders, machines)
