"""What an engine's reports amount to, when they come late, twice or out of order."""

from math import inf
from typing import Literal

from msgspec import UNSET, Struct, UnsetType, structs

from service.core import events
from service.core.clocks import check_deadline
from service.core.errors import InvalidInputError
from service.core.machines import Machine
from service.core.pool import Pool
from service.core.preview import Outline
from service.core.specs import TaskSpec
from service.core.task import Task
from service.core.workflow import Workflow

TaskReportType = Literal[
    "task_queued", "task_started", "task_finished", "task_failed", "task_cancelled", "task_reset"
]
WorkflowReportType = Literal["workflow_closed", "workflow_cancelled", "workflow_changed"]
MachineReportType = Literal["machine_draining", "machine_restarted", "machine_lost"]
CordonReportType = Literal["machine_cordoned", "machine_uncordoned"]
IgnoredReason = Literal["repeat", "stale"]
Verdict = events.Event | IgnoredReason

_ANOTHER_EPOCH = 1e8

MACHINE_REPORT_TYPES: dict[events.MachineChange, MachineReportType] = {
    "draining": "machine_draining",
    "restarted": "machine_restarted",
    "lost": "machine_lost",
}


class Report(Struct, omit_defaults=True):
    type: TaskReportType | WorkflowReportType | MachineReportType | CordonReportType
    time: float | None = None
    workflow_id: str | None = None
    task_id: str | None = None
    assignment_id: str | None = None
    machine_id: str | None = None
    started_at: float | None = None
    # None is false, unless an operator cancels what an engine has from `/dispatch`.
    still_running: bool | None = None
    run_time: float | None = None
    gpus: tuple[int, ...] | None = None
    # What `workflow_changed` leaves unset stays as it is. A deadline of None removes it.
    priority: float | None = None
    deadline: float | UnsetType | None = UNSET


def check(pool: Pool, report: Report, time: float) -> None:
    """Refuse a report that names something unknown or contradicts itself."""
    check_machine(pool, report, time)
    if report.workflow_id is not None:
        check_work(pool.workflow(report.workflow_id), report, time)


def check_machine(pool: Pool, report: Report, time: float) -> None:
    former = pool.fleet.former.get(report.machine_id or "")
    # A former machine can be reported on, but too little is left of it to come back by a restart.
    is_back = former and report.type == "machine_restarted" and time > former.cleared_at
    if report.machine_id is not None and (is_back or not former):
        pool.fleet.machine(report.machine_id)


def check_work(workflow: Workflow | Outline, report: Report, time: float) -> None:
    if report.task_id is not None:
        check_gpus(workflow.task(report.task_id).spec, report.gpus)
    if report.deadline is not UNSET:
        check_deadline(report.deadline, time)
    if report.type == "task_started" and not (report.machine_id or report.assignment_id):
        task = workflow.task(report.task_id or "")
        if not (task.placed or task.assignment or max(task.voided_at, task.withdrawn_at) >= 0):
            raise InvalidInputError(
                "machine_needed",
                f"task {task.id!r} has no assignment; say in machine_id where it runs",
            )
    earliest = time if report.started_at is None else report.started_at
    if earliest < workflow.arrival - _ANOTHER_EPOCH:
        raise InvalidInputError(
            "invalid_time",
            f"the time {earliest} is years before workflow {workflow.id!r} was submitted, at "
            f"{workflow.arrival}; use one clock for both",
        )
    if earliest > time:
        raise InvalidInputError(
            "invalid_time",
            f"task {report.task_id!r} has started_at {report.started_at}, after its end at {time}",
        )


def check_gpus(spec: TaskSpec, gpus: tuple[int, ...] | None) -> None:
    if gpus is not None and not len(gpus) == len({*gpus}) == spec.gpu_count:
        raise InvalidInputError(
            "invalid_resource",
            f"task {spec.id!r} needs {spec.gpu_count} of 'gpu'; "
            "list that many different indices in gpus, or leave it out",
        )


