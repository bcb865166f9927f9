"""The routes by which an engine changes a pool.

Each converts its body, opens a transaction, and calls `service.scheduling`. The transaction's
events are journaled when its `with` block ends, before the route answers. `PoolRoute` gives a
plain `def` route its pool to itself.
"""

import time
from functools import partial

from fastapi import APIRouter, Response

from service.api import audit, views
from service.api.routes import submitting, task_lists
from service.api.routes.dependencies import AppScheduler, OpenPool, RequestCaller
from service.api.routes.long_poll import LongPoll
from service.api.routes.pool_route import PoolRoute
from service.api.schemas import answers, requests
from service.api.team_limits import require_own
from service.core import commands
from service.core.clocks import RequestClock
from service.core.events import Clock, SharesSet
from service.core.skew import Activity, Reading
from service.scheduling.requests import assigning, dispatching, reporting, syncing
from service.scheduling.requests.timing import read_clock
from service.scheduling.transaction import Transaction

router = APIRouter(route_class=PoolRoute, responses=answers.ERRORS)


@router.post("/dispatch", response_model=answers.DispatchOut)
def dispatch(
    body: requests.DispatchIn, pool: OpenPool, scheduler: AppScheduler, caller: RequestCaller
) -> answers.DispatchOut | Response:
    """Say all that has happened, and get all that should start now.

    A call places only the caller's tasks. Every assignment, `cancel` and `place_again` since
    `after` is listed again while it stands. An assignment stands until its task is reported started
    or ended, is cancelled, or loses its machine. Two calls with the same `after` can list the same
    assignment, so start each `assignment_id` once.

    The engine may make other calls while one waits. A wait ends with an empty answer at a shutdown,
    with 307 if the pool moves to another replica, and with 404 if the pool is deleted.
    """
    call = body.call(caller.owner)
    with scheduler.transaction(pool, caller.owner) as transaction:
        result = dispatching.dispatch(transaction, scheduler.policy(pool), call, time.time())
    audit.log_events(caller, pool, transaction.events)
    scheduler.record_decisions(pool, result.assignments)
    scheduler.metrics.count_reports(result.ignored)
    answer = views.dispatched(result, call.events)
    if body.wait and result.is_empty:
        return LongPoll(scheduler, pool, call, answer, body.wait)
    return answer


@router.post("/assign")
def assign(
    body: requests.AssignIn, pool: OpenPool, scheduler: AppScheduler, caller: RequestCaller
) -> answers.AssignmentOut:
    """Get a machine for a ready task. Asking again gives the same assignment.

    A task that you ask about counts as ready, even if a parent's finish has not been reported. A
    `task` makes an open workflow if there is none. A late request is decided as of the pool's
    latest time.
    """
    with scheduler.transaction(pool, caller.owner) as transaction:
        now = _clock(transaction, body.time, "ask").decision_time(body.time)
        policy = scheduler.policy(pool)
        placed = assigning.assign(transaction, policy, body.ask(caller.owner), now, body.explain)
    scheduler.record_decisions(pool, [placed])
    return views.assignment(placed)


@router.post("/assign/batch")
def assign_batch(
    body: requests.BatchIn, pool: OpenPool, scheduler: AppScheduler, caller: RequestCaller
) -> answers.BatchOut:
    """Place tasks that became ready together, in the best order.

    With `defer`, offer the deferred tasks again with your next completion, or by the earliest
    `offer_again_by`. A task is placed even if it must queue once four times its first expected time
    to finish has passed, or a day if its run time is unknown.
    """
    asks = [task.ask(caller.owner) for task in body.tasks]
    with scheduler.transaction(pool, caller.owner) as transaction:
        now = _clock(transaction, body.time, "ask").decision_time(body.time)
        step = assigning.assign_batch(
            transaction, scheduler.policy(pool), asks, now, body.defer, body.lookahead, body.explain
        )
    scheduler.record_decisions(pool, step.placed)
    return views.batch(step)


@router.post("/events")
def report_events(
    body: requests.EventsIn, pool: OpenPool, scheduler: AppScheduler, caller: RequestCaller
) -> answers.EventsOut:
    """Report what happened. A repeated or stale event changes nothing.

    Events may come late and out of order, and may be about tasks that the engine placed itself.
    Send `assignment_id` with task events, and `time` with machine events. Without them, a late
    repeat cannot always be told from a new event.
    """
    reports = [event.report() for event in body.events]
    with scheduler.transaction(pool, caller.owner) as transaction:
        receipt = reporting.apply_reports(transaction, reports, time.time(), body.time)
    audit.log_events(caller, pool, transaction.events)
    scheduler.metrics.count_reports(receipt.ignored)
    return views.receipt(reports, receipt)


