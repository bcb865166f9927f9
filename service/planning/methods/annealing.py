"""Simulated annealing of one schedule of the front, which keeps each new trade-off it passes."""

from typing import NamedTuple

import numpy as np

from service.planning.evaluator import Timeline, evaluate
from service.planning.problem import Problem
from service.planning.search import Search
from service.policies.arrays import Doubles, Ints
from service.policies.compiled import compiled

# The random numbers that one step takes.
_DRAWS = 5
_MAX_FOUND = 32
# Most changes alter neither the makespan nor the rounded-up cost. The mean finish time and the
# leases before rounding get this much weight, to give those plateaus a slope.
_SLOPE = 0.15
_CLEARLY_LESS = 1 - 1e-9

# One task, or all of one machine's, goes to any machine or to one in use. Two tasks swap machines.
# A task moves in the order. Each kind is listed as many times as it happens in a hundred.
_TO_ANY, _TO_USED, _REORDER_TO_USED, _SWAP, _REORDER, _ALL_TO_USED, _ALL_TO_ANY = range(7)
_MOVES = np.repeat(np.arange(7), [10, 20, 15, 25, 23, 4, 3])


class _Found(NamedTuple):
    """New non-dominated schedules. An unused row has an infinite point."""

    points: Doubles
    orders: Ints
    machines: Ints


def anneal(search: Search, steps: int) -> None:
    """Anneal a random schedule of the front, under random weights for makespan and cost."""
    problem, front, points, rng = search.problem, search.front, search.front.points, search.rng
    # A schedule with wide gaps beside it has the most to gain.
    gaps = np.abs(np.diff(points, axis=0)) / positive(points[1:] + points[:-1])
    room = np.convolve(np.sqrt(gaps.sum(1)), [1, 1]) if len(gaps) else np.ones(1)
    room[[0, -1]] = room.max()
    pick = rng.choice(len(front), p=room / room.sum())
    start = np.stack([front.orders[pick], front.machines[pick]])

    share = 1 / (1 + np.exp(rng.normal(0, 2)))
    weights = np.array([share, 1 - share]) / positive(points[pick])
    temperature = 10 ** rng.uniform(-2, 0.3) / problem.task_count**1.3
    draws = rng.random((steps, _DRAWS))
    orders, machines = np.empty((2, _MAX_FOUND, problem.task_count), np.int64)
    found = _Found(np.full((_MAX_FOUND, 2), np.inf), orders, machines)
    _walk(problem, start, Timeline.empty(problem), weights, temperature, points, draws, found)
    is_used = found.points[:, 0] < np.inf
    search.submit(orders[is_used], machines[is_used], steps)


def positive(values: Doubles) -> Doubles:
    """Return the values with zeros made tiny, so that they can be divisors."""
    return np.maximum(values, 1e-100)


@compiled
def _walk(
    problem: Problem,
    current: Ints,
    timeline: Timeline,
    weights: Doubles,
    temperature: float,
    front: Doubles,
    draws: Doubles,
    found: _Found,
) -> None:
    """Take a step for each row of `draws`. The rows of `current` are an order and its machines."""
    trial = current.copy()
    order, machines, energy = trial[0], trial[1], np.inf
    for step in range(len(draws)):
        if step and not _mutate(problem, order, machines, draws[step]):
            continue
        makespan, cost = evaluate(problem, order, machines, timeline)
        _keep_if_new(makespan, cost, order, machines, front, found)

        mean_finish = rent = 0.0
        for finish in timeline.finish:
            mean_finish += finish / len(order)
        for machine, leased in enumerate(timeline.leased_seconds):
            rent += leased * problem.price_per_second[machine]
        new = weights[0] * (makespan + _SLOPE * mean_finish) + weights[1] * (cost + _SLOPE * rent)
        source, target = current, trial
        if new <= energy - temperature * (1 - step / len(draws)) * np.log(draws[step, 4]):
            source, target, energy = trial, current, new
        for at in range(len(order)):
            target[0, at], target[1, at] = source[0, at], source[1, at]


@compiled
def _keep_if_new(
    makespan: float, cost: float, order: Ints, machines: Ints, front: Doubles, found: _Found
) -> None:
    for known in range(len(front)):
        if front[known, 0] * _CLEARLY_LESS <= makespan and front[known, 1] * _CLEARLY_LESS <= cost:
            return
    points, slot = found.points, -1
    for known in range(len(points)):
        if points[known, 0] <= makespan and points[known, 1] <= cost:
            return
        if makespan <= points[known, 0] and cost <= points[known, 1]:
            points[known, 0] = points[known, 1] = np.inf
            slot = known
    if slot < 0:
        slot = int(makespan * 1e6 % len(points))  # Replace an arbitrary one.
    points[slot, 0], points[slot, 1] = makespan, cost
    for at in range(len(order)):
        found.orders[slot, at], found.machines[slot, at] = order[at], machines[at]


@compiled
def _mutate(problem: Problem, order: Ints, machines: Ints, draw: Doubles) -> bool:
    """Apply one random move to the schedule, and return whether that changed it."""
    count, machine_count = problem.run_time.shape
    move = _MOVES[int(draw[0] * len(_MOVES))]
    at, other_at = int(draw[1] * count), int(draw[2] * count)
    if move == _SWAP:  # Neighbours in the order are the likeliest to fit each other's place.
        other_at = min(count - 1, max(0, at + int((2 * draw[2] - 1) ** 3 * count)))
    task, other = order[at], order[other_at]
    old, new = machines[task], machines[other]
    if move in (_TO_ANY, _ALL_TO_ANY):
        new = int(draw[2] * machine_count)
    reordered = move in (_REORDER, _REORDER_TO_USED) and _reorder(problem, order, at, draw[3])
    if move == _REORDER or old == new or problem.run_time[task, new] == np.inf:
        return reordered

    if move in (_ALL_TO_ANY, _ALL_TO_USED):
        trade = draw[3] < 0.5
        for each in range(count):
            if machines[each] == old and problem.run_time[each, new] < np.inf:
                machines[each] = new
            elif trade and machines[each] == new and problem.run_time[each, old] < np.inf:
                machines[each] = old
    elif move == _SWAP and problem.run_time[other, old] < np.inf:
        machines[other] = old
    machines[task] = new
    return True


@compiled
def _reorder(problem: Problem, order: Ints, at: int, draw: float) -> bool:
    """Move a task within the order, but not past a parent or child. Return whether it moved."""
    task = order[at]
    direction = 1 if draw >= 0.5 else -1
    offsets, neighbours = problem.parent_offsets, problem.parents
    if direction > 0:
        offsets, neighbours = problem.child_offsets, problem.children
    start, steps = at, 1 + int((2 * draw - 1) ** 2 * len(order))
    while abs(at - start) < steps and 0 <= at + direction < len(order):
        for edge in range(offsets[task], offsets[task + 1]):
            if neighbours[edge] == order[at + direction]:
                return at != start
        order[at], order[at + direction] = order[at + direction], task
        at += direction
    return at != start
