"""One task as its engine has it, and the events that make the pool's match."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from service.core import events
from service.core.pool import Pool
from service.core.specs import TaskSpec
from service.core.task import Task
from service.core.workflow import Workflow

SyncedStatus = Literal["pending", "assigned", "running", "finished", "cancelled"]


class TaskState(Struct, omit_defaults=True):
    spec: TaskSpec
    status: SyncedStatus = "pending"
    machine_id: str | None = None
    started_at: float | None = None
    finished_at: float | None = None
    gpus: tuple[int, ...] | None = None


def differences(
    pool: Pool, workflow: Workflow, task: Task, state: TaskState, now: float
) -> Iterator[events.Event]:
    """Yield the events that make a task match. The caller applies each before taking the next."""
    ids = task.key
    machine = pool.fleet.by_id.get(state.machine_id or "")
    if state.status == "cancelled":
        if task.outcome is None or (task.machine_id and not machine):
            yield events.TaskStopped(now, *ids, "cancelled", still_running=machine is not None)
        return
    if state.status == task.outcome:
        return
    notice = pool.notices.kind_of(task.key)
    if notice == "cancel" or (workflow.ended == "cancelled" and workflow.engine is not None):
        yield from _despite_cancel(task, state, notice == "cancel", now)
        return
    is_on_machine = state.status in ("assigned", "running")
    if task.outcome == "cancelled" and workflow.engine is not None and not is_on_machine:
        # An operator's cancel holds. The engine hears of it if it offers the task.
        if task.machine_id:
            yield events.TaskStopped(now, *ids, "cancelled")
        return
    if task.outcome:
        if workflow.ended == "cancelled":
            if task.machine_id:
                yield events.TaskStopped(now, *ids, "cancelled")
            return
        yield events.TaskStopped(now, *ids, "reset")
    is_elsewhere = task.machine_id != state.machine_id or state.gpus not in (None, task.gpus)
    if state.status == "finished":
        yield events.TaskFinished(
            now if state.finished_at is None else state.finished_at,
            *ids,
            machine.id if machine else None,
            state.started_at,
            # Without both times, how long it ran is unknown.
            timed=state.started_at is not None and state.finished_at is not None,
        )
    elif state.status == "pending" or machine is None:
        if task.machine_id:
            yield events.TaskStopped(now, *ids, "withdrawn")
    elif state.status == "running":
        if is_elsewhere or not task.start_reported:
            start = state.started_at
            if start is None:
                start = task.start if task in machine.running else now
            yield events.TaskSeen(start, *ids, machine.id, True, state.gpus)
    elif is_elsewhere:
        yield events.TaskSeen(now, *ids, machine.id, False, state.gpus)


def _despite_cancel(
    task: Task, state: TaskState, is_listed: bool, now: float
) -> Iterator[events.Event]:
    """Yield the events for a task that an operator has cancelled, and its engine has not."""
    if task.outcome == "finished":
        return
    is_on_machine = state.status in ("assigned", "running")
    if is_on_machine and not (is_listed and task.machine_id):
        yield events.TaskStopped(now, *task.key, "cancelled", state.machine_id, True, True)
    elif not is_on_machine and (task.machine_id or not task.outcome):
        yield events.TaskStopped(
            now, *task.key, "cancelled", None, False, state.status == "pending"
        )
