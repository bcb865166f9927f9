"""The tasks that a request asks about, which it may also be the first to describe."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import structs

from service.core import commands
from service.core.dag import Dag
from service.core.errors import InvalidInputError
from service.core.events import TaskRevised, TasksAdded, WorkflowSubmitted
from service.core.pool import Pool
from service.core.preview import Preview
from service.core.specs import Input, TaskSpec
from service.core.task import Task
from service.scheduling.order import ReadyTask


class Ask(NamedTuple):
    """A request for one task's machine.

    `spec` describes a task that the pool may not know. Without a workflow's id, it stands alone.
    """

    workflow_id: str | None
    task_id: str
    spec: TaskSpec | None = None
    # `/assign` does not read these. The last three replace what was declared, where they are given.
    priority: float = 0.0
    candidates: tuple[str, ...] | None = None
    inputs: tuple[Input, ...] | None = None
    size: float | None = None
    # Of the workflow that the task makes, if there is none. It comes from a team's key.
    owner: str | None = None


def look_up(pool: Pool, ask: Ask) -> ReadyTask:
    workflow = pool.workflow(ask.workflow_id or ask.task_id)
    return ReadyTask(workflow, workflow.task(ask.task_id), ask.priority)


def revision(task: Task, ask: Ask, now: float) -> TaskRevised | None:
    """Return the event for an ask that changes an unplaced task's candidates, inputs or size."""
    if ask.candidates is None and ask.inputs is None and ask.size is None:
        return None
    spec = task.spec
    candidates = ask.candidates or spec.candidates
    inputs = spec.inputs if ask.inputs is None else ask.inputs
    size = None if ask.size == spec.size else ask.size
    if task.placed or (candidates, inputs, size) == (spec.candidates, spec.inputs, None):
        return None
    return TaskRevised(now, *task.key, candidates, inputs, size)


def describing_events(
    pool: Pool | Preview, asks: Sequence[Ask], now: float
) -> list[WorkflowSubmitted | TasksAdded]:
    """Check every ask, and return the events that make the described tasks known."""
    described: defaultdict[str, dict[Ask, None]] = defaultdict(dict)
    for ask in asks:
        if ask.spec:
            described[ask.workflow_id or ask.task_id][ask] = None
        elif ask.workflow_id is None:
            raise InvalidInputError(
                "invalid_request",
                f"task {ask.task_id!r} needs a workflow_id, or a task to describe it",
            )
        else:
            pool.workflow(ask.workflow_id).task(ask.task_id)
    events: list[WorkflowSubmitted | TasksAdded] = []
    for workflow_id, its_asks in described.items():
        specs = [ask.spec for ask in its_asks if ask.spec]
        workflow = pool.find(workflow_id)
        if workflow is None:
            is_open = any(ask.workflow_id for ask in its_asks)
            owner = next(iter(its_asks)).owner
            events.append(WorkflowSubmitted(now, workflow_id, Dag(specs), is_open, owner=owner))
            continue
        # An engine's hint can move between two offers of one task. The first one stands.
        specs = [
            structs.replace(spec, workload=known.declared.workload)
            if (known := workflow.by_id.get(spec.id))
            else spec
            for spec in specs
        ]
        if event := commands.add_tasks(workflow, specs, now):
            events.append(event)
    return events
