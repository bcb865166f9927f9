"""The rule that orders tasks and chooses machines where tasks can wait.

Its terms and weights come from a search over simulated streams on shared nodes and on the paper's
pools, with other seeds than the benchmarks'. docs/method.md gives the reason for each.
"""

import numpy as np

from service.core.forecast.table import Column
from service.core.placement import PlacementContext
from service.core.pool import Pool
from service.core.resources import SLOTS
from service.core.task import Task
from service.core.workflow import Workflow
from service.policies.footprints import footprint
from service.policies.rules import Rule

# The order.
_SLACK_WEIGHT, _RUN_TIME_WEIGHT, _WIDTH_WEIGHT = 0.7, 0.2, 0.3
# What a machine's size, and something rare that the task does not use, add to its run time there.
_SIZE_CHARGE, _RARITY_CHARGE = 0.05, 0.2
# What a second of waiting adds when many workflows compete, and a second of the workflow's delay.
_WAIT_WEIGHT, _DELAY_WEIGHT = 1.4, 6.0
# The price of speed, how far a task's slack raises it, and the price of what a task strands.
_SPEED_PRICE, _SLACK_PRICE, _STRANDING_PRICE = 6.0, 4.0, 2.0


class DispatchRule(Rule):
    """Least work left first. A machine costs the task's time, plus what others lose by it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def sort_key(self, pool: Pool, workflow: Workflow, task: Task, now: float) -> float:
        fastest, table = pool.fleet.fastest, pool.forecast.table(now)
        path = (task.workload + task.path_after) / fastest
        slack = pool.projected_finish(workflow, now) - now - path
        width = table.cached(footprint, task.spec.need).width if table.machines else 0.0
        return (
            pool.seconds_of_work_left(workflow)
            + _SLACK_WEIGHT * slack
            - _RUN_TIME_WEIGHT * task.workload / fastest
            - _WIDTH_WEIGHT * width * pool.typical_span
        )

    def values(self, context: PlacementContext) -> Column:
        pool, task, now = context.pool, context.task, context.now
        on_each = context.table.cached(footprint, task.spec.need)
        rivals = pool.owners.rivals_of(context.workflow, len(pool.running))
        projected = pool.projected_finish(context.workflow, now)
        latest_finish = projected - task.path_after / pool.fleet.fastest
        scarcity = 1 + _SIZE_CHARGE * on_each.sizes + _RARITY_CHARGE * on_each.rarities
        seconds = context.seconds * scarcity
        # Slack that rests on a learned run time may not be there.
        late_finishes = context.starts + seconds * context.risk
        costs: Column = (
            seconds
            + (1 + _WAIT_WEIGHT * rivals / (rivals + 2)) * (context.starts - now)
            + _DELAY_WEIGHT * np.maximum(late_finishes - latest_finish, 0.0)
        )
        if rivals:
            slack = latest_finish - now - task.workload / pool.fleet.fastest
            slack_share = max(0.0, slack) / (projected - now) if projected > now else 0.0
            costs += _cost_to_rivals(context, rivals, slack_share)
        return costs


def _cost_to_rivals(context: PlacementContext, rivals: int, slack_share: float) -> Column:
    """Charge for the speed that the task takes, and for the resources that it leaves unusable."""
    pool, task, table = context.pool, context.task, context.table
    fastest, capacities = pool.fleet.fastest, pool.fleet.capacities
    # The share of the pool's capacity that it takes on a machine of speed 1.
    share = pool.fleet.seconds_for(1.0, task.spec.extras)
    # No more rivals count than the pool could run at once, were they all like this task.
    weight = min(rivals, 1 / (share * fastest)) * task.workload
    speed_price = _SPEED_PRICE * share * (1 + _SLACK_PRICE * slack_share) / fastest
    costs: Column = weight * speed_price * table.speeds
    if table.columns:
        # A resource is dear in proportion to the work that waits for it.
        names = [SLOTS, *table.columns]
        rates = np.array([1 / capacities[name] if name in capacities else 0.0 for name in names])
        backlogs = rates * [pool.unplaced_use(name) for name in names]
        if (longest := backlogs.max()) > 0:
            stranded = table.cached(footprint, task.spec.need).leftovers @ (backlogs * rates)
            costs += weight * _STRANDING_PRICE / longest * stranded
    return costs


# The same rule goes by these names in a deferring batch and in `/dispatch`.
DEFERRING, DISPATCHING = DispatchRule("defer"), DispatchRule("rule")
