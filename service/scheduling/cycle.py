"""The scheduling cycle: order, filter, score, permit, commit.

Every placement goes through `run_cycle`, in the server and in the simulator. The trainer, the gate
and `/gain` run the simulator.
"""

from collections.abc import Iterable
from typing import NamedTuple

from service.core.errors import ConflictError
from service.core.events import TaskAssigned
from service.core.placement import PlacementContext
from service.core.task import Task
from service.policies.base import Decision, Policy
from service.scheduling.filters import NoMachineFitsError, apply_filters
from service.scheduling.order import ReadyTask
from service.scheduling.permit.base import Deferred, Permit
from service.scheduling.transaction import Transaction
from service.scheduling.trials import narrow_to_a_trial


class Placed(NamedTuple):
    assignment: TaskAssigned
    # None when an earlier answer is repeated.
    decision: Decision | None = None
    # Whether it tries out a doubted machine, and whether it comes before a parent's finish.
    is_trial: bool = False
    is_early: bool = False
    # It has a value for every machine, so it is kept only when an explanation is asked for.
    context: PlacementContext | None = None


class Step(NamedTuple):
    """What one cycle decided."""

    placed: list[Placed]
    deferred: list[Deferred]
    unplaceable: list[tuple[Task, ConflictError]]


def run_cycle(
    transaction: Transaction,
    policy: Policy,
    turns: Iterable[ReadyTask],
    permit: Permit,
    explain: bool = False,
) -> Step:
    """Decide about each task in turn. The transaction commits the step as one entry.

    The first step gives the `turns`: `in_order` for a request's tasks, or `line_in_order`.
    """
    pool, step = transaction.pool, Step([], [], [])
    for workflow, task, _ in turns:
        # Each task sees the decisions before it.
        transaction.apply_staged()
        context = permit.context_for(pool, workflow, task)
        try:
            apply_filters(context)
        except NoMachineFitsError as refusal:
            # Its traceback would keep the context.
            step.unplaceable.append((task, refusal.with_traceback(None)))
            continue
        decision = _score(context, policy, permit)
        if deferred := permit.defer(transaction, context, decision.option):
            step.deferred.append(deferred)
        else:
            step.placed.append(_commit(transaction, context, decision, permit, explain))
            if permit.defers:  # Who goes next depends on the room that is left.
                transaction.apply_staged()
    return step


def _score(context: PlacementContext, policy: Policy, permit: Permit) -> Decision:
    """Choose among the allowed machines: a plan's first, then one that is due a trial, or any."""
    plan = context.workflow.plan
    if plan and (option := context.option_on(plan.get(context.task.id, ""))):
        return Decision(option, "plan")
    narrow_to_a_trial(context)
    permit.narrow(context)
    return policy.decide(context)


def _commit(
    transaction: Transaction,
    context: PlacementContext,
    decision: Decision,
    permit: Permit,
    explain: bool,
) -> Placed:
    task, (machine, start, finish) = context.task, decision.option
    gpus: tuple[int, ...] = ()
    if count := task.spec.gpu_count:
        holdings = context.pool.forecast.timeline(machine, context.now).holdings
        assert holdings
        gpus = holdings.first_free_gpus(count)
    assignment = TaskAssigned(
        time=context.now,
        assignment_id=f"a{context.pool.assignment_count + 1}",
        workflow_id=task.workflow_id,
        task_id=task.id,
        machine_id=machine.id,
        expected_start=start,
        expected_finish=finish,
        policy=decision.policy,
        model_version=decision.model_version,
        gpus=gpus,
        dispatched=permit.dispatches,
    )
    if explain:
        context.keep_room()
    transaction.stage(assignment, decision.transition)
    # The transaction has it encoded, and a large batch should not hold its arrays too.
    decision = decision._replace(transition=None)
    is_trial, is_early = "trial_elsewhere" in context.exclusions, task.unfinished_parents > 0
    return Placed(assignment, decision, is_trial, is_early, context if explain else None)
