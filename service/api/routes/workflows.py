"""The routes that read one workflow: its tasks, and its timeline."""

import asyncio
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from service.api.expected_finishes import ExpectedFinishes, refresh_forecast
from service.api.keys import Caller
from service.api.routes import task_lists
from service.api.routes.dependencies import AppScheduler, RequestCaller
from service.api.schemas.answers import WorkflowOut
from service.api.schemas.operators import TimelineOut
from service.api.schemas.queries import TasksQuery, TimelineQuery
from service.api.team_limits import require_own
from service.api.workflow_timeline import WorkflowTimeline
from service.core.machines import Machine
from service.core.task import Task
from service.core.workflow import Workflow
from service.runtime.forecaster import Wait
from service.runtime.scheduler import Scheduler

router = APIRouter()


@router.get("/workflows/{id:any_text}", response_model=WorkflowOut)
async def get_workflow(
    id: str,
    query: Annotated[TasksQuery, Query()],
    scheduler: AppScheduler,
    caller: RequestCaller,
    request: Request,
) -> WorkflowOut | Response:
    """A running or recently ended workflow, with its expected finish. Percent-encode the id.

    An answer with over 200 tasks is sent in parts, each as of its own moment.
    """
    workflow = await _forecast_workflow(scheduler, query.pool, caller, id, query.wait)
    tasks = list(workflow.tasks) if query.task is None else [workflow.task(query.task)]
    if query.q or query.status:
        machines = dict(scheduler.pool(query.pool).fleet.by_id)
        async with request.app.state.listing_lock:
            tasks = await asyncio.to_thread(_matching, tasks, query, machines)
    page = slice(query.offset, None if query.limit is None else query.offset + query.limit)
    describe = partial(task_lists.of_workflow, scheduler, query.pool, caller, workflow, tasks, page)
    return await scheduler.pools.read(query.pool, describe)


@router.get("/timeline")
async def get_timeline(
    query: Annotated[TimelineQuery, Query()],
    scheduler: AppScheduler,
    caller: RequestCaller,
    request: Request,
) -> TimelineOut:
    """When a workflow's tasks ran or should run, and its critical path."""
    name = query.pool
    workflow = await _forecast_workflow(scheduler, name, caller, query.workflow_id, query.wait)
    finishes = ExpectedFinishes(scheduler, name)
    finish = finishes.simulated(workflow)
    timeline = WorkflowTimeline(scheduler.pool(name), workflow, finish, finishes.now)
    async with request.app.state.listing_lock:
        return await asyncio.to_thread(timeline.answer)


async def _forecast_workflow(
    scheduler: Scheduler, name: str, caller: Caller, workflow_id: str, wait: Wait
) -> Workflow:
    """Return a workflow that the caller may see, after bringing its forecast up to date."""

    def look_up() -> Workflow:
        require_own(caller, scheduler.pool(name), [workflow_id])
        return scheduler.pool(name).workflow(workflow_id)

    # Looking up an ended workflow may unpack it.
    workflow = await scheduler.pools.read(name, look_up)
    await scheduler.pools.ensure_open(name)
    if workflow.status != "running":
        return workflow
    await refresh_forecast(scheduler, name, [workflow], wait)
    return look_up()


def _matching(tasks: list[Task], query: TasksQuery, machines: dict[str, Machine]) -> list[Task]:
    if text := query.q.casefold():
        tasks = [
            t for t in tasks if text in t.id.casefold() or text in (t.spec.type or "").casefold()
        ]
    if query.status != "not_started":
        return [task for task in tasks if query.status in (None, task.status)]
    unstarted = [
        task
        for task in tasks
        if not task.outcome
        if (machine := machines.get(task.machine_id or "")) is None or task not in machine.running
    ]
    # Those that wait for a machine tell more than those that wait for a parent.
    return sorted(unstarted, key=lambda task: task.unfinished_parents > 0)