@router.post("/machines")
def declare_machines(
    body: requests.MachinesIn, pool: OpenPool, scheduler: AppScheduler, caller: RequestCaller
) -> answers.MachinesOut:
    """Add machines or describe them anew, which makes them active. The others stay."""
    machines = [machine.spec() for machine in body.machines]
    with scheduler.transaction(pool, caller.owner) as transaction:
        state, is_dated = transaction.pool, body.time is not None
        now = _clock(transaction, body.time, kind=body.clock or "wall").time_of(body.time)
        event = commands.declare_machines(state, machines, body.clock, now, is_dated)
        # A team's key lists only what the pool has, and must not end a drain.
        if event and caller.owner is None:
            transaction.stage(event)
    assert state.clock
    return answers.MachinesOut(clock=state.clock, machines=views.machines(state, state.now))


@router.post("/workflows", response_model=answers.WorkflowOut)
async def submit_workflow(
    body: requests.WorkflowIn, pool: OpenPool, scheduler: AppScheduler, caller: RequestCaller
) -> answers.WorkflowOut | Response:
    """Submit a workflow. Sending the same one again changes nothing."""
    workflow = await submitting.submit(scheduler, pool, body, caller.owner)
    describe = partial(task_lists.of_workflow, scheduler, pool, caller, workflow)
    return await scheduler.pools.run_routine(pool, submit_workflow, describe)


@router.post("/tasks", response_model=answers.TasksOut)
def add_tasks(
    body: requests.TasksIn, pool: OpenPool, scheduler: AppScheduler, caller: RequestCaller
) -> answers.TasksOut | Response:
    """Add tasks to an open workflow. Their parents may be old or new."""
    specs = [task.spec() for task in body.tasks]
    with scheduler.transaction(pool, caller.owner) as transaction:
        workflow = transaction.pool.workflow(body.workflow_id)
        now = _clock(transaction, body.time).time_of(body.time)
        if event := commands.add_tasks(workflow, specs, now):
            transaction.require_room_for([event])
            transaction.stage(event)
    answer = answers.TasksOut(workflow_id=workflow.id, tasks=[])
    tasks = [workflow.task(spec.id) for spec in specs]
    return task_lists.with_tasks(scheduler, pool, caller, answer, workflow, tasks)


@router.post("/sync")
async def sync(
    body: requests.SyncIn, pool: OpenPool, scheduler: AppScheduler, caller: RequestCaller
) -> answers.SyncOut:
    """Send the engine's whole state. Unlisted machines are lost, and other work cancelled.

    With `engine`, only that engine's workflows are touched. A workflow's `owner`, `priority` and
    `deadline` count only if the pool lacks that workflow, so an operator's changes hold. So does an
    operator's cancel of a task of `/dispatch`, until a `task_reset`.
    """

    def work() -> answers.SyncOut:
        state, abandon_after = body.state(caller.owner), scheduler.settings.abandon_after
        # Again, since another owner may have taken an id during the wait for the thread.
        require_own(caller, scheduler.pool(pool), (each.id for each in body.workflows))
        with scheduler.transaction(pool, caller.owner) as transaction:
            now = syncing.put_on_pool_clock(transaction, state, body.clock, body.time, time.time())
            ready = syncing.sync(transaction, state, body.clock, now, abandon_after)
        audit.log_events(caller, pool, transaction.events)
        changes = sum(event is not transaction.first_event for event in transaction.events)
        return answers.SyncOut(changes=changes, ready=views.references(ready))

    # A sync writes only the differences, so what is in memory must really be in the store.
    scheduler.pools.mark_stale(pool)
    return await scheduler.pools.run_in_thread(pool, work)


@router.post("/pool")
def set_shares(
    body: requests.PoolIn, pool: OpenPool, scheduler: AppScheduler, caller: RequestCaller
) -> answers.PoolOut:
    """Replace the owners' weights. It can create the pool."""
    with scheduler.transaction(pool, caller.owner) as transaction:
        if body.shares != transaction.pool.owners.weights or pool not in scheduler.pools:
            transaction.stage(SharesSet(body.shares))
    audit.log_events(caller, pool, transaction.events)
    return views.settings(pool, transaction.pool)


def _clock(
    transaction: Transaction,
    given: float | None,
    activity: Activity | None = None,
    kind: Clock | None = None,
) -> RequestClock:
    """Return the clock that dates a request, whose only time is the `given` one."""
    reading = Reading(given, {activity: given is not None} if activity else {})
    return read_clock(transaction, time.time(), reading, kind)
