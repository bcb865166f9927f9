"""Placing one task."""

from dataclasses import replace
from typing import NamedTuple

from service.core import commands
from service.core.dag import Dag
from service.core.errors import ConflictError
from service.core.events import TaskAssigned, TasksAdded, WorkflowSubmitted
from service.core.placement import Choice
from service.core.pool import Pool
from service.core.workflow import Workflow
from service.dispatch.asks import Ask, describing_events, task_of
from service.dispatch.ledger import Ledger
from service.dispatch.trials import narrow_to_a_trial
from service.policies.base import Decision, Policy


class Placed(NamedTuple):
    assignment: TaskAssigned
    # Both None when an earlier answer is repeated.
    choice: Choice | None = None
    decision: Decision | None = None


def assign(ledger: Ledger, policy: Policy, ask: Ask, now: float) -> Placed:
    pool = ledger.pool
    if not pool.fleet.by_id:
        raise ConflictError("no_machines", "this pool has no machines; POST /machines first")
    if ask.spec or ask.workflow_id is None:
        for event in describing_events(pool, [ask], now):
            ledger.require_room_for([event])
            _require_a_fit(pool, event, now)
            ledger.add(event)
    task = task_of(pool, ask)
    if assignment := commands.standing_assignment(task):
        return Placed(assignment)
    choice = Choice(pool, task, now)
    decision = decide(choice, policy)
    result = placed(choice, decision)
    ledger.add_last(result.assignment, decision.transition)
    return result


def decide(choice: Choice, policy: Policy) -> Decision:
    """A workflow's own plan stands for as long as its machine can have the task."""
    plan = choice.task.workflow.plan
    if plan and (option := choice.option_on(plan.get(choice.task.id, ""))):
        return Decision(option, "plan")
    narrow_to_a_trial(choice)
    return policy.decide(choice)


def placed(choice: Choice, decision: Decision) -> Placed:
    event = commands.assign_task(choice, decision.option, decision.policy, decision.model_version)
    return Placed(event, choice, decision)


def _require_a_fit(pool: Pool, event: WorkflowSubmitted | TasksAdded, now: float) -> None:
    """Try a stand-in, so that a task which is refused is not left behind in its workflow."""
    spec = replace(event.dag.specs[0], parents=(), inputs=())
    stand_in = Workflow(event.workflow_id, Dag([spec]), now, False, pool.estimates)
    try:
        Choice(pool, stand_in.tasks[0], now)
    finally:
        list(stand_in.take_apart())
