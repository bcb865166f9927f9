"""The features of a waiting task and of its candidate machines, as of a cycle's reservations.

The inputs are plain numbers and arrays, so that the service and the fast simulator share these
definitions. Each feature is a ratio, held between about -1 and 1 whatever the pool is like.
"""

from math import log
from typing import NamedTuple

import numpy as np

from service.core.forecast.table import MAX_SPEED_BANDS
from service.policies.arrays import Doubles, Floats, Ints
from service.policies.compiled import also_compiled, compiled
from service.policies.dispatch import costs
from service.policies.dispatch.costs import DELAY_WEIGHT, TaskFacts, TurnFacts

TASK_FEATURES, CANDIDATE_FEATURES = 22, 23
# The rule's cost is the sum of all but the last. Its delay is cut in three: what the workflow's
# reservations cause anyway, what its next tasks would, and the rest. The last is the delay that
# the task causes to those next tasks, by taking a machine that they want.
COST_TERMS = (
    "run_time",
    "wait",
    "reserved_delay",
    "likely_delay",
    "further_delay",
    "speed",
    "stranding",
    "next_tasks_delay",
)
RULES_TERMS = len(COST_TERMS) - 1
# A candidate's row has its features, and then its cost's terms over the cost of the rule's choice.
CANDIDATE_WIDTH = CANDIDATE_FEATURES + len(COST_TERMS)
_TINY, _DEAREST = 1e-300, 1e6
# What is summed over each speed band's allowed machines.
_SLOTS, _ROOM, _RESERVED, _CAPACITY, _FIRST_WAIT, _SECOND_WAIT = range(6)


class PoolFacts(NamedTuple):
    """The pool at the start of a cycle. Pass only floats."""

    typical_span: float
    # Its capacity over the fastest speed, and the share of that which is in use.
    size: float
    busy_share: float
    # For how long all unplaced work would fill it.
    backlog: float
    arrival_rate: float
    load: float
    span_inequality: float


@also_compiled
def share(part: float, rest: float) -> float:
    """Return `part / (part + rest)`, which is 0 if both are."""
    return max(part, 0.0) / (max(part, 0.0) + rest + _TINY)


@also_compiled
def _log_ratio(value: float, usual: float, reach: float) -> float:
    """Return the logarithm of the ratio over `reach`, held between -1.5 and 1.5."""
    return min(max(log(max(value / (usual + _TINY), _TINY)) / reach, -1.5), 1.5)


@compiled
def describe_task(task: TaskFacts, pool: PoolFacts) -> Floats:
    span, typical, path = task.span + _TINY, pool.typical_span, task.run_time + task.path_after
    values = (
        _log_ratio(span, typical, 2.0),
        _log_ratio(task.run_time, 0.1 * typical, 3.0),
        2 * min(task.run_time / span, 1.0) - 0.5,
        2 * share(span - path, path) - 0.5,
        2 * min(task.path_after / span, 1.0) - 1,
        3 * share(task.work_left, 0.3 * span) - 1,
        _log_ratio(task.work_left, 0.1 * typical, 3.0),
        3 * share(task.frontier_tasks, 6.0) - 1.5,
        3 * share(task.placed_tasks, 4.0) - 1,
        3 * share(task.work_after, path) - 1,
        _log_ratio(span, task.critical_path, 1.0) + 0.5,
        2 * task.width - 1,
        _log_ratio(task.pool_share, 0.05, 1.5),
        3 * share(task.rivals * task.pool_share, 0.3) - 1.5,
        3 * share(task.rivals, 5.0) - 1.5,
        3 * share(task.work_left - task.slot_work_left, task.slot_work_left),
        3 * share(pool.arrival_rate * task.run_time, 1.0) - 1,
        2 * min(pool.load, 1.3) - 1.2,
        3 * share(pool.backlog, 0.5 * typical) - 1.3,
        3 * pool.busy_share - 1.8,
        3 * share(pool.span_inequality, 1.0) - 0.7,
        _log_ratio(pool.size, 30.0, 2.0),
    )
    features = np.empty(TASK_FEATURES, np.float32)
    for column, value in enumerate(values):
        features[column] = value
    return features


