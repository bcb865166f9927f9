"""`/assign` and `/assign/batch`: each makes the tasks known, and runs one cycle over them."""

from collections.abc import Sequence

from msgspec import structs

from service.core import commands
from service.core.dag import Dag
from service.core.errors import ConflictError
from service.core.events import TasksAdded, WorkflowSubmitted
from service.core.placement import PlacementContext
from service.core.pool import Pool
from service.core.workflow import Workflow
from service.policies.base import Policy
from service.policies.dispatch_rule import DEFERRING
from service.scheduling.cycle import Placed, Step, run_cycle
from service.scheduling.filters import apply_filters
from service.scheduling.order import in_order
from service.scheduling.permit.base import Permit
from service.scheduling.permit.batch import BatchPermit
from service.scheduling.requests.asks import Ask, describing_events, look_up, revision
from service.scheduling.transaction import Transaction


def assign(
    transaction: Transaction, policy: Policy, ask: Ask, now: float, explain: bool = False
) -> Placed:
    """Place one task, or repeat the answer that it already has."""
    pool = transaction.pool
    if not pool.fleet.by_id:
        raise ConflictError("no_machines", "this pool has no machines; POST /machines first")
    if ask.spec or ask.workflow_id is None:
        for event in describing_events(pool, [ask], now):
            transaction.require_room_for([event])
            _require_a_fit(pool, event, now)
            transaction.apply(event)
    ready = look_up(pool, ask)
    if assignment := commands.standing_assignment(ready.task):
        return Placed(assignment)
    step = run_cycle(transaction, policy, [ready], Permit(pool, now), explain)
    for _, refusal in step.unplaceable:
        raise refusal
    return step.placed[0]


def assign_batch(
    transaction: Transaction,
    policy: Policy,
    asks: Sequence[Ask],
    now: float,
    defer: bool,
    lookahead: float = 0.0,
    explain: bool = False,
) -> Step:
    """Place tasks that are ready together. With `defer`, some may wait."""
    pool = transaction.pool
    described = describing_events(pool, asks, now)
    transaction.require_room_for(described)
    for event in described:
        transaction.apply(event)
    # By id, since an ended workflow that is looked up twice may be unpacked twice.
    distinct = {(ask.workflow_id or ask.task_id, ask.task_id): ask for ask in asks}
    ready, repeats, refused = [], [], []
    for ask, each in [(ask, look_up(pool, ask)) for ask in distinct.values()]:
        if revised := revision(each.task, ask, now):
            transaction.apply(revised)
        try:
            if assignment := commands.standing_assignment(each.task):
                repeats.append(Placed(assignment))
            else:
                ready.append(each)
        except ConflictError as refusal:
            # A task that was cancelled while it was on offer must not hold up the others.
            refused.append((each.task, refusal))
    repeats.sort(key=lambda repeat: int(repeat.assignment.assignment_id.removeprefix("a")))
    permit = BatchPermit(pool, now, lookahead) if defer else Permit(pool, now)
    policy = policy.for_waiting(DEFERRING, pool, now) if defer else policy
    step = run_cycle(transaction, policy, in_order(ready, pool, policy, permit), permit, explain)
    return Step(repeats + step.placed, step.deferred, refused + step.unplaceable)


def _require_a_fit(pool: Pool, event: WorkflowSubmitted | TasksAdded, now: float) -> None:
    """Filter for a stand-in, so that a task which is refused is not left behind in its workflow."""
    spec = structs.replace(event.dag.specs[0], parents=(), inputs=())
    stand_in = Workflow(event.workflow_id, Dag([spec]), now, False, pool.estimates)
    apply_filters(PlacementContext(pool, stand_in, stand_in.tasks[0], now))
