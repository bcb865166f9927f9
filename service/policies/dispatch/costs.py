"""The terms of the rule's sort key and of its cost of a machine, which the actors then weigh.

The service and the fast simulator share these definitions. Their weights come from a search over
simulated streams, with other seeds than the benchmarks'. See docs/internals/method.md for why.
"""

from typing import NamedTuple

import numpy as np

from service.policies.arrays import Doubles
from service.policies.compiled import also_compiled, compiled

# The order.
_SLACK_WEIGHT, _RUN_TIME_WEIGHT, _WIDTH_WEIGHT = 0.7, 0.2, 0.3
# What a machine's size, and something rare that the task does not use, add to its run time there.
_SIZE_CHARGE, _RARITY_CHARGE = 0.05, 0.2
# What a second of waiting adds when many workflows compete, and a second of the workflow's delay.
_WAIT_WEIGHT, DELAY_WEIGHT = 1.4, 6.0
# The price of speed, how far a task's slack raises it, and the price of what a task strands.
_SPEED_PRICE, _SLACK_PRICE, _STRANDING_PRICE = 6.0, 4.0, 2.0

# The columns of `cost_terms`.
RUN_COST, WAIT_COST, DELAY_COST, SPEED_COST, STRANDING_COST, COST = range(6)
# The rows of a `machines` array, which has a column for each machine. `WAIT` is seconds from now,
# and `SECONDS` is infinite where the task is ruled out. The rule reads only those before `BAND`.
WAIT, SECONDS, SPEED, SIZE, RARITY, STRANDING = range(6)
BAND, TRANSFER, SLOTS, FREE_SLOTS, RESERVED_SLOTS, FREE_SHARE = range(6, 12)
MACHINE_ROWS = 12


class TaskFacts(NamedTuple):
    """A ready task and its workflow. Times are seconds at the fastest speed. Pass only floats."""

    run_time: float
    # The longest path that follows it, and its share of all the work that follows it.
    path_after: float
    work_after: float
    # The share that it takes of the roomiest machine, and of the pool when on the fastest.
    width: float
    pool_share: float
    # The time to the workflow's projected finish, and its whole longest path.
    span: float
    critical_path: float
    # For how long its unplaced tasks would fill the resource that they need most, and the slots.
    work_left: float
    slot_work_left: float
    frontier_tasks: float
    placed_tasks: float
    rivals: float


class TurnFacts(NamedTuple):
    """What else counts when it is the task's turn to choose. Pass only floats."""

    fastest: float
    slots: float
    # The span once the workflow's reserved tasks count too, and how many tasks have reserved.
    reserved_span: float
    reservations: float
    # The cautious estimate over the mean. `risk` is 1 for a task with a hint.
    caution: float
    risk: float
    # 1 if a model may not make the task start or finish later than the rule would.
    is_protected: float


@also_compiled
def order_terms(
    work_left: float, slack: float, run_time: float, width: float, typical_span: float
) -> tuple[float, float, float, float]:
    """Return the terms of the rule's sort key, which is their sum."""
    return (
        work_left,
        _SLACK_WEIGHT * slack,
        -_RUN_TIME_WEIGHT * run_time,
        -_WIDTH_WEIGHT * width * typical_span,
    )


@compiled
def cost_terms(task: TaskFacts, turn: TurnFacts, machines: Doubles) -> Doubles:
    """Return [machine, term], with the rule's cost of the machine as a last column."""
    terms = np.empty((machines.shape[1], COST + 1))
    latest_finish = task.span - task.path_after
    slack_share = max(0.0, latest_finish - task.run_time) / task.span if task.span > 0 else 0.0
    wait_weight = 1 + _WAIT_WEIGHT * task.rivals / (task.rivals + 2)
    # No more rivals count than the pool could run at once, were they all like this task.
    weight = min(task.rivals, 1 / task.pool_share) * task.run_time
    speed_price = _SPEED_PRICE * task.pool_share * (1 + _SLACK_PRICE * slack_share) / turn.fastest
    for row in range(len(terms)):
        scarcity = 1 + _SIZE_CHARGE * machines[SIZE, row] + _RARITY_CHARGE * machines[RARITY, row]
        wait, seconds = machines[WAIT, row], machines[SECONDS, row] * scarcity
        # Slack that rests on a learned run time may not be there.
        delay = DELAY_WEIGHT * max(0.0, wait + seconds * turn.risk - latest_finish)
        speed = weight * speed_price * machines[SPEED, row]
        stranding = weight * turn.fastest * _STRANDING_PRICE * machines[STRANDING, row]
        terms[row, RUN_COST], terms[row, WAIT_COST] = seconds, wait_weight * wait
        terms[row, DELAY_COST], terms[row, SPEED_COST] = delay, speed
        terms[row, STRANDING_COST] = stranding
        terms[row, COST] = seconds + wait_weight * wait + delay + speed + stranding
    return terms


@compiled
def fill_stranding(
    machines: Doubles, leftovers: Doubles, unplaced_use: Doubles, capacities: Doubles
) -> None:
    """Price what the task would leave unusable, by the work that waits for each resource."""
    longest = 0.0
    for resource in range(len(capacities)):
        if capacities[resource] > 0:
            longest = max(longest, unplaced_use[resource] / capacities[resource])
    for row in range(len(leftovers)):
        machines[STRANDING, row] = 0.0
    for resource in range(len(capacities) if longest > 0 else 0):
        if capacities[resource] > 0:
            price = unplaced_use[resource] / capacities[resource] / longest / capacities[resource]
            for row in range(len(leftovers)):
                machines[STRANDING, row] += price * leftovers[row, resource]
