"""The answers that list tasks. A long list is sent in parts, with other requests between them."""

import asyncio
from collections.abc import AsyncIterator

from fastapi import Response
from fastapi.responses import StreamingResponse
from pydantic import TypeAdapter
from starlette.background import BackgroundTask

from service.api.schemas import answers
from service.core.pool import Pool
from service.core.task import Task
from service.core.workflow import Workflow
from service.runtime.scheduler import Scheduler

_TASKS_A_PART = 200
_TASKS = TypeAdapter(list[answers.TaskOut])


def of_workflow(scheduler: Scheduler, name: str, workflow: Workflow) -> Response:
    pool = scheduler.pool(name)
    rest = answers.WorkflowOut(
        id=workflow.id,
        status=workflow.status,
        open=workflow.open,
        submitted_at=workflow.arrival,
        flowtime=workflow.flowtime,
        lower_bound=pool.lower_bound(workflow),
        tasks=[],
    )
    return _response(scheduler, name, rest, list(workflow.tasks))


def of_tasks(scheduler: Scheduler, name: str, workflow: Workflow, tasks: list[Task]) -> Response:
    return _response(scheduler, name, answers.TasksOut(workflow_id=workflow.id, tasks=[]), tasks)


def _response(
    scheduler: Scheduler, name: str, rest: answers.WorkflowOut | answers.TasksOut, tasks: list[Task]
) -> Response:
    """`tasks` is the last field of either."""
    pool, now = scheduler.pool(name), scheduler.time_to_show(name)
    head = rest.model_dump_json().encode().removesuffix(b"]}")
    if len(tasks) <= _TASKS_A_PART:
        return Response(head + _listed(pool, now, tasks) + b"]}", media_type="application/json")

    async def parts() -> AsyncIterator[bytes]:
        for first in range(0, len(tasks), _TASKS_A_PART):
            await asyncio.sleep(0)
            await scheduler.pools.wait_until_unused(name)
            yield (b"," if first else head) + _listed(
                pool, max(now, pool.now), tasks[first : first + _TASKS_A_PART]
            )
        yield b"]}"

    async def let_go() -> None:
        """A client that leaves halfway leaves `parts` in a cycle."""
        tasks.clear()

    return StreamingResponse(
        parts(), media_type="application/json", background=BackgroundTask(let_go)
    )


def _listed(pool: Pool, now: float, tasks: list[Task]) -> bytes:
    return _TASKS.dump_json([_task(pool, now, task) for task in tasks])[1:-1]


def _task(pool: Pool, now: float, state: Task) -> answers.TaskOut:
    return answers.TaskOut(
        id=state.id,
        workload=state.spec.workload,
        estimated_workload=state.workload,
        type=state.spec.type,
        parents=list(state.spec.parents),
        status=state.status,
        assignment_id=state.assignment.assignment_id if state.assignment and state.placed else None,
        machine_id=state.machine_id or state.ran_on,
        expected_finish=pool.forecast.finish(state, now) if state.machine_id else None,
        finished_at=state.finish if state.outcome == "finished" else None,
        failures=len(state.failed_on),
    )
