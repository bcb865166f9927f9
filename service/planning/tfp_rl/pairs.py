"""The pairs of ready task and machine that a roll-out chooses among."""

from typing import NamedTuple

import numpy as np

from service.planning.drafts import (
    COST_GROWTH,
    FINISH,
    LEASE_GROWTH,
    OFFER_SIZE,
    Drafts,
    make_offers,
    mark_distinct,
)
from service.planning.problem import Problem
from service.planning.tfp_rl.settings import Screening
from service.policies.arrays import Bools, Doubles, Ints
from service.policies.compiled import compiled


class Pairs(NamedTuple):
    """A row for each draft, of which the first `counts[row]` places are filled."""

    counts: Ints
    tasks: Ints
    machines: Ints
    offers: Doubles
    ready_counts: Ints


class PairFinder:
    """Follows which tasks are ready in each draft."""

    def __init__(
        self, problem: Problem, drafts: Drafts, screening: Screening, queues: Ints
    ) -> None:
        """`queues` has each draft's tasks, from the most urgent down."""
        count = len(queues)
        width = min(screening.pairs, problem.task_count * problem.machine_count)
        self._problem, self._drafts, self._screening = problem, drafts, screening
        self._queues = queues
        # Parents still unplaced, or -1 once the task itself is placed.
        self._blockers = np.tile(np.diff(problem.parent_offsets), (count, 1))
        self._pairs = Pairs(
            counts=np.zeros(count, np.int64),
            tasks=np.zeros((count, width), np.int64),
            machines=np.zeros((count, width), np.int64),
            offers=np.zeros((count, width, OFFER_SIZE)),
            ready_counts=np.zeros(count, np.int64),
        )
        self._distinct = np.empty(problem.machine_count, bool)
        self._offers = np.empty((problem.machine_count, OFFER_SIZE))

    def find(self, just_placed: Ints) -> Pairs:
        """`just_placed` is each draft's last task, and is empty at the first step."""
        _find(
            self._problem,
            self._drafts,
            self._queues,
            self._blockers,
            just_placed,
            self._screening.ready_tasks,
            self._screening.drop_dominated,
            self._distinct,
            self._offers,
            self._pairs,
        )
        return self._pairs


@compiled
def _is_dominated(problem: Problem, used: Bools, offers: Doubles, machine: int) -> bool:
    """A new machine also serves later tasks, so one in use does not dominate it."""
    price = problem.price_per_second
    finish, cost = offers[machine, FINISH], offers[machine, COST_GROWTH]
    # Rent is the cost without rounding up. Single precision makes equal ones compare equal.
    rent = np.float32(offers[machine, LEASE_GROWTH] * price[machine])
    for rival in range(len(offers)):
        if offers[rival, FINISH] > finish or rival == machine or used[rival] != used[machine]:
            continue
        its_cost = offers[rival, COST_GROWTH]
        its_rent = np.float32(offers[rival, LEASE_GROWTH] * price[rival])
        is_tie = offers[rival, FINISH] == finish and its_cost == cost and its_rent == rent
        if its_cost <= cost and its_rent <= rent and (rival < machine or not is_tie):
            return True
    return False


@compiled
def _find(
    problem: Problem,
    drafts: Drafts,
    queues: Ints,
    blockers: Ints,
    just_placed: Ints,
    most_tasks: int,
    drop_dominated: bool,
    distinct: Bools,
    offers: Doubles,
    pairs: Pairs,
) -> None:
    for row, task in enumerate(just_placed):
        blockers[row, task] = -1
        for edge in range(problem.child_offsets[task], problem.child_offsets[task + 1]):
            blockers[row, problem.children[edge]] -= 1

    width = pairs.tasks.shape[1]
    for row in range(len(queues)):
        used = drafts.used[row]
        mark_distinct(problem, used, distinct)
        count = ready = 0
        for task in queues[row]:
            if blockers[row, task] != 0:
                continue
            ready += 1
            if ready > most_tasks or count == width:
                continue
            # When screening, only the most urgent task may take a new machine.
            among = used if drop_dominated and ready > 1 else distinct
            make_offers(problem, drafts, row, task, among, offers)
            first = count
            for machine in range(len(offers)):
                if offers[machine, FINISH] == np.inf or (
                    drop_dominated and _is_dominated(problem, used, offers, machine)
                ):
                    continue
                slot = count
                if count < width:
                    count += 1
                else:
                    slot = _least_promising(pairs.offers[row], first, offers[machine])
                if slot >= 0:
                    pairs.tasks[row, slot], pairs.machines[row, slot] = task, machine
                    for column in range(OFFER_SIZE):
                        pairs.offers[row, slot, column] = offers[machine, column]
        pairs.counts[row], pairs.ready_counts[row] = count, ready


@compiled
def _least_promising(kept: Doubles, first: int, newcomer: Doubles) -> int:
    """The slot to give up to a newcomer, or -1: the one that finishes last, bar the cheapest."""
    cheapest, least = -1, newcomer[COST_GROWTH]
    for slot in range(first, len(kept)):
        if kept[slot, COST_GROWTH] <= least:
            cheapest, least = slot, kept[slot, COST_GROWTH]
    last, latest = -1, newcomer[FINISH] if cheapest >= 0 else -1.0
    for slot in range(first, len(kept)):
        if slot != cheapest and kept[slot, FINISH] > latest:
            last, latest = slot, kept[slot, FINISH]
    return last
