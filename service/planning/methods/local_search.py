"""Improves the front found so far, by trying other fleets and by annealing its schedules."""

import numpy as np

from service.planning.front import hypervolume
from service.planning.greedy import extremes, list_schedule
from service.planning.methods.annealing import DRAWS, anneal
from service.planning.orders import jittered_orders
from service.planning.search import Search
from service.policies.arrays import Doubles

# Of tasks and edges visited in one call, which keeps a call to some milliseconds.
_WORK_PER_WALK = 1_000_000
_WORK_PER_REFIT = 1_000_000
_STEPS_PER_TASK = 60
_MOST_REFITS = 64
_FLEET_SIZES = 32


def local_search(search: Search) -> None:
    problem = search.problem
    size = problem.task_count + len(problem.parents)
    steps = min(_STEPS_PER_TASK * problem.task_count, _WORK_PER_WALK // size)
    steps = min(steps, max(50, search.max_evaluations // 50))
    refits = min(_MOST_REFITS, max(1, _WORK_PER_REFIT // (size * problem.machine_count)))
    search.submit(*extremes(problem))
    _sweep_fleets(search, refits)

    # Whichever move has lately added more to the front gets more of the turns.
    moves, gains = ((_refit, refits), (_walk, steps)), np.full(2, 1e-9)
    while not search.is_over:
        refit_odds = np.clip(gains[0] / gains.sum(), 0.15, 0.7)
        chosen = int(search.rng.random() > refit_odds)
        (move, count), before = moves[chosen], search.front.points
        move(search, min(count, search.evaluations_left))
        after, gain = search.front.points, 0.0
        if after is not before:
            gain = max(0.0, hypervolume(after, after) - hypervolume(before, after))
        gains[chosen] += 0.1 * (gain + 1e-12 - gains[chosen])


def _sweep_fleets(search: Search, batch: int) -> None:
    """HEFT on the best 1, 2, 3... machines: best for the money, and then simply fastest."""
    problem = search.problem
    price_of_work = problem.price_per_second / problem.speed
    rankings = (
        np.lexsort([-problem.speed, price_of_work]),
        np.argsort(-problem.speed, kind="stable"),
    )
    sizes = np.unique(np.geomspace(1, problem.machine_count, _FLEET_SIZES).round())
    fleets = np.vstack([np.argsort(ranking) < sizes[:, None] for ranking in rankings])
    fleets = fleets[: search.evaluations_left]
    for first in range(0, len(fleets), batch):
        if search.is_over:
            return
        some = fleets[first : first + batch]
        orders = np.tile(problem.most_urgent_first, (len(some), 1))
        search.submit(orders, list_schedule(problem, orders, some, np.zeros(len(some))))


def _refit(search: Search, count: int) -> None:
    """List-schedules afresh on the machines of known schedules, give or take a few."""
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
    makespans, costs = _positive(front.points[picks]).T
    thrifts = makespans / costs * 10 ** rng.uniform(-2, 1.5, count) * (rng.random(count) < 0.5)
    search.submit(orders, list_schedule(problem, orders, fleets, thrifts))


def _walk(search: Search, steps: int) -> None:
    front, rng = search.front, search.rng
    # A schedule with wide gaps beside it has the most to gain.
    points = front.points
    gaps = np.abs(np.diff(points, axis=0)) / _positive(points[1:] + points[:-1])
    room = np.convolve(np.sqrt(gaps.sum(1)), [1, 1]) if len(gaps) else np.ones(1)
    room[[0, -1]] = room.max()
    pick = rng.choice(len(front), p=room / room.sum())

    share = 1 / (1 + np.exp(rng.normal(0, 2)))
    weights = np.array([share, 1 - share]) / _positive(points[pick])
    heat = 10 ** rng.uniform(-2, 0.3) / search.problem.task_count**1.3
    orders, machines = anneal(
        search.problem,
        front.orders[pick],
        front.machines[pick],
        weights,
        heat,
        points,
        rng.random((steps, DRAWS)),
    )
    search.submit(orders, machines, steps)


def _positive(values: Doubles) -> Doubles:
    return np.maximum(values, 1e-100)
