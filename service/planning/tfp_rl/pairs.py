"""The pairs of ready task and machine that a roll-out chooses among."""

from typing import NamedTuple

import numpy as np

from service.planning.partial_schedules import (
    COST_GROWTH,
    FINISH,
    LEASE_GROWTH,
    OFFER_SIZE,
    Partials,
    distinct_machines,
    make_offers,
)
from service.planning.problem import Problem
from service.policies.arrays import Bools, Doubles, Ints
from service.policies.compiled import compiled


class Pairs(NamedTuple):
    """Each array has a row for each schedule. The first `counts[row]` slots are filled."""

    counts: Ints
    tasks: Ints
    machines: Ints
    offers: Doubles
    ready_counts: Ints


@compiled
def find_pairs(
    problem: Problem, batch: Partials, queues: Ints, max_tasks: int, width: int, screen: bool
) -> Pairs:
    """Return up to `width` pairs for each schedule, from the first ready tasks in its queue.

    With `screen`, dominated pairs are left out, and only the first task may take a new machine.
    """
    counts, ready_counts = np.zeros(len(queues), np.int64), np.zeros(len(queues), np.int64)
    shape = (len(queues), width)
    tasks, machines = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    kept, offers = np.zeros((*shape, OFFER_SIZE)), np.empty((len(problem.speed), OFFER_SIZE))
    for row in range(len(queues)):
        used, placed = batch.used[row], batch.machines[row]
        distinct = distinct_machines(problem, used)
        count = ready = 0
        for task in queues[row]:
            if not _is_ready(task, placed, problem.parent_offsets, problem.parents):
                continue
            ready += 1
            if ready > max_tasks or count == width:
                continue
            among = used if screen and ready > 1 else distinct
            make_offers(problem, batch, row, task, among, offers)
            first = count
            for machine in range(len(offers)):
                if offers[machine, FINISH] == np.inf or (
                    screen and _is_dominated(problem, used, offers, machine)
                ):
                    continue
                slot = count
                if count < width:
                    count += 1
                else:
                    slot = _slot_to_evict(kept[row], first, offers[machine])
                if slot >= 0:
                    tasks[row, slot], machines[row, slot] = task, machine
                    for column in range(OFFER_SIZE):
                        kept[row, slot, column] = offers[machine, column]
        counts[row], ready_counts[row] = count, ready
    return Pairs(counts, tasks, machines, kept, ready_counts)


@compiled
def _is_ready(task: int, machines: Ints, parent_offsets: Ints, parents: Ints) -> bool:
    edge, last = parent_offsets[task], parent_offsets[task + 1]
    while machines[task] < 0 and edge < last and machines[parents[edge]] >= 0:
        edge += 1
    return bool(machines[task] < 0 and edge == last)


@compiled
def _is_dominated(problem: Problem, used: Bools, offers: Doubles, machine: int) -> bool:
    """Return whether another machine would run the task no later and for no more."""
    price = problem.price_per_second
    finish, cost = offers[machine, FINISH], offers[machine, COST_GROWTH]
    # Rent is the cost without rounding up. Single precision makes equal ones compare equal.
    rent = np.float32(offers[machine, LEASE_GROWTH] * price[machine])
    for rival in range(len(offers)):
        # A new machine also serves later tasks, so it is not compared with one in use.
        if offers[rival, FINISH] > finish or rival == machine or used[rival] != used[machine]:
            continue
        its_cost = offers[rival, COST_GROWTH]
        its_rent = np.float32(offers[rival, LEASE_GROWTH] * price[rival])
        is_tie = offers[rival, FINISH] == finish and its_cost == cost and its_rent == rent
        if its_cost <= cost and its_rent <= rent and (rival < machine or not is_tie):
            return True
    return False


@compiled
def _slot_to_evict(kept: Doubles, first: int, newcomer: Doubles) -> int:
    """Return the slot that finishes last, sparing the cheapest, or -1 if that is the newcomer."""
    cheapest, least = -1, newcomer[COST_GROWTH]
    for slot in range(first, len(kept)):
        if kept[slot, COST_GROWTH] <= least:
            cheapest, least = slot, kept[slot, COST_GROWTH]
    last, latest = -1, newcomer[FINISH] if cheapest >= 0 else -1.0
    for slot in range(first, len(kept)):
        if slot != cheapest and kept[slot, FINISH] > latest:
            last, latest = slot, kept[slot, FINISH]
    return last
