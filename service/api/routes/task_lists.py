"""The answers that list tasks. A long list is sent in parts, with other requests between them."""

import asyncio
from collections.abc import AsyncIterator
from typing import TypeVar

from fastapi import Response
from fastapi.responses import StreamingResponse

from service.api.schemas.answers import TaskOut, TasksOut, WaitingForOut, WorkflowOut
from service.core.pool import Pool
from service.core.task import Task
from service.core.workflow import Workflow
from service.runtime.scheduler import Scheduler
from service.scheduling.waiting_for import Explainer

_Answer = TypeVar("_Answer", WorkflowOut, TasksOut)

_TASKS_PER_PART = 200


def of_workflow(scheduler: Scheduler, name: str, workflow: Workflow) -> WorkflowOut | Response:
    answer = WorkflowOut(
        id=workflow.id,
        status=workflow.status,
        owner=workflow.owner,
        priority=workflow.priority,
        deadline=workflow.deadline,
        engine=workflow.engine,
        open=workflow.open,
        submitted_at=workflow.arrival,
        flowtime=workflow.flowtime,
        lower_bound=scheduler.pool(name).lower_bound(workflow),
        tasks=[],
    )
    return with_tasks(scheduler, name, answer, workflow, list(workflow.tasks))


def with_tasks(
    scheduler: Scheduler, name: str, answer: _Answer, workflow: Workflow, tasks: list[Task]
) -> _Answer | Response:
    """Fill in the answer's last field, `tasks`, and stream the answer if the list is long."""
    pool, now = scheduler.pool(name), scheduler.time_to_show(name)
    presence = scheduler.pools.get(name).presence

    def describe(part: list[Task]) -> list[TaskOut]:
        as_of = max(now, pool.now)
        explainer = Explainer(pool, scheduler.policy(name), presence, as_of)
        return [_describe(workflow, t, pool, as_of, explainer) for t in part]

    if len(tasks) <= _TASKS_PER_PART:
        answer.tasks = describe(tasks)
        return answer

    async def parts() -> AsyncIterator[str]:
        yield answer.model_dump_json().removesuffix("]}")
        for first in range(0, len(tasks), _TASKS_PER_PART):
            await asyncio.sleep(0)
            await scheduler.pools.wait_until_idle(name)
            part = describe(tasks[first : first + _TASKS_PER_PART])
            listed = ",".join(task.model_dump_json() for task in part)
            yield "," + listed if first else listed
        yield "]}"

    return StreamingResponse(parts(), media_type="application/json")


def _describe(
    workflow: Workflow, task: Task, pool: Pool, now: float, explainer: Explainer
) -> TaskOut:
    waiting_for, estimates = explainer.waiting_for(workflow, task), pool.estimates
    has_quantiles = not task.outcome and estimates.knows(task.spec)
    return TaskOut(
        id=task.id,
        workload=task.spec.workload,
        estimated_workload=task.workload,
        workload_p50=estimates.quantile(task, workflow.runs, 0.5) if has_quantiles else None,
        workload_p90=estimates.quantile(task, workflow.runs, 0.9) if has_quantiles else None,
        type=task.spec.type,
        parents=list(task.spec.parents),
        slots=task.spec.slots,
        resources=dict(task.spec.resources),
        size=task.spec.size,
        status=task.status,
        waiting_for=WaitingForOut(**waiting_for._asdict()) if waiting_for else None,
        assignment_id=task.assignment.assignment_id if task.assignment and task.placed else None,
        machine_id=task.machine_id or task.ran_on,
        gpus=task.gpus,
        expected_finish=pool.forecast.finish(task, now) if task.machine_id else None,
        finished_at=task.finish if task.outcome == "finished" else None,
        failures=len(task.failed_on),
    )