def seconds_before_cause(pool: Pool, report: Report, engine_offset: float) -> float:
    """Return by how much a task's report, as sent, is dated before its cause. It is usually 0."""
    workflow = pool.running.get(report.workflow_id or "")
    task = workflow.by_id.get(report.task_id or "") if workflow else None
    if workflow is None or task is None or task.outcome or report.time is None:
        return 0.0
    # A whole number may have been rounded down. So may a start, which can also come from a worker.
    end = report.time + (report.type == "task_started" or report.time % 1 == 0)
    start = end if report.started_at is None else min(end, report.started_at + 1)
    seconds = workflow.arrival - end
    is_first_attempt = max(task.voided_at, task.withdrawn_at) == -inf
    if (answer := task.assignment) and (
        report.assignment_id == answer.assignment_id
        or (report.assignment_id is None and is_first_attempt)
    ):
        seconds = max(seconds, answer.time - start)
    return max(0.0, seconds - engine_offset)


def interpret(pool: Pool, report: Report, time: float, engine: str | None = None) -> Verdict:
    """Return the event that a checked report amounts to, or why it is ignored.

    `time` is the report's own, or else the time of its receipt. `engine` sent it to `/dispatch`.
    """
    if report.type in ("machine_cordoned", "machine_uncordoned"):
        return _of_cordon(pool, report, time)
    # An earlier report of the same request can have made the pool drop either.
    workflow = pool.find(report.workflow_id or "")
    if report.workflow_id is None and (machine := pool.fleet.by_id.get(report.machine_id or "")):
        return _of_machine(machine, report, time)
    if workflow is None:
        return "repeat" if report.type == "machine_lost" else "stale"
    by_operator = workflow.engine not in (None, engine) and _is_an_order(workflow, report)
    if by_operator and report.still_running is None:
        # The engine has yet to stop the tasks, so their room is not free.
        report = structs.replace(report, still_running=True)
    if report.task_id is None:
        verdict = _of_workflow(workflow, report, time)
    else:
        verdict = _of_task(pool, workflow, workflow.task(report.task_id), report, time)
    if by_operator and isinstance(verdict, (events.WorkflowChanged, events.TaskStopped)):
        verdict.by_operator = True
    return verdict


def stops_in_a_finished_workflow(
    pool: Pool, report: Report, time: float, engine: str | None
) -> list[events.Event]:
    """Return the events that free the room which a finished workflow's cancelled tasks hold."""
    if report.type != "workflow_cancelled" or report.still_running is not False:
        return []
    workflow = pool.running.get(report.workflow_id or "")
    if workflow is None or workflow.status != "finished":
        return []
    by_operator = engine is None or engine != workflow.engine
    keys = sorted(task.key for task in workflow.on_machines)
    return [events.TaskStopped(time, *key, "cancelled", by_operator=by_operator) for key in keys]


def _is_an_order(workflow: Workflow, report: Report) -> bool:
    """Say whether it asks for a cancel, and is not an engine's word that a task has stopped."""
    if report.type == "task_cancelled":
        return report.assignment_id is None and workflow.ended != "cancelled"
    return report.type == "workflow_cancelled"


def _of_cordon(pool: Pool, report: Report, time: float) -> Verdict:
    machine_id, cordoned = report.machine_id or "", report.type == "machine_cordoned"
    machine = pool.fleet.by_id.get(machine_id) or pool.fleet.former.get(machine_id)
    if machine is None or (isinstance(machine, Machine) and time < machine.cordon_since):
        return "stale"
    if machine.cordoned == cordoned:
        return "repeat"
    return events.CordonChanged(time, machine_id, cordoned)


def _of_machine(machine: Machine, report: Report, time: float) -> Verdict:
    change = next(change for change, kind in MACHINE_REPORT_TYPES.items() if kind == report.type)
    if report.time is None:
        time = max(time, machine.state_since)
    if change == "draining":
        if time < machine.state_since or machine.state == "lost":
            return "stale"
    elif time < machine.cleared_at:
        return "stale"
    elif report.time == machine.cleared_at and (
        change == "restarted" or time < machine.state_since
    ):
        return "repeat"
    if change == machine.state:
        return "repeat"
    return events.MachineChanged(time, machine.id, change)