@compiled
def describe_candidates(
    task: TaskFacts,
    turn: TurnFacts,
    pool: PoolFacts,
    machines: Doubles,
    terms: Doubles,
    rows: Ints,
    spans: Doubles,
) -> Floats:
    """Return a row of `CANDIDATE_WIDTH` for each of `rows`, whose first is the rule's choice.

    `spans` is the result of `look_ahead`.
    """
    bands, soonest = _band_sums(machines)
    capacity, least_cost = pool.size * turn.fastest, terms[rows[0], -1] + _TINY
    allowed_capacity = bands[:, _CAPACITY].sum()
    reserved, likely = (
        turn.reserved_span - task.span,
        max(spans[-1], turn.reserved_span) - task.span,
    )
    described = np.empty((len(rows), CANDIDATE_WIDTH), np.float32)
    for place, row in enumerate(rows):
        wait, seconds = machines[costs.WAIT, row], machines[costs.SECONDS, row]
        band, faster_room, faster_capacity = int(machines[costs.BAND, row]), 0.0, 0.0
        for faster in range(band):
            faster_room += bands[faster, _ROOM]
            faster_capacity += bands[faster, _CAPACITY]
        delay = wait + seconds + task.path_after - task.span
        beyond, caused = delay - likely, max(0.0, spans[place] - task.span - max(likely, delay))
        values = (
            _log_ratio(turn.fastest, 2 * machines[costs.SPEED, row], 1.0),
            2 * share(wait, 0.5 * seconds),
            1.0 if wait > 0 else 0.0,
            3 * share(wait + seconds - soonest, seconds) - 0.7,
            delay / (abs(delay) + 0.2 * task.span + _TINY),
            beyond / (abs(beyond) + 0.1 * task.span + _TINY),
            2 * share(terms[row, -1] - least_cost, 0.5 * least_cost) - 0.5,
            2 * share(machines[costs.TRANSFER, row], 0.3 * seconds),
            2 * machines[costs.FREE_SHARE, row] - 1,
            machines[costs.SIZE, row] + machines[costs.RARITY, row] - 1,
            3 * share(bands[band, _ROOM], 2 * turn.slots) - 1,
            3 * share(faster_room, 2 * turn.slots) - 0.7,
            2 * bands[band, _ROOM] / bands[band, _SLOTS] - 0.7,
            3 * share(bands[band, _RESERVED], 0.5 * bands[band, _SLOTS]),
            2 * share(min(bands[band, _SECOND_WAIT], 100 * seconds), seconds) - 0.7,
            3 * bands[band, _CAPACITY] / capacity - 1,
            2 * faster_capacity / capacity - 0.8,
            3 * share(pool.load * capacity, faster_capacity + bands[band, _CAPACITY]) - 1.5,
            # These are the same for every candidate.
            2 * (1 - min(allowed_capacity / capacity, 1.0)),
            3 * share(turn.reserved_span - task.span, 0.3 * task.span),
            3 * share(likely, 0.3 * task.span) - 0.5,
            2 * share(turn.reservations, 8.0) - 0.5,
            3 * share(min(turn.caution, 100.0) - 1, 1.0) - 0.5,
        )
        for column, value in enumerate(values):
            described[place, column] = value
        charged = terms[row, costs.DELAY_COST]
        within = min(charged, DELAY_WEIGHT * reserved), min(charged, DELAY_WEIGHT * likely)
        amounts = (
            terms[row, costs.RUN_COST],
            terms[row, costs.WAIT_COST],
            within[0],
            within[1] - within[0],
            charged - within[1],
            terms[row, costs.SPEED_COST],
            terms[row, costs.STRANDING_COST],
            DELAY_WEIGHT * caused,
        )
        for term, amount in enumerate(amounts):
            described[place, CANDIDATE_FEATURES + term] = min(amount / least_cost, _DEAREST)
    return described


@compiled
def _band_sums(machines: Doubles) -> tuple[Doubles, float]:
    """Return the sums over each band's allowed machines, and the soonest finish on any."""
    bands, soonest = np.zeros((MAX_SPEED_BANDS, 6)), np.inf
    for band in range(MAX_SPEED_BANDS):
        bands[band, _FIRST_WAIT] = bands[band, _SECOND_WAIT] = np.inf
    for row in range(machines.shape[1]):
        wait, band = machines[costs.WAIT, row], int(machines[costs.BAND, row])
        if machines[costs.SECONDS, row] < np.inf:
            soonest = min(soonest, wait + machines[costs.SECONDS, row])
            bands[band, _SLOTS] += machines[costs.SLOTS, row]
            bands[band, _ROOM] += machines[costs.FREE_SLOTS, row] * (wait <= 0)
            bands[band, _RESERVED] += machines[costs.RESERVED_SLOTS, row]
            bands[band, _CAPACITY] += machines[costs.SLOTS, row] * machines[costs.SPEED, row]
            later = max(wait, bands[band, _FIRST_WAIT])
            bands[band, _FIRST_WAIT] = min(wait, bands[band, _FIRST_WAIT])
            bands[band, _SECOND_WAIT] = min(later, bands[band, _SECOND_WAIT])
    return bands, soonest


@compiled
def fill_free_shares(machines: Doubles, free_resources: Doubles, resources: Doubles) -> None:
    """Work out the least share that each machine has free, of its slots and its resources."""
    for row in range(len(resources)):
        least = machines[costs.FREE_SLOTS, row] / machines[costs.SLOTS, row]
        for column in range(resources.shape[1]):
            if resources[row, column] > 0:
                least = min(least, free_resources[row, column] / resources[row, column])
        machines[costs.FREE_SHARE, row] = max(least, 0.0)
