"""What each choice means for the task, its workflow and the pool, as numbers without units."""

from bisect import bisect_left

import numpy as np

from service.policies.arrays import Floats, squash
from service.policies.situation import Situation

NAMES = (
    # Of the candidate, in the decision's unit of time.
    "lateness",
    "delay",
    "slack",
    "lookahead_delay",
    "lookahead_slack",
    "crowding",
    "run_time",
    "wait",
    "next_wait",
    # Of the candidate.
    "slowness",
    "idle_slots",
    "faster_capacity",
    # The same for every candidate.
    "task_smallness",
    "remaining_span",
    "workflow_pressure",
    "frontier_tasks",
    "more_urgent_tasks",
    "recent_load",
    "other_unplaced_work",
    "busy_capacity",
    "backlog",
)


def candidate_features(situation: Situation) -> Floats:
    """A row for each candidate, with `log1p` of the quantities in `NAMES`."""
    now, unit, candidates = situation.now, situation.unit, situation.candidates
    capacity = situation.pool.fleet.capacity
    lookaheads = situation.lookaheads()
    own_paths = [candidate.finish + situation.seconds_after for candidate in candidates]
    outlooks = [
        max(own, ahead.workflow_finish) for own, ahead in zip(own_paths, lookaheads, strict=True)
    ]
    best_finish = min(candidate.finish for candidate in candidates)
    best_outlook = min(outlooks)
    least_crowded = min(ahead.summed_task_finish for ahead in lookaheads)

    rows = []
    idle_capacity = queued_work = 0.0
    for candidate, own_path, outlook, ahead in zip(
        candidates, own_paths, outlooks, lookaheads, strict=True
    ):
        option, free_at, band_capacity, faster_capacity = candidate
        machine, start, finish = option.machine, option.start, option.finish
        idle = candidate.idle_slots(now)
        next_free = free_at[1] if len(free_at) > 1 and free_at[1] < finish else finish
        rows.append(
            (
                (finish - best_finish) / unit,
                (own_path - situation.projected_finish) / unit,
                (situation.projected_finish - own_path) / unit,
                (outlook - best_outlook) / unit,
                (outlook - own_path) / unit,
                (ahead.summed_task_finish - least_crowded) / unit,
                (finish - start) / unit,
                (start - now) / unit,
                (next_free - now) / unit,
                situation.fastest / machine.speed - 1,
                idle,
                faster_capacity / capacity,
            )
        )
        idle_capacity += band_capacity * idle / len(free_at)
        queued_work += band_capacity * (sum(free_at) / len(free_at) - now)
    shared = _shared(situation, idle_capacity, queued_work)
    return squash(np.array([row + shared for row in rows]))


def _shared(situation: Situation, idle_capacity: float, queued_work: float) -> tuple[float, ...]:
    pool, task, unit = situation.pool, situation.task, situation.unit
    workflow, capacity, typical_span = task.workflow, pool.fleet.capacity, pool.typical_span
    remaining_span = situation.projected_finish - situation.now
    return (
        typical_span / unit,
        remaining_span / unit,
        workflow.unplaced_work / capacity / (remaining_span + unit),
        len(workflow.frontier),
        bisect_left(workflow.frontier, task.urgency),
        min(pool.recent_load(situation.now), 2.0),
        (pool.unplaced_work - workflow.unplaced_work) / capacity / typical_span,
        1 - idle_capacity / capacity,
        queued_work / capacity / typical_span,
    )
