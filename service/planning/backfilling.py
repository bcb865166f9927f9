"""Graham's list scheduling: whenever a machine has room, start the first ready task that fits."""

import numpy as np

from service.core.resources import TOLERANCE
from service.planning.problem import Problem
from service.policies.arrays import Doubles, Ints
from service.policies.compiled import allocation_free


def backfilled(problem: Problem, queues: Ints, machines: Ints) -> Ints:
    """Return the order in which each row's tasks start, on that row's machines.

    A queue lists the tasks from the highest priority down. Parents need not come first.
    """
    needs, capacity = problem.needs, problem.capacity
    if not problem.shares_machines:
        needs, capacity = np.ones((problem.task_count, 1)), np.ones((problem.machine_count, 1))
    orders = np.empty(queues.shape, np.int64)
    for order, ranks, placed in zip(orders, np.argsort(queues), machines, strict=True):
        ready = problem.fetch_time[np.arange(problem.task_count), placed]
        blockers, lists = np.diff(problem.parent_offsets), np.empty((2, len(order)), np.int64)
        roots = np.flatnonzero(blockers == 0)
        lists[0, : len(roots)] = roots[np.argsort(ranks[roots])]
        arrays = np.array(placed, np.int64), ready, blockers, lists, order
        _replay(problem, needs, capacity.copy(), ranks, len(roots), *arrays)
    return orders


@allocation_free
def _replay(
    problem: Problem,
    needs: Doubles,
    free: Doubles,
    ranks: Ints,
    waiting_count: int,
    machines: Ints,
    moments: Doubles,
    blockers: Ints,
    lists: Ints,
    order: Ints,
) -> None:
    """Fill `order`. A task's moment is when its inputs arrive, and once it runs, its finish."""
    waiting, running, per_byte = lists[0], lists[1], problem.seconds_per_byte
    now, started, running_count = 0.0, 0, 0
    while started < len(order):
        soonest, kept = np.inf, 0
        for at in range(waiting_count):
            task = waiting[at]
            machine, resource = machines[task], 0
            if moments[task] > now:
                soonest = min(soonest, moments[task])
            else:
                while (
                    resource < needs.shape[1]
                    and needs[task, resource] <= free[machine, resource] + TOLERANCE
                ):
                    resource += 1
            if resource < needs.shape[1] and (running_count or moments[task] > now):
                waiting[kept] = task
                kept += 1
                continue
            # On an idle fleet the task starts regardless, since huge amounts can drift in `free`.
            for resource in range(needs.shape[1]):
                free[machine, resource] -= needs[task, resource]
            moments[task] = now + problem.run_time[task, machine]
            order[started] = running[running_count] = task
            started += 1
            running_count += 1
        waiting_count = kept

        for at in range(running_count):
            soonest = min(soonest, moments[running[at]])
        now, kept = soonest, 0
        for at in range(running_count):
            task = running[at]
            if moments[task] > now:
                running[kept] = task
                kept += 1
                continue
            for resource in range(needs.shape[1]):
                free[machines[task], resource] += needs[task, resource]
            for link in range(problem.child_offsets[task], problem.child_offsets[task + 1]):
                child = problem.children[link]
                blockers[child] -= 1
                if blockers[child]:
                    continue
                for edge in range(problem.parent_offsets[child], problem.parent_offsets[child + 1]):
                    sender, receiver = machines[problem.parents[edge]], machines[child]
                    arrival = moments[problem.parents[edge]]
                    if sender != receiver:
                        slower = max(per_byte[sender], per_byte[receiver])
                        arrival += problem.edge_bytes[edge] * slower
                    moments[child] = max(moments[child], arrival)
                place = waiting_count
                while place and ranks[waiting[place - 1]] > ranks[child]:
                    waiting[place] = waiting[place - 1]
                    place -= 1
                waiting[place] = child
                waiting_count += 1
        running_count = kept
