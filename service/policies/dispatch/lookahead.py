"""When a workflow would finish, if a task took one machine and its next tasks the best left."""

import numpy as np

from service.policies.arrays import Doubles, Ints
from service.policies.compiled import compiled
from service.policies.dispatch.costs import (
    FREE_SLOTS,
    SECONDS,
    SLOTS,
    SPEED,
    WAIT,
    TurnFacts,
)

# It looks at this many of the workflow's most urgent next tasks, and this many machines.
NEXT_TASKS, _MACHINES = 12, 14


@compiled
def look_ahead(turn: TurnFacts, machines: Doubles, rows: Ints, next_tasks: Doubles) -> Doubles:
    """Return the workflow's span if the task takes each of `rows`, and last if it takes none.

    `next_tasks` has a row for each that has the same needs and no reservation: seconds until it is
    ready, and its run time and its path after at the fastest speed. The task itself is left out.
    """
    spans = np.full(len(rows) + 1, turn.reserved_span)
    if not len(next_tasks):
        return spans
    best = _first_to_finish(machines)
    starts, room, slowness, steps, is_wanted = np.zeros((5, len(best)))
    for taken in range(len(rows), -1, -1):
        own = -1
        for place, row in enumerate(best):
            starts[place], slowness[place] = (
                machines[WAIT, row],
                turn.fastest / machines[SPEED, row],
            )
            room[place] = machines[FREE_SLOTS, row] / turn.slots if starts[place] <= 0 else 1.0
            # A full machine of many slots has room again after this share of a task's run time.
            steps[place] = 1 / max(1.0, np.floor(machines[SLOTS, row] / turn.slots))
            if taken < len(rows) and row == rows[taken] and is_wanted[place]:
                own = place
        if taken < len(rows) and own < 0:
            spans[taken] = spans[-1]
            continue
        if own >= 0:
            room[own] -= 1
            if room[own] < 1:
                starts[own] += steps[own] * machines[SECONDS, rows[taken]]
        for other in range(len(next_tasks)):
            ready, run_time, first, finish = next_tasks[other, 0], next_tasks[other, 1], 0, np.inf
            for place in range(len(best)):
                there = max(starts[place], ready) + run_time * slowness[place]
                if there < finish:
                    first, finish = place, there
            room[first] -= 1
            if room[first] < 1:
                starts[first] += steps[first] * (finish - starts[first])
            is_wanted[first] += taken == len(rows)
            spans[taken] = max(spans[taken], finish + next_tasks[other, 2])
    return spans


@compiled
def _first_to_finish(machines: Doubles) -> Ints:
    """Return the allowed machines on which the task would finish first."""
    best, finishes, count = np.empty(_MACHINES, np.int64), np.full(_MACHINES, np.inf), 0
    for row in range(machines.shape[1]):
        finish = machines[WAIT, row] + machines[SECONDS, row]
        if finish < finishes[-1]:
            count = min(count + 1, _MACHINES)
            place = count - 1
            while place and finishes[place - 1] > finish:
                best[place], finishes[place] = best[place - 1], finishes[place - 1]
                place -= 1
            best[place], finishes[place] = row, finish
    return best[:count]
