"""Graham's list scheduling: whenever a machine has room, start the first ready task that fits."""

from typing import NamedTuple

import numpy as np

from service.core.resources import TOLERANCE
from service.planning.problem import Problem
from service.policies.arrays import Doubles, Ints
from service.policies.compiled import allocation_free


class _Replay(NamedTuple):
    """One run through time. It fills `order`."""

    # By task. A moment is when the task's inputs arrive, and once the task runs, its finish.
    ranks: Ints
    machines: Ints
    moments: Doubles
    unfinished_parents: Ints
    needs: Doubles
    # By machine and resource.
    free: Doubles
    # With less than this of some resource free, no task can start. It is 0 for several machines.
    least_needs: Doubles
    # The last task that waits has the best rank, and the last that runs is the next to finish.
    waiting: Ints
    running: Ints
    order: Ints


def backfilled(problem: Problem, queues: Ints, machines: Ints) -> tuple[Ints, Doubles]:
    """Return the order in which each row's tasks start on that row's machines, and its makespan.

    A queue lists the tasks from the highest priority down. Parents need not come first.
    """
    needs, capacity = problem.needs, problem.capacity
    if not problem.shares_machines:
        needs, capacity = np.ones((problem.task_count, 1)), np.ones((problem.machine_count, 1))
    orders, makespans = np.empty(queues.shape, np.int64), np.empty(len(queues))
    parent_counts, least_needs = np.diff(problem.parent_offsets), needs.min(0)
    for row, (queue, placed) in enumerate(zip(queues, machines, strict=True)):
        roots = queue[parent_counts[queue] == 0]
        replay = _Replay(
            ranks=np.argsort(queue),
            machines=np.array(placed, np.int64),
            moments=problem.fetch_time[np.arange(len(queue)), placed],
            unfinished_parents=parent_counts.copy(),
            needs=needs,
            free=capacity.copy(),
            least_needs=least_needs * (np.ptp(placed) == 0),
            waiting=np.resize(roots[::-1], len(queue)),
            running=np.empty(len(queue), np.int64),
            order=orders[row],
        )
        _run(problem, replay, len(roots))
        makespans[row] = replay.moments.max()
    return orders, makespans


@allocation_free
def _run(problem: Problem, replay: _Replay, waiting_count: int) -> None:
    ranks, machines, moments, unfinished_parents, needs, free, least, waiting, running, order = (
        replay
    )
    now, started, running_count = 0.0, 0, 0
    while started < len(order):
        # Start what fits, from the best rank down, and close the gaps that this leaves.
        soonest, at, lowest_started = np.inf, waiting_count, waiting_count
        while at:
            at -= 1
            task = waiting[at]
            room = free[machines[task]]
            if moments[task] > now:
                soonest = min(soonest, moments[task])
            # Huge amounts can drift in `free`, so with nothing running a task starts regardless.
            elif _fits(needs[task], room) or not running_count:
                for resource in range(len(room)):
                    room[resource] -= needs[task, resource]
                moments[task] = now + problem.run_time[task, machines[task]]
                order[started], waiting[at], lowest_started = task, -1, at
                place = running_count
                while place and moments[running[place - 1]] < moments[task]:
                    running[place] = running[place - 1]
                    place -= 1
                running[place] = task
                started, running_count = started + 1, running_count + 1
                if not _fits(least, room):
                    break
        kept = lowest_started
        for at in range(lowest_started, waiting_count):
            waiting[kept] = waiting[at]
            kept += waiting[at] >= 0
        waiting_count = kept

        now = min(soonest, moments[running[running_count - 1]]) if running_count else soonest
        while running_count and moments[running[running_count - 1]] <= now:
            running_count -= 1
            task = running[running_count]
            for resource in range(len(least)):
                free[machines[task], resource] += needs[task, resource]
            for link in range(problem.child_offsets[task], problem.child_offsets[task + 1]):
                child = problem.children[link]
                unfinished_parents[child] -= 1
                if not unfinished_parents[child]:
                    _add_transfers(problem, machines, moments, child)
                    place = waiting_count
                    while place and ranks[waiting[place - 1]] < ranks[child]:
                        waiting[place] = waiting[place - 1]
                        place -= 1
                    waiting[place] = child
                    waiting_count += 1


@allocation_free
def _fits(needs: Doubles, room: Doubles) -> bool:
    resource = 0
    while resource < len(needs) and needs[resource] <= room[resource] + TOLERANCE:
        resource += 1
    return resource == len(needs)


@allocation_free
def _add_transfers(problem: Problem, machines: Ints, moments: Doubles, task: int) -> None:
    """Move the task's moment on to when its parents' outputs have arrived."""
    per_byte = problem.seconds_per_byte
    for edge in range(problem.parent_offsets[task], problem.parent_offsets[task + 1]):
        parent = problem.parents[edge]
        arrival, sender = moments[parent], machines[parent]
        if sender != machines[task]:
            arrival += problem.edge_bytes[edge] * max(per_byte[sender], per_byte[machines[task]])
        moments[task] = max(moments[task], arrival)
