"""The routes. Each is `async` and never awaits, so that it runs whole on the event loop."""

from typing import Annotated

from fastapi import FastAPI, Query, Response
from fastapi.responses import RedirectResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.convertors import PathConvertor, register_url_convertor

from service.api import schemas, views
from service.api.metrics import Metrics
from service.api.scheduler import Scheduler
from service.api.schemas import DEFAULT_POOL
from service.core.dag import Dag, TaskSpec
from service.core.events import MachineSpec

PoolName = Annotated[
    str,
    Query(min_length=1, max_length=256, description="A set of machines with its own state."),
]


class _AnyText(PathConvertor):
    """Starlette's own `path` stops at a line break, which an id may hold."""

    regex = r"[\s\S]*"


register_url_convertor("any_text", _AnyText())


def add_scheduling_routes(app: FastAPI, scheduler: Scheduler) -> None:
    @app.post("/assign")
    async def assign(
        body: schemas.AssignIn, pool: PoolName = DEFAULT_POOL
    ) -> schemas.AssignmentOut:
        """Get a machine for a ready task. Asking again gives the same assignment."""
        event = scheduler.assign(pool, body.workflow_id, body.task_id, body.time)
        return schemas.AssignmentOut.model_validate(event)

    @app.post("/events")
    async def report_events(
        body: schemas.EventsIn, pool: PoolName = DEFAULT_POOL
    ) -> schemas.EventsOut:
        """Report finished tasks. A repeated or stale event changes nothing."""
        answer = schemas.EventsOut(applied=[], ignored=[])
        for index, outcome in enumerate(scheduler.report(pool, body.events)):
            fields = body.events[index].model_dump(include={"type", "workflow_id", "task_id"})
            if isinstance(outcome, str):
                answer.ignored.append(schemas.IgnoredEvent(index=index, reason=outcome, **fields))
            else:
                answer.applied.append(schemas.AppliedEvent(index=index, **fields))
        return answer

    @app.post("/machines")
    async def declare_machines(
        body: schemas.MachinesIn, pool: PoolName = DEFAULT_POOL
    ) -> schemas.MachinesOut:
        """Add machines, or change their speeds. Machines that are not listed stay."""
        machines = [MachineSpec(machine.id, machine.speed) for machine in body.machines]
        state = scheduler.declare_machines(pool, machines, body.clock)
        assert state.clock
        return schemas.MachinesOut(clock=state.clock, machines=views.machines(state))

    @app.post("/workflows")
    async def submit_workflow(
        body: schemas.WorkflowIn, pool: PoolName = DEFAULT_POOL
    ) -> schemas.WorkflowOut:
        """Submit a workflow. Sending the same one again changes nothing."""
        dag = Dag(TaskSpec(t.id, t.workload, t.type, tuple(t.parents or ())) for t in body.tasks)
        state = scheduler.submit_workflow(pool, body.id, dag, body.time)
        return views.workflow(state, state.workflow(body.id))

    @app.get("/workflows/{id:any_text}")
    async def get_workflow(id: str, pool: PoolName = DEFAULT_POOL) -> schemas.WorkflowOut:
        """A running or recently finished workflow. Percent-encode the id."""
        state = scheduler.pool(pool)
        return views.workflow(state, state.workflow(id))

    @app.get("/status")
    async def get_status(pool: PoolName = DEFAULT_POOL) -> schemas.StatusOut:
        """The pool's machines, queues, flowtime, model and learner."""
        return views.status(scheduler, pool)


def add_operations_routes(app: FastAPI, scheduler: Scheduler, metrics: Metrics) -> None:
    @app.get("/healthz")
    async def liveness() -> schemas.Health:
        """The process answers."""
        return schemas.Health()

    @app.get("/readyz")
    async def readiness() -> schemas.Health:
        """The store answers too."""
        scheduler.store.ping()
        return schemas.Health()

    @app.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        """Prometheus's text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/", include_in_schema=False)
    async def home() -> RedirectResponse:
        return RedirectResponse("docs")
