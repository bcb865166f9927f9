"""Placing one task."""

from typing import NamedTuple

from msgspec import structs

from service.core import commands
from service.core.dag import Dag
from service.core.errors import ConflictError
from service.core.events import TaskAssigned, TasksAdded, WorkflowSubmitted
from service.core.placement import PlacementContext
from service.core.pool import Pool
from service.core.workflow import Workflow
from service.policies.base import Decision, Policy
from service.scheduling.requests.asks import Ask, describing_events, task_of
from service.scheduling.transaction import Transaction
from service.scheduling.trials import narrow_to_a_trial


class Placed(NamedTuple):
    assignment: TaskAssigned
    # Both None when an earlier answer is repeated.
    context: PlacementContext | None = None
    decision: Decision | None = None


def assign(transaction: Transaction, policy: Policy, ask: Ask, now: float) -> Placed:
    pool = transaction.pool
    if not pool.fleet.by_id:
        raise ConflictError("no_machines", "this pool has no machines; POST /machines first")
    if ask.spec or ask.workflow_id is None:
        for event in describing_events(pool, [ask], now):
            transaction.require_room_for([event])
            _require_a_fit(pool, event, now)
            transaction.add(event)
    task = task_of(pool, ask)
    if assignment := commands.standing_assignment(task):
        return Placed(assignment)
    context = PlacementContext(pool, task, now)
    decision = decide(context, policy)
    result = placed(context, decision)
    transaction.add_last(result.assignment, decision.transition)
    return result


def decide(context: PlacementContext, policy: Policy) -> Decision:
    """A workflow's own plan stands for as long as its machine can have the task."""
    plan = context.task.workflow.plan
    if plan and (option := context.option_on(plan.get(context.task.id, ""))):
        return Decision(option, "plan")
    narrow_to_a_trial(context)
    return policy.decide(context)


def placed(context: PlacementContext, decision: Decision) -> Placed:
    event = commands.assign_task(context, decision.option, decision.policy, decision.model_version)
    return Placed(event, context, decision)


def _require_a_fit(pool: Pool, event: WorkflowSubmitted | TasksAdded, now: float) -> None:
    """Try a stand-in, so that a task which is refused is not left behind in its workflow."""
    spec = structs.replace(event.dag.specs[0], parents=(), inputs=())
    stand_in = Workflow(event.workflow_id, Dag([spec]), now, False, pool.estimates)
    try:
        PlacementContext(pool, stand_in.tasks[0], now)
    finally:
        list(stand_in.take_apart())
