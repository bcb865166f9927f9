"""Reads from a pool the numbers that the rule's costs and the actors' features are made of."""

from math import inf

import numpy as np

from service.core.placement import PlacementContext
from service.core.pool import Pool
from service.core.resources import SLOTS
from service.core.task import Task
from service.core.workflow import Workflow
from service.policies.arrays import Doubles
from service.policies.dispatch import costs
from service.policies.dispatch.costs import TaskFacts, TurnFacts, fill_stranding
from service.policies.dispatch.features import PoolFacts, fill_free_shares
from service.policies.dispatch.lookahead import NEXT_TASKS
from service.policies.footprints import footprint


def pool_facts(pool: Pool, now: float) -> PoolFacts:
    fleet, table, recent = pool.fleet, pool.forecast.room(now), pool.arrivals
    rate, seconds = pool.arrival_rate(now), recent.mean_work / fleet.capacity
    for mean in recent.closed_sizes[:1]:
        seconds = max(seconds, fleet.seconds_for(mean.work, mean.extra_use))
    free, whole = table.free_slots @ table.speeds, table.slots @ table.speeds
    return PoolFacts(
        typical_span=pool.typical_span,
        size=fleet.capacity / fleet.fastest,
        busy_share=float(1 - free / whole) if whole else 1.0,
        backlog=fleet.seconds_for(pool.unplaced_work, pool.unplaced_extras.items()),
        arrival_rate=rate,
        load=rate * seconds,
        span_inequality=recent.span_inequality,
    )


def task_facts(pool: Pool, workflow: Workflow, task: Task, now: float) -> TaskFacts:
    fleet, fastest, table = pool.fleet, pool.fleet.fastest, pool.forecast.table(now)
    return TaskFacts(
        run_time=task.workload / fastest,
        path_after=task.path_after / fastest,
        work_after=task.work_after / fastest,
        width=table.cached(footprint, task.spec.need).width if table.machines else 0.0,
        pool_share=fleet.seconds_for(1.0, task.spec.extras) * fastest,
        span=float(pool.projected_finish(workflow, now) - now),
        critical_path=workflow.critical_path / fastest,
        work_left=pool.seconds_of_work_left(workflow),
        slot_work_left=workflow.paths.unplaced_use(SLOTS) / fleet.capacity,
        frontier_tasks=float(len(workflow.paths.frontier)),
        placed_tasks=float(len(workflow.on_machines)),
        rivals=float(pool.owners.rivals_of(workflow, len(pool.running))),
    )


def turn_facts(context: PlacementContext, task: TaskFacts) -> TurnFacts:
    turn, workload = context.turn, context.task.workload
    assert turn
    return TurnFacts(
        fastest=float(context.pool.fleet.fastest),
        slots=float(context.task.spec.slots),
        reserved_span=max(task.span, turn.reserved_finish - context.now),
        reservations=float(len(turn.reserved)),
        caution=context.cautious_workload / workload if workload else 1.0,
        risk=context.risk,
        is_protected=float(turn.is_protected),
    )


def machine_columns(context: PlacementContext) -> Doubles:
    """Return a `machines` array with the rows that the rule reads."""
    pool, table = context.pool, context.table
    on_each = table.cached(footprint, context.task.spec.need)
    machines = np.zeros((costs.MACHINE_ROWS, len(table.machines)))
    machines[costs.WAIT], machines[costs.SECONDS] = context.starts - context.now, context.seconds
    if context.exclusions:
        machines[costs.SECONDS, ~context.allowed] = inf
    machines[costs.SPEED] = table.speeds
    machines[costs.SIZE], machines[costs.RARITY] = on_each.sizes, on_each.rarities
    if table.columns:
        names, capacities = (SLOTS, *table.columns), pool.fleet.capacities
        use = np.array([pool.unplaced_use(name) for name in names], float)
        rates = np.array([capacities.get(name, 0.0) for name in names], float)
        fill_stranding(machines, on_each.leftovers, use, rates)
    return machines


def add_room(machines: Doubles, context: PlacementContext) -> None:
    """Fill in the rows that only the actors read."""
    table = context.pool.forecast.room(context.now)
    assert context.turn
    machines[costs.BAND], machines[costs.SLOTS] = table.bands, table.slots
    machines[costs.TRANSFER] = context.transfer_seconds
    machines[costs.FREE_SLOTS] = np.maximum(table.free_slots, 0)
    machines[costs.RESERVED_SLOTS] = context.turn.reserved_slots
    fill_free_shares(machines, table.free_resources, table.resources)


def next_tasks(context: PlacementContext) -> Doubles:
    """Return what `look_ahead` reads of the workflow's next tasks."""
    own, tasks, now = context.task, context.workflow.tasks, context.now
    need, fastest, facts = own.spec.need, context.pool.fleet.fastest, list[float]()
    assert context.turn
    for _, position in context.workflow.paths.frontier[:NEXT_TASKS]:
        task = tasks[position]
        if task is not own and task not in context.turn.reserved and task.spec.need == need:
            wait = task.earliest_start(now) - now
            facts += (wait, task.workload / fastest, task.path_after / fastest)
    return np.array(facts, float).reshape(-1, 3)
