"""The features of each candidate machine: its effect on the task, the workflow and the pool.

The inputs are plain arrays, so that the service and the fast simulator share this one
definition. Times are seconds from now.
"""

from typing import NamedTuple

import numpy as np

from service.policies.arrays import Doubles, Floats, Ints, squash
from service.policies.compiled import compiled

# How many of the workflow's next tasks a look-ahead places.
LOOKAHEAD_TASKS = 24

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
    "lead",
    "band_backlog",
    # Of the candidate.
    "slowness",
    "idle_slots",
    "faster_idle_slots",
    "band_capacity",
    "faster_capacity",
    "critical_load",
    "arrivals_meanwhile",
    # The same for every candidate.
    "task_smallness",
    "path_after",
    "breadth_after",
    "remaining_span",
    "lookahead_growth",
    "workflow_pressure",
    "frontier_tasks",
    "more_urgent_tasks",
    "recent_load",
    "other_unplaced_work",
    "other_workflows",
    "busy_capacity",
    "backlog",
    "span_inequality",
    "pool_size",
    "scatter",
)


class DecisionFacts(NamedTuple):
    """What all candidates share. Pass only floats: another type would be compiled again."""

    fastest: float
    capacity: float
    # The task, and what follows it: the longest path, and its share of all the work.
    unit: float
    path_after: float
    work_after: float
    # Its workflow.
    remaining_span: float
    unplaced_work: float
    frontier_tasks: float
    more_urgent_tasks: float
    # The pool.
    other_unplaced_work: float
    other_workflows: float
    typical_span: float
    span_inequality: float
    arrival_rate: float
    recent_load: float
    scatter: float


@compiled
def describe_candidates(
    candidates: Doubles, slots: Doubles, upcoming: Doubles, facts: DecisionFacts
) -> Floats:
    """Return a row for each candidate, with `log1p` of the quantities in `NAMES`.

    `candidates` has rows of speed, start and finish. `slots` has rows of the candidate whose band
    the slot is in, its speed, and when it is free. `upcoming` has rows of release, workload and
    path after, for the workflow's next tasks, most urgent first.
    """
    count, unit, capacity = len(candidates), facts.unit, facts.capacity
    speeds, starts, finishes = candidates[:, 0], candidates[:, 1], candidates[:, 2]
    free_at, sizes = _first_free(slots, count, len(upcoming) + 2)
    idle, capacities, backlogs = np.zeros((3, count))
    idle_capacity = 0.0
    for slot in range(len(slots)):
        band, speed, free = int(slots[slot, 0]), slots[slot, 1], slots[slot, 2]
        capacities[band] += speed
        backlogs[band] += speed * max(free, 0.0)
        if free <= 0:
            idle[band] += 1
            idle_capacity += speed

    seconds_after = facts.path_after / facts.fastest
    outlooks, crowding, unhindered = _look_ahead(free_at, sizes, candidates, upcoming, facts)
    best_finish, least_crowding = finishes.min(), crowding.min()
    best_outlook = np.inf
    for band in range(count):
        best_outlook = min(best_outlook, max(outlooks[band], finishes[band] + seconds_after))
    critical_work_rate = facts.arrival_rate * facts.typical_span * facts.fastest
    shared = (
        facts.typical_span / unit,
        seconds_after / unit,
        facts.work_after / facts.fastest / (seconds_after + unit),
        facts.remaining_span / unit,
        (unhindered - facts.remaining_span) / unit,
        facts.unplaced_work / capacity / (facts.remaining_span + unit),
        facts.frontier_tasks,
        facts.more_urgent_tasks,
        min(facts.recent_load, 2.0),
        facts.other_unplaced_work / capacity / facts.typical_span,
        facts.other_workflows * facts.fastest / capacity,
        1 - idle_capacity / capacity,
        backlogs.sum() / capacity / facts.typical_span,
        facts.span_inequality,
        # Beyond this size, one pool is like another.
        min(capacity / facts.fastest, 100.0),
        facts.scatter,
    )

    ratios = np.empty((count, len(NAMES)))
    for band in range(count):
        start, finish = starts[band], finishes[band]
        own_path = finish + seconds_after
        next_free = min(free_at[band, 1], finish)
        second_best, faster_idle, faster_capacity = next_free + finish - start, 0.0, 0.0
        for other in range(count):
            if other != band:
                second_best = min(second_best, finishes[other])
            if speeds[other] > speeds[band]:
                faster_idle += idle[other]
                faster_capacity += capacities[other]
        own = (
            (finish - best_finish) / unit,
            (own_path - facts.remaining_span) / unit,
            (facts.remaining_span - own_path) / unit,
            (max(outlooks[band], own_path) - best_outlook) / unit,
            (outlooks[band] - own_path) / unit,
            (crowding[band] - least_crowding) / unit,
            (finish - start) / unit,
            start / unit,
            next_free / unit,
            (second_best - finish) / unit,
            backlogs[band] / capacities[band] / unit,
            facts.fastest / speeds[band] - 1,
            idle[band],
            faster_idle,
            capacities[band] / capacity,
            faster_capacity / capacity,
            critical_work_rate / (faster_capacity + capacities[band]),
            facts.arrival_rate * (finish - start),
        )
        for column, ratio in enumerate(own + shared):
            ratios[band, column] = ratio
    return squash(ratios)


