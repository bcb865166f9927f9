"""The routes that an engine calls."""

import time

from fastapi import APIRouter, FastAPI, Response
from starlette.convertors import PathConvertor, register_url_convertor

from service.api import views
from service.api.routes import submitting, task_lists
from service.api.routes.dependencies import OpenPool as OwnPool
from service.api.routes.pool_route import PoolRoute
from service.api.schemas import answers, requests
from service.core import commands
from service.core.clocks import RequestClock
from service.core.events import Clock
from service.core.skew import Activity, Reading
from service.runtime.metrics import Metrics
from service.runtime.scheduler import Scheduler
from service.scheduling.requests import assigning, reporting, syncing
from service.scheduling.requests.timing import read_clock
from service.scheduling.transaction import Transaction


class _AnyText(PathConvertor):
    """Starlette's own `path` stops at a line break, which an id may hold."""

    regex = r"[\s\S]*"


register_url_convertor("any_text", _AnyText())


def _clock(
    transaction: Transaction,
    given: float | None,
    activity: Activity | None = None,
    kind: Clock | None = None,
) -> RequestClock:
    """For a request whose only time is its own."""
    reading = Reading(given, {activity: given is not None} if activity else {})
    return read_clock(transaction, time.time(), reading, kind)


def add_routes(app: FastAPI, scheduler: Scheduler, metrics: Metrics) -> None:
    usual = app.router.route_class
    app.router.route_class = PoolRoute
    _add_placement_routes(app.router, scheduler, metrics)
    _add_state_routes(app.router, scheduler)
    app.router.route_class = usual
    _add_reading_routes(app.router, scheduler)


def _add_placement_routes(router: APIRouter, scheduler: Scheduler, metrics: Metrics) -> None:
    @router.post("/assign")
    def assign(body: requests.AssignIn, pool: OwnPool) -> answers.AssignmentOut:
        """Get a machine for a ready task. Asking again gives the same assignment."""
        with scheduler.transaction(pool) as transaction:
            now = _clock(transaction, body.time, "ask").decision_time(body.time)
            placed = assigning.assign(
                transaction, scheduler.policy(pool), body.ask(), now, body.explain
            )
        scheduler.note(pool, [placed])
        return views.assignment(placed)

    @router.post("/assign/batch")
    def assign_batch(body: requests.BatchIn, pool: OwnPool) -> answers.BatchOut:
        """Place tasks that became ready together, in the best order."""
        asks = [task.ask() for task in body.tasks]
        with scheduler.transaction(pool) as transaction:
            now = _clock(transaction, body.time, "ask").decision_time(body.time)
            batch = assigning.assign_batch(
                transaction,
                scheduler.policy(pool),
                asks,
                now,
                body.defer,
                body.lookahead,
                body.explain,
            )
        scheduler.note(pool, batch.placed)
        return views.batch(batch)

    @router.post("/events")
    def report_events(body: requests.EventsIn, pool: OwnPool) -> answers.EventsOut:
        """Report what happened. A repeated or stale event changes nothing."""
        reports = [event.report() for event in body.events]
        with scheduler.transaction(pool) as transaction:
            receipt = reporting.apply_reports(transaction, reports, time.time(), body.time)
        for reason in receipt.ignored:
            metrics.events.labels(reason or "applied").inc()
        return views.receipt(reports, receipt)


def _add_state_routes(router: APIRouter, scheduler: Scheduler) -> None:
    @router.post("/machines")
    def declare_machines(body: requests.MachinesIn, pool: OwnPool) -> answers.MachinesOut:
        """Add machines or describe them anew, which makes them active. The others stay."""
        machines = [machine.spec() for machine in body.machines]
        with scheduler.transaction(pool) as transaction:
            now = _clock(transaction, body.time, kind=body.clock or "wall").time_of(body.time)
            is_dated = body.time is not None
            if event := commands.declare_machines(
                transaction.pool, machines, body.clock, now, is_dated
            ):
                transaction.stage(event)
        state = transaction.pool
        assert state.clock
        return answers.MachinesOut(clock=state.clock, machines=views.machines(state, state.now))

    @router.post("/workflows", response_model=answers.WorkflowOut)
    async def submit_workflow(body: requests.WorkflowIn, pool: OwnPool) -> Response:
        """Submit a workflow. Sending the same one again changes nothing."""
        workflow = await submitting.submit(scheduler, pool, body)
        return task_lists.of_workflow(scheduler, pool, workflow)

    @router.post("/tasks", response_model=answers.TasksOut)
    def add_tasks(body: requests.TasksIn, pool: OwnPool) -> Response:
        """Add tasks to an open workflow. Their parents may be old or new."""
        specs = [task.spec() for task in body.tasks]
        with scheduler.transaction(pool) as transaction:
            workflow = transaction.pool.workflow(body.workflow_id)
            now = _clock(transaction, body.time).time_of(body.time)
            if event := commands.add_tasks(workflow, specs, now):
                transaction.require_room_for([event])
                transaction.stage(event)
        tasks = [workflow.task(spec.id) for spec in specs]
        return task_lists.of_tasks(scheduler, pool, workflow, tasks)

    @router.post("/sync")
    async def sync(body: requests.SyncIn, pool: OwnPool) -> answers.SyncOut:
        """Send the engine's whole state. Unlisted machines are lost, and other work cancelled."""

        def work() -> answers.SyncOut:
            state, patience = body.state(), scheduler.settings.abandon_after
            with scheduler.transaction(pool) as transaction:
                now = syncing.put_on_pool_clock(
                    transaction, state, body.clock, body.time, time.time()
                )
                ready = syncing.sync(transaction, state, body.clock, now, patience)
            changes = sum(event is not transaction.first_event for event in transaction.events)
            return answers.SyncOut(changes=changes, ready=views.references(ready))

        # It writes only what differs, so what is in memory must really be in the store.
        scheduler.pools.doubt(pool)
        return await scheduler.pools.work_apart(pool, work)


def _add_reading_routes(router: APIRouter, scheduler: Scheduler) -> None:
    @router.get("/workflows/{id:any_text}", response_model=answers.WorkflowOut)
    async def get_workflow(id: str, pool: OwnPool) -> Response:
        """A running or recently ended workflow. Percent-encode the id."""
        return task_lists.of_workflow(scheduler, pool, scheduler.pool(pool).workflow(id))

    @router.get("/status")
    async def get_status(pool: OwnPool) -> answers.StatusOut:
        """The pool's machines, queues, flowtime, estimates, model and learner."""
        return views.status(scheduler, pool)
