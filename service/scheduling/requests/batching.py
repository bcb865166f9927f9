"""Placing the tasks that are ready together, and leaving for later those that would only queue."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from service.core import commands
from service.core.errors import ConflictError
from service.core.events import TaskAssigned, TaskDeferred
from service.core.machines import Machine, SlotPlan
from service.core.placement import NoMachineFitsError, Option, PlacementContext
from service.core.pool import Pool
from service.core.task import Task
from service.policies.base import Decision, Policy
from service.scheduling.requests.asks import Ask, describing_events, revision, task_of
from service.scheduling.requests.assigning import Placed, decide, placed
from service.scheduling.transaction import Transaction

# A task is deferred for at most this many times as long as it was first expected to take in all.
_PATIENCE = 4.0

# These were found by a search over simulated streams, with other seeds than the benchmarks'.
_SLACK_WEIGHT, _PATH_WEIGHT, _RUN_TIME_WEIGHT = 1.3, 0.25, 0.35
_WAIT_PENALTY, _WAIT_PENALTY_AT_FULL_LOAD = 0.1, 0.5


class Deferred(NamedTuple):
    task: Task
    # When to offer it again, if no completion has come by then.
    offer_again_by: float


@dataclass
class Batch:
    placed: list[Placed] = field(default_factory=list)
    deferred: list[Deferred] = field(default_factory=list)
    unplaceable: list[tuple[Task, ConflictError]] = field(default_factory=list)

    def refuse(self, task: Task, refusal: ConflictError) -> None:
        # Its traceback would tie the whole pool into a cycle with this batch.
        self.unplaceable.append((task, refusal.with_traceback(None)))


class _DeferringRule(Policy):
    """Earliest finish, with waiting counted extra: a busy pool cannot afford idle machines."""

    name = "defer"

    def decide(self, context: PlacementContext) -> Decision:
        load = min(1.0, context.pool.recent_load(context.now))
        penalty = _WAIT_PENALTY + load * (_WAIT_PENALTY_AT_FULL_LOAD - _WAIT_PENALTY)
        costs = context.finishes + penalty * (context.starts - context.now)
        return Decision(context.cheapest(costs), self.name)


def assign_batch(
    transaction: Transaction,
    policy: Policy,
    asks: Sequence[Ask],
    now: float,
    defer: bool,
    lookahead: float = 0.0,
) -> Batch:
    """With `defer`, it plans every task in turn, and places those that start within `lookahead`."""
    pool = transaction.pool
    described = describing_events(pool, asks, now)
    transaction.require_room_for(described)
    for event in described:
        transaction.add(event)
    # By id, since an ended workflow that is looked up twice may be unpacked twice.
    once = {(ask.workflow_id or ask.task_id, ask.task_id): ask for ask in asks}
    tasks = {task_of(pool, ask): ask for ask in once.values()}
    batch = Batch()
    for task, ask in tasks.items():
        if revised := revision(task, ask, now):
            transaction.add(revised)
        try:
            if answer := commands.standing_assignment(task):
                batch.placed.append(Placed(answer))
        except ConflictError as refusal:
            # A task that was cancelled while it was on offer must not hold up the others.
            batch.refuse(task, refusal)
    batch.placed.sort(key=lambda repeat: _decision_number(repeat.assignment))

    def may_wait(task: Task) -> bool:
        return defer and (task.defer_deadline is None or now < task.defer_deadline)

    pool.fleet.look_at(now)
    unplaced = [task for task in tasks if not task.placed]
    unplaced.sort(
        key=lambda t: (may_wait(t), -tasks[t].priority, _turn(pool, t, now), t.workflow.arrival)
    )
    # The plans of the machines that deferred tasks are counting on.
    reserved: dict[Machine, SlotPlan] = {}
    for task in unplaced:
        try:
            context = PlacementContext(pool, task, now, reserved)
        except NoMachineFitsError as refusal:
            batch.refuse(task, refusal)
            continue
        decision = decide(context, _DeferringRule() if defer else policy)
        option, machine = decision.option, decision.option.machine
        if may_wait(task) and option.start > now + lookahead:
            if machine not in reserved:
                reserved[machine] = SlotPlan(list(machine.plan.free_at))
            batch.deferred.append(_defer(transaction, task, now, option, lookahead))
        else:
            # Without its arrays, so that the next decision reuses their memory while it is cached.
            batch.placed.append(placed(context, decision._replace(transition=None)))
            transaction.add(batch.placed[-1].assignment, decision.transition)
        if machine in reserved:
            reserved[machine].book(task.spec.slots, option.start, option.finish)
    return batch


def _turn(pool: Pool, task: Task, now: float) -> float:
    """Lowest first: the workflow with the least work left to place, and in it the longest path."""
    fastest, workflow = pool.fleet.fastest, task.workflow
    path = (task.workload + task.path_after) / fastest
    slack = workflow.projected_finish(now, fastest) - now - path
    return (
        workflow.unplaced_work / pool.fleet.capacity
        + _SLACK_WEIGHT * slack
        - _PATH_WEIGHT * path
        - _RUN_TIME_WEIGHT * task.workload / fastest
    )


def _defer(
    transaction: Transaction, task: Task, now: float, planned: Option, lookahead: float
) -> Deferred:
    deadline = task.defer_deadline
    if deadline is None:
        deadline = now + _PATIENCE * (planned.finish - now)
        transaction.add(TaskDeferred(now, task.workflow.id, task.id, deadline))
    return Deferred(task, min(planned.start - lookahead if lookahead else planned.finish, deadline))


def _decision_number(assignment: TaskAssigned) -> int:
    return int(assignment.assignment_id.removeprefix("a"))