@compiled
def _first_free(slots: Doubles, bands: int, kept: int) -> tuple[Doubles, Ints]:
    """Return the earliest `kept` free times of each band's slots, sorted, and their number."""
    free_at, sizes = np.full((bands, kept), np.inf), np.zeros(bands, np.int64)
    for slot in range(len(slots)):
        band, free = int(slots[slot, 0]), max(slots[slot, 2], 0.0)
        sizes[band] = min(sizes[band] + 1, kept)
        place = sizes[band] - 1
        if free < free_at[band, place]:
            while place and free_at[band, place - 1] > free:
                free_at[band, place] = free_at[band, place - 1]
                place -= 1
            free_at[band, place] = free
    return free_at, sizes


@compiled
def _look_ahead(
    free_at: Doubles, sizes: Ints, candidates: Doubles, upcoming: Doubles, facts: DecisionFacts
) -> tuple[Doubles, Doubles, float]:
    """Place the upcoming tasks by earliest finish, once this task has taken each candidate.

    Return the workflow's finish and the tasks' summed finishes for each candidate, and the
    workflow's finish if this task took no machine at all.
    """
    count = len(candidates)
    # The last entry is for taking none. A band that the others do not want changes nothing.
    outlooks, crowding, wanted = np.zeros((3, count + 1))
    timeline = np.empty_like(free_at)
    for taken in range(count, -1, -1):
        if taken < count and not wanted[taken]:
            outlooks[taken], crowding[taken] = outlooks[count], crowding[count]
            continue
        for band in range(count):
            for place in range(sizes[band]):
                timeline[band, place] = free_at[band, place]
        if taken < count:
            _occupy(timeline, taken, sizes[taken], candidates[taken, 2])
        outlooks[taken] = facts.remaining_span
        for task in range(len(upcoming)):
            release, workload, path_after = upcoming[task, 0], upcoming[task, 1], upcoming[task, 2]
            best, best_finish = 0, np.inf
            for band in range(count):
                # Every machine of a band counts as having its candidate's speed.
                finish = max(timeline[band, 0], release) + workload / candidates[band, 0]
                if finish < best_finish:
                    best, best_finish = band, finish
            _occupy(timeline, best, sizes[best], best_finish)
            wanted[best] += taken == count
            crowding[taken] += best_finish
            outlooks[taken] = max(outlooks[taken], best_finish + path_after / facts.fastest)
    return outlooks[:count], crowding[:count], outlooks[count]


@compiled
def _occupy(timeline: Doubles, band: int, size: int, finish: float) -> None:
    """Take the band's first slot until `finish`, and keep its slots in order."""
    place = 0
    while place + 1 < size and timeline[band, place + 1] < finish:
        timeline[band, place] = timeline[band, place + 1]
        place += 1
    timeline[band, place] = finish
