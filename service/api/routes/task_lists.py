"""The answers that list tasks. A long list is sent in parts, with other requests between them."""

from collections.abc import AsyncIterator
from functools import partial
from typing import TypeVar

from fastapi import Response
from fastapi.responses import StreamingResponse

from service.api.expected_finishes import ExpectedFinishes
from service.api.keys import Caller
from service.api.routes.workflow_list import listed
from service.api.schemas import answers
from service.api.schemas.answers import TaskOut, TasksOut, WaitingForOut, WorkflowOut
from service.core.finishes import Finish
from service.core.pool import Pool
from service.core.task import Task
from service.core.task_history import history_of
from service.core.workflow import Workflow
from service.runtime.scheduler import Scheduler
from service.scheduling.waiting_for import Explainer

_Answer = TypeVar("_Answer", WorkflowOut, TasksOut)

_TASKS_PER_PART = 200


def of_workflow(
    scheduler: Scheduler,
    name: str,
    caller: Caller,
    workflow: Workflow,
    matching: list[Task] | None = None,
    page: slice = slice(None),
) -> WorkflowOut | Response:
    """Describe a workflow, with a page of the matching tasks. A submission's answer has them all.

    That answer reads no forecast either, so that a repeat is answered alike.
    """
    pool, finishes = scheduler.pool(name), ExpectedFinishes(scheduler, name, matching is not None)
    tasks = workflow.tasks if matching is None else matching
    answer = WorkflowOut(
        **dict(listed(workflow.id, workflow, finishes)),
        now=finishes.now,
        open=workflow.open,
        lower_bound=pool.lower_bound(workflow),
        progress=_progress(pool, workflow),
        matching_tasks=len(tasks),
        tasks=[],
    )
    finish = finishes.simulated(workflow)
    return with_tasks(scheduler, name, caller, answer, workflow, tasks[page], finish)


def with_tasks(
    scheduler: Scheduler,
    name: str,
    caller: Caller,
    answer: _Answer,
    workflow: Workflow,
    tasks: list[Task],
    finish: Finish | None = None,
) -> _Answer | Response:
    """Fill in the answer's last field, `tasks`, and stream the answer if the list is long."""
    pool, now = scheduler.pool(name), scheduler.time_to_show(name)
    presence = scheduler.pools.get(name).presence

    def describe(part: list[Task]) -> list[TaskOut]:
        as_of = max(now, pool.now)
        explainer = Explainer(pool, scheduler.policy(name), presence, as_of, caller.owner)
        return [_describe(workflow, t, pool, as_of, explainer, finish) for t in part]

    if len(tasks) <= _TASKS_PER_PART:
        answer.tasks = describe(tasks)
        return answer

    def encode(part: list[Task]) -> str:
        return ",".join(task.model_dump_json() for task in describe(part))

    async def parts() -> AsyncIterator[str]:
        yield answer.model_dump_json().removesuffix("]}")
        for first in range(0, len(tasks), _TASKS_PER_PART):
            part = tasks[first : first + _TASKS_PER_PART]
            texts = await scheduler.pools.hold(name, partial(encode, part))
            yield "," + texts if first else texts
        yield "]}"

    return StreamingResponse(parts(), media_type="application/json")


def _progress(pool: Pool, workflow: Workflow) -> answers.ProgressOut:
    running = sum(not t.outcome and pool.fleet.is_running(t) for t in workflow.on_machines)
    return answers.ProgressOut(
        finished=workflow.task_count - workflow.unfinished_tasks - workflow.cancelled_tasks,
        cancelled=workflow.cancelled_tasks,
        running=running,
        not_started=workflow.unfinished_tasks - running,
        stopping=sum(task.outcome == "cancelled" for task in workflow.on_machines),
    )


def _describe(
    workflow: Workflow,
    task: Task,
    pool: Pool,
    now: float,
    explainer: Explainer,
    finish: Finish | None,
) -> TaskOut:
    waiting_for, estimates = explainer.waiting_for(workflow, task), pool.estimates
    has_quantiles = not task.outcome and estimates.knows(task.spec)
    run = finish.run_of(task.position) if finish and not task.outcome else None
    history = history_of(task, pool.fleet.is_running(task))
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
        forecast=answers.ExpectedRunOut(**run._asdict()) if run else None,
        finished_at=task.finish if task.outcome == "finished" else None,
        failures=len(task.failed_on),
        history=[answers.HistoryEntryOut(**entry._asdict()) for entry in history],
    )
