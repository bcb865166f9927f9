"""Check a request against a pool and say which events it amounts to. Nothing here changes state."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from service.core.dag import Dag
from service.core.errors import ConflictError, InvalidInputError
from service.core.events import (
    Clock,
    MachinesDeclared,
    MachineSpec,
    TaskAssigned,
    TaskFinished,
    WorkflowSubmitted,
)
from service.core.machines import Machine
from service.core.pool import Pool
from service.core.workflow import Task

# Room for an engine's clock to run ahead of ours.
MAX_SECONDS_AHEAD = 300.0

IgnoredReason = Literal["repeat", "stale"]


class Completion(NamedTuple):
    """An engine's word that a task has finished."""

    workflow_id: str
    task_id: str
    assignment_id: str | None
    time: float


def event_time(pool: Pool, given: float | None, wall_time: float) -> float:
    """The time that a request counts as having happened at."""
    if pool.clock == "virtual":
        return pool.now if given is None else given
    if given is None:
        return wall_time
    if given > wall_time + MAX_SECONDS_AHEAD:
        raise InvalidInputError(
            "time_in_future",
            f"time {given} is {given - wall_time:.0f} s in the future; send Unix time in seconds, "
            "not milliseconds, or use a pool with a virtual clock",
        )
    return given


def declare_machines(
    pool: Pool, machines: Sequence[MachineSpec], clock: Clock | None
) -> MachinesDeclared | None:
    """Return None when the pool already has these machines at these speeds."""
    if not machines:
        raise InvalidInputError("no_machines", "there are no machines; give at least one")
    machine_id, count = Counter(machine.id for machine in machines).most_common(1)[0]
    if count > 1:
        raise InvalidInputError(
            "duplicate_machine", f"duplicate machine id {machine_id!r}; list each machine once"
        )
    if clock and pool.clock and clock != pool.clock:
        raise ConflictError(
            "clock_conflict",
            f"this pool's clock is {pool.clock!r} and cannot change; "
            f"leave clock out, or use another pool for a {clock} clock",
        )
    known = pool.fleet.by_id
    changed = tuple(m for m in machines if m.id not in known or known[m.id].speed != m.speed)
    return MachinesDeclared(pool.clock or clock or "wall", changed) if changed else None


def submit_workflow(
    pool: Pool, workflow_id: str, dag: Dag, time: float
) -> WorkflowSubmitted | None:
    """Return None when the pool already has this very workflow."""
    known = pool.find(workflow_id)
    if known is None:
        return WorkflowSubmitted(time, workflow_id, dag)
    if known.dag.declares_same_tasks(dag):
        return None
    raise ConflictError(
        "workflow_conflict",
        f"workflow {workflow_id!r} already exists with different tasks; use a new id",
    )


def task_to_assign(pool: Pool, workflow_id: str, task_id: str) -> Task:
    """Find the task. If it has an `assignment` already, that is the answer."""
    if not pool.fleet.machines:
        raise ConflictError("no_machines", "this pool has no machines; POST /machines first")
    task = pool.workflow(workflow_id).task(task_id)
    if task.finished and not task.assignment:
        raise ConflictError(
            "task_finished",
            f"task {task_id!r} of workflow {workflow_id!r} was reported finished, "
            "so it needs no machine",
        )
    return task


def assign_task(
    pool: Pool, task: Task, machine: Machine, now: float, policy: str, model_version: int | None
) -> TaskAssigned:
    start = max(now, machine.free_at)
    return TaskAssigned(
        time=now,
        assignment_id=f"a{pool.assignment_count + 1}",
        workflow_id=task.workflow.id,
        task_id=task.id,
        machine_id=machine.id,
        expected_start=start,
        expected_finish=start + task.workload / machine.speed,
        policy=policy,
        model_version=model_version,
    )


def finish_tasks(
    pool: Pool, completions: Iterable[Completion]
) -> list[TaskFinished | IgnoredReason]:
    """For each completion in turn, its event or the reason why it changes nothing."""
    outcomes: list[TaskFinished | IgnoredReason] = []
    finishing: set[Task] = set()
    for workflow_id, task_id, assignment_id, time in completions:
        task = pool.workflow(workflow_id).task(task_id)
        current_id = task.assignment.assignment_id if task.assignment else None
        if assignment_id not in (None, current_id):
            outcomes.append("stale")
        elif task.finished or task in finishing:
            outcomes.append("repeat")
        else:
            finishing.add(task)
            outcomes.append(TaskFinished(time, workflow_id, task_id))
    return outcomes
