"""List schedules on one type of machine, which are what a user would try without a planner."""

import numpy as np

from service.planning.backfilling import backfilled
from service.planning.evaluator import evaluate_all
from service.planning.front import Front
from service.planning.list_scheduling import heft
from service.planning.problem import Problem
from service.planning.search import Search
from service.policies.arrays import Doubles, Ints

# The `method` of these plans.
LIST = "list"
_FLEET_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128)


def on_one_machine(problem: Problem, front: Front) -> None:
    """List-schedule on one machine of each type that fits, and add that to an empty front.

    From then on, the front keeps a plan at least as good as each of these.
    """
    path = problem.workload + problem.work_after
    # The longest path first, the order of the request, and the most work first.
    priorities = np.stack([path, np.zeros_like(path), problem.work])
    queues = np.argsort(-priorities, kind="stable")
    fitting = np.flatnonzero((problem.previous_twin < 0) & np.isfinite(problem.run_time).all(0))
    bounds = _lower_bounds(problem, fitting)
    # With the most promising first, most types of a long list need no schedule.
    for at in np.argsort(np.sqrt(bounds).prod(1), kind="stable"):
        if not (front.points <= bounds[at]).all(1).any():
            machines = np.full(queues.shape, fitting[at])
            orders, makespans = backfilled(problem, queues, machines)
            # On one machine, the fastest schedule is also the cheapest.
            best = orders[[makespans.argmin()]], machines[:1]
            point = evaluate_all(problem, *best)
            front.required = np.vstack([front.points, point])
            front.add(point, *best, LIST)


def on_several_machines(search: Search) -> None:
    """List-schedule on 1, 2, 3... machines of each type that fits, while there is time."""
    problem, types = search.problem, search.problem.types
    fitting = np.unique(types[np.isfinite(problem.run_time).all(0)])
    for kind in fitting[np.argsort(problem.price_of_work[fitting], kind="stable")]:
        alike = types == kind
        for size in np.unique(np.minimum([*_FLEET_SIZES, len(types)], alike.sum())):
            if not search.is_over:
                order, machines = heft(problem, (alike & (alike.cumsum() <= size))[None])
                search.submit(order, machines)
                search.submit(backfilled(problem, order, machines)[0], machines)
    search.front.preferred = search.front.points


def _lower_bounds(problem: Problem, machines: Ints) -> Doubles:
    """Return, for each machine, a point that no schedule on that machine alone can beat."""
    longest_path = (problem.workload + problem.work_after).max()
    work = np.full(len(machines), problem.workload.sum())
    if problem.shares_machines:
        held = problem.workload @ problem.needs
        work = (held / np.maximum(problem.capacity[machines], 1e-100)).max(1)
    seconds = np.maximum(longest_path, work) / problem.speed[machines]
    # A little is taken off before rounding up, as the evaluator sums in another order.
    units = np.ceil(seconds / problem.billing_unit * (1 - 1e-9))
    costs = units * problem.billing_unit * problem.price_per_second[machines]
    return np.column_stack([seconds, costs])
