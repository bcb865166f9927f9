"""Reads from a pool the numbers that the rule's costs and the actors' features are made of."""

from math import inf
from typing import NamedTuple

import numpy as np

from service.core.placement import PlacementContext
from service.core.pool import Pool
from service.core.resources import SLOTS
from service.core.specs import Need
from service.core.task import Task
from service.core.workflow import Workflow
from service.policies.arrays import Doubles, Ints
from service.policies.compiled import allocation_free, compiled
from service.policies.dispatch import costs
from service.policies.dispatch.costs import TaskFacts, TurnFacts, fill_stranding
from service.policies.dispatch.features import PoolFacts, fill_free_shares
from service.policies.dispatch.lookahead import NEXT_TASKS
from service.policies.footprints import footprint

# Each takes a column for every machine.
_NEEDS_KEPT = 32


class _OfWorkflow(NamedTuple):
    revision: int
    # The last fields of `TaskFacts`.
    facts: tuple[float, ...]


class CycleFacts:
    """The facts of one cycle. What tasks have in common is read once between two placements."""

    def __init__(self, pool: Pool, now: float) -> None:
        self._pool = pool
        self._now = now
        self._assignment_count = pool.assignment_count
        self._workflows: dict[Workflow, _OfWorkflow] = {}
        self._machines: dict[Need, Doubles] = {}
        # For each need: the task's `width` and `pool_share`.
        self._shares: dict[Need, tuple[float, float]] = {}

    def of_task(self, workflow: Workflow, task: Task) -> TaskFacts:
        pool, need = self._pool, task.spec.need
        self._follow_placements()
        fastest, known = pool.fleet.fastest, self._workflows.get(workflow)
        if known is None or known.revision != workflow.paths.revision:
            known = self._workflows[workflow] = self._of_workflow(workflow)
        if (shares := self._shares.get(need)) is None:
            table = pool.forecast.table(self._now)
            shares = self._shares[need] = (
                table.cached(footprint, need).width if table.machines else 0.0,
                pool.fleet.seconds_for(1.0, task.spec.extras) * fastest,
            )
        own = task.workload / fastest, task.path_after / fastest, task.work_after / fastest
        return TaskFacts._make(own + shares + known.facts)

    def of_machines(self, context: PlacementContext) -> Doubles:
        """Return a `machines` array, which the next call may overwrite."""
        need, turn = context.need, context.turn
        assert turn
        self._follow_placements()
        if (machines := self._machines.get(need)) is None:
            if len(self._machines) == _NEEDS_KEPT:
                self._machines.clear()
            machines = self._machines[need] = self._for_need(need)
        times = context.starts, context.seconds, context.finishes
        _fill_turn(machines, float(self._now), *times, turn.reserved_slots)
        machines[costs.TRANSFER] = context.transfer_seconds
        return machines

    def _follow_placements(self) -> None:
        if self._assignment_count != self._pool.assignment_count:
            self._assignment_count = self._pool.assignment_count
            self._workflows, self._machines = {}, {}

    def _of_workflow(self, workflow: Workflow) -> _OfWorkflow:
        pool, paths = self._pool, workflow.paths
        facts = (
            float(pool.projected_finish(workflow, self._now) - self._now),
            paths.critical_path / pool.fleet.fastest,
            pool.seconds_of_work_left(workflow),
            paths.unplaced_use(SLOTS) / pool.fleet.capacity,
            float(len(paths.frontier)),
            float(len(workflow.on_machines)),
            float(pool.owners.rivals_of(workflow, len(pool.running))),
        )
        return _OfWorkflow(paths.revision, facts)

    def _for_need(self, need: Need) -> Doubles:
        """Return a `machines` array with the rows that hold for any task with this need."""
        pool, table = self._pool, self._pool.forecast.room(self._now)
        on_each = table.cached(footprint, need)
        machines = _machines_with(
            table.speeds,
            on_each.sizes,
            on_each.rarities,
            table.bands,
            table.slots,
            table.free_slots,
            table.resources,
            table.free_resources,
        )
        if table.columns:
            names, capacities = (SLOTS, *table.columns), pool.fleet.capacities
            use = np.array([pool.unplaced_use(name) for name in names], float)
            rates = np.array([capacities.get(name, 0.0) for name in names], float)
            fill_stranding(machines, on_each.leftovers, use, rates)
        return machines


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


def next_tasks(context: PlacementContext) -> Doubles:
    """Return what `look_ahead` reads of the workflow's next tasks."""
    own, tasks, now = context.task, context.workflow.tasks, context.now
    need, fastest, facts = context.need, context.pool.fleet.fastest, list[float]()
    assert context.turn
    reserved = context.turn.reserved
    for _, position in context.workflow.paths.frontier[:NEXT_TASKS]:
        task = tasks[position]
        if task is not own and task not in reserved and task.spec.need == need:
            wait = task.earliest_start(now) - now
            facts += (wait, task.workload / fastest, task.path_after / fastest)
    return np.array(facts, float).reshape(-1, 3)


@compiled
def _machines_with(
    speeds: Doubles,
    sizes: Doubles,
    rarities: Doubles,
    bands: Ints,
    slots: Ints,
    free_slots: Ints,
    resources: Doubles,
    free_resources: Doubles,
) -> Doubles:
    machines = np.zeros((costs.MACHINE_ROWS, len(speeds)))
    for row in range(len(speeds)):
        machines[costs.SPEED, row], machines[costs.BAND, row] = speeds[row], bands[row]
        machines[costs.SIZE, row], machines[costs.RARITY, row] = sizes[row], rarities[row]
        machines[costs.SLOTS, row] = slots[row]
        machines[costs.FREE_SLOTS, row] = max(free_slots[row], 0)
    fill_free_shares(machines, free_resources, resources)
    return machines


@allocation_free
def _fill_turn(
    machines: Doubles,
    now: float,
    starts: Doubles,
    seconds: Doubles,
    finishes: Doubles,
    reserved_slots: Doubles,
) -> None:
    for row in range(len(starts)):
        machines[costs.WAIT, row] = starts[row] - now
        machines[costs.SECONDS, row] = seconds[row] if finishes[row] < inf else inf
        machines[costs.RESERVED_SLOTS, row] = reserved_slots[row]
