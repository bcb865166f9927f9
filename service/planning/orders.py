"""Orders of the tasks that put parents first."""

import numpy as np

from service.planning.problem import Problem
from service.policies.arrays import Doubles, Ints
from service.policies.compiled import compiled

_LARGEST_JITTER = 0.3


def orders_by_priority(problem: Problem, priorities: Doubles) -> Ints:
    """Highest first, for each row. A task takes on any higher priority among its descendants."""
    ranked = problem.most_urgent_first
    inherited = np.array(priorities, float, order="C")
    _inherit(problem, inherited)
    return ranked[np.argsort(-inherited[:, ranked], kind="stable")]


def jittered_orders(problem: Problem, count: int, rng: np.random.Generator) -> Ints:
    """Near HEFT's order: most of them very near."""
    spread = _LARGEST_JITTER * rng.random((count, 1)) ** 4
    noise = np.exp(spread * rng.standard_normal((count, problem.task_count)))
    return orders_by_priority(problem, problem.urgency * noise)


@compiled
def _inherit(problem: Problem, priorities: Doubles) -> None:
    for row in range(len(priorities)):
        for step in range(priorities.shape[1] - 1, -1, -1):
            task = problem.most_urgent_first[step]
            for edge in range(problem.parent_offsets[task], problem.parent_offsets[task + 1]):
                parent = problem.parents[edge]
                priorities[row, parent] = max(priorities[row, parent], priorities[row, task])