def _of_workflow(workflow: Workflow, report: Report, time: float) -> Verdict:
    if report.type == "workflow_closed":
        is_news = workflow.open or workflow.lapsed
        return events.WorkflowChanged(time, workflow.id, "closed") if is_news else "repeat"
    if workflow.status == "finished":
        return "stale"
    if report.type == "workflow_changed":
        return _of_amendment(workflow, report, time)
    if workflow.ended == "cancelled" and (report.still_running or not workflow.on_machines):
        return "repeat"
    return events.WorkflowChanged(time, workflow.id, "cancelled", bool(report.still_running))


def _of_amendment(workflow: Workflow, report: Report, time: float) -> Verdict:
    if workflow.status == "cancelled" or time < workflow.amended_at:
        return "stale"
    priority = workflow.priority if report.priority is None else report.priority
    deadline = workflow.deadline if report.deadline is UNSET else report.deadline
    if (priority, deadline) == (workflow.priority, workflow.deadline):
        return "repeat"
    return events.WorkflowAmended(time, workflow.id, priority, deadline)


def _of_task(pool: Pool, workflow: Workflow, task: Task, report: Report, time: float) -> Verdict:
    if report.assignment_id is None:
        if _is_of_an_earlier_attempt(task, report, time):
            return "stale"
        if report.time == task.voided_at and report.type in ("task_failed", "task_reset"):
            return "repeat"
    elif not task.assignment or report.assignment_id != task.assignment.assignment_id:
        return "stale"

    def stopped(reason: events.StopReason) -> events.TaskStopped:
        still_running = bool(report.still_running)
        return events.TaskStopped(time, *task.key, reason, report.machine_id, still_running)

    if report.type == "task_reset":
        if workflow.ended == "cancelled" or (task.outcome == "finished" and time < task.finish):
            return "stale"
        return stopped("reset") if task.placed or task.assignment or task.offer else "repeat"
    if task.outcome == "finished":
        return "repeat" if report.type == "task_finished" else "stale"
    if task.outcome == "cancelled":
        # However it ends, that frees the machine which it still holds.
        has_ended = report.type not in ("task_queued", "task_started") and not report.still_running
        if task.machine_id and has_ended:
            return stopped("cancelled")
        return "repeat" if report.type == "task_cancelled" else "stale"
    if report.type == "task_finished":
        where_and_when = (report.machine_id, report.started_at)
        return events.TaskFinished(time, *task.key, *where_and_when, run_time=report.run_time)
    if report.type == "task_cancelled":
        return stopped("cancelled")
    if report.type == "task_failed":
        is_news = task.placed or task.assignment or report.machine_id not in (None, *task.failed_on)
        return stopped("failed") if is_news else "repeat"
    return _of_start(pool, task, report, time)


def _is_of_an_earlier_attempt(task: Task, report: Report, time: float) -> bool:
    """Say whether a report without an assignment's id is stale, by its time and machine."""
    if time < task.voided_at:
        return True
    if report.type in ("task_cancelled", "task_reset"):
        return False
    # It may have finished just before its machine went, and that counts unless it runs again.
    if time < task.withdrawn_at and (task.machine_id or report.type != "task_finished"):
        return True
    if report.type != "task_failed" or task.machine_id is None:
        return False
    has_left = report.machine_id != task.machine_id and report.machine_id in task.failed_on
    return has_left or (task.start_reported and time < task.start)


def _of_start(pool: Pool, task: Task, report: Report, time: float) -> Verdict:
    assigned_to = task.assignment.machine_id if task.assignment else ""
    machine = pool.fleet.by_id.get(report.machine_id or task.machine_id or assigned_to)
    if machine is None or machine.state == "lost":
        return "stale"
    is_there = task.machine_id == machine.id
    if not is_there and time <= machine.cleared_at and task.key in machine.displaced:
        return "stale"
    started = report.type == "task_started"
    if is_there and (task.start_reported or not started) and report.gpus in (None, task.gpus):
        return "repeat"
    if (
        task.machine_id
        and task.start_reported
        and (time <= task.start or (is_there and not started))
    ):
        return "stale"
    return events.TaskSeen(time, *task.key, machine.id, started, report.gpus)
