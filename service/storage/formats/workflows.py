"""The stored form of one workflow: what was declared and what has happened, as deflated JSON."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import astuple
from functools import cache
from math import inf
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import structs

from service.core.archive import Packed, Summary, summary_of
from service.core.dag import Dag
from service.core.events import TaskAssigned
from service.core.forecast.paths import Sweep
from service.core.forecast.run_times.runs import Run
from service.core.task import HistoryEntry, Offer, Prediction, Task, TaskOutcome
from service.core.workflow import Workflow, WorkflowStatus
from service.storage.formats.records import (
    Record,
    TaskSpecRecord,
    from_record,
    to_record,
)
from service.storage.formats.versions import workflow_version

_Record = TypeVar("_Record", bound=Record)
_fields_of = cache(structs.fields)


class SnapshotRecord(Record, forbid_unknown_fields=False):
    """A field may be added to one of these, with a default, and older releases pass over it."""


class TaskRecord(SnapshotRecord):
    declared: TaskSpecRecord
    revised: TaskSpecRecord | None = None
    # Where these are None, they are the task's hint, and the workflow's arrival.
    workload: float | None = None
    guess: float | None = None
    release: float | None = None
    machine: str | None = None
    queued_at: float = 0.0
    transfer_seconds: float = 0.0
    start: float = 0.0
    finish: float = 0.0
    start_reported: bool = False
    outcome: TaskOutcome | None = None
    # Time, id, machine, expected start and finish, policy, and model version.
    assignment: tuple[float, str, str, float, float, str, int | None] | None = None
    voided_at: float = -inf
    withdrawn_at: float = -inf
    failed_on: tuple[str, ...] = ()
    ran_on: str | None = None
    measured_workload: float | None = None
    defer_deadline: float | None = None
    # Its path and work after, and its parents and children in order. They are stored only while
    # the workflow's paths lag behind its graph, and otherwise follow from the workloads.
    paths: tuple[float, float, tuple[int, ...], tuple[int, ...]] | None = None
    gpus: tuple[int, ...] = ()
    offer: Offer | None = None
    # The rest of `assignment`.
    assigned_gpus: tuple[int, ...] = ()
    dispatched: bool = False
    # Only where it does not follow from the task's own size.
    log_size: float | None = None
    size_is_inherited: bool = False
    residual: float | None = None
    speedup: float = 1.0
    predicted: Prediction | None = None
    blames_machine: bool = False
    offered_at: float | None = None
    past: tuple[HistoryEntry, ...] = ()


class RunRecord(SnapshotRecord):
    """The fields of `Run`, in its order."""

    finished: int = 0
    count: int = 0
    value: float = 0.0
    sized: int = 0
    size: float = 0.0
    bend: float = 0.0
    running: int = 0
    raised_by: float = 0.0
    surprised_at: float = -inf
    outliers: int = 0
    shown: float = 0.0
    variance: float | None = None


class WorkflowRecord(SnapshotRecord):
    id: str
    arrival: float
    last_finish: float
    open: bool
    lapsed: bool
    plan: dict[str, str] | None
    ended: Literal["cancelled", "abandoned"] | None
    quiet_until: float
    counted: tuple[float, float] | None
    cancelled_tasks: int
    tasks: list[TaskRecord]
    # How many of them it was submitted with.
    first_tasks: int
    # The next seven are of `WorkflowPaths`. `order` is `parents_first`, once the graph has grown.
    measured_with: int | None
    changes: int
    critical_path: float | None = None
    # Total, unplaced and unfinished.
    work: tuple[float, float, float] | None = None
    sweep: tuple[int, int, int | None, float] | None = None
    order: list[int] | None = None
    unplaced_extras: dict[str, float] | None = None
    owner: str | None = None
    priority: float = 0.0
    deadline: float | None = None
    amended_at: float = -inf
    engine: str | None = None
    # Of `WorkflowRuns`. A run comes after its type, and whether its tasks have hints.
    runs: tuple[tuple[str | None, bool, RunRecord], ...] = ()
    runs_revision: int = 0
    runs_changes: int = 0
    runs_as_of: int = 0


class _EndingRecord(SnapshotRecord):
    """The part of a `WorkflowRecord` that says how the workflow ended."""

    arrival: float
    last_finish: float
    ended: Literal["cancelled", "abandoned"] | None
    cancelled_tasks: int


def deflate(record: Record) -> bytes:
    # `json` writes and reads the infinities in a snapshot, which msgspec's own JSON does not.
    text = json.dumps(record, separators=(",", ":"), default=_changed_fields)
    return zlib.compress(text.encode(), 1)


def inflate(data: bytes, record_type: type[_Record]) -> _Record:
    return msgspec.convert(json.loads(zlib.decompress(data)), record_type)


def _changed_fields(record: Record) -> dict[str, Any]:
    """Return the fields that differ from their defaults. msgspec would keep an equal float."""
    fields = zip(_fields_of(type(record)), structs.astuple(record), strict=True)
    return {field.name: value for field, value in fields if value != field.default}


def pack_workflow(workflow: Workflow) -> Packed:
    paths, has_grown = workflow.paths, len(workflow.first_dag) < len(workflow.tasks)
    lags, runs = paths.measured_with is None or paths.sweep is not None, workflow.runs
    record = WorkflowRecord(
        id=workflow.id,
        arrival=workflow.arrival,
        last_finish=workflow.last_finish,
        open=workflow.open,
        lapsed=workflow.lapsed,
        plan=workflow.plan,
        ended=workflow.ended,
        quiet_until=workflow.quiet_until,
        counted=workflow.counted,
        cancelled_tasks=workflow.cancelled_tasks,
        tasks=[_task_record(task, workflow.arrival, lags) for task in workflow.tasks],
        first_tasks=len(workflow.first_dag),
        measured_with=paths.measured_with,
        changes=paths.changes,
        critical_path=paths.critical_path,
        work=(paths.total_work, paths.unplaced_work, paths.unfinished_work),
        sweep=astuple(paths.sweep) if paths.sweep else None,
        order=[task.position for task in paths.parents_first] if has_grown else None,
        unplaced_extras=paths.unplaced_extras,
        owner=workflow.owner,
        priority=workflow.priority,
        deadline=workflow.deadline,
        amended_at=workflow.amended_at,
        engine=workflow.engine,
        runs=tuple((*key, RunRecord(*structs.astuple(run))) for key, run in runs.by_type.items()),
        runs_revision=runs.revision,
        runs_changes=runs.changes,
        runs_as_of=runs.as_of,
    )
    version, summary = workflow_version(workflow), summary_of(workflow)
    return Packed(len(workflow.tasks), deflate(record), version, summary)


def read_summary(packed: Packed) -> Summary:
    """Work out an ended workflow's summary, for a snapshot from before summaries and owners."""
    try:
        # This skips the tasks, which are nearly all of the text.
        record = msgspec.json.decode(zlib.decompress(packed.data), type=_EndingRecord)
    except msgspec.DecodeError:  # It has an infinity.
        record = inflate(packed.data, _EndingRecord)
    is_cancelled = record.cancelled_tasks == packed.task_count
    status: WorkflowStatus = record.ended or ("cancelled" if is_cancelled else "finished")
    flowtime = record.last_finish - record.arrival if status == "finished" else None
    return Summary(None, status, record.arrival, 0.0, None, flowtime, None)


def unpack_workflow(packed: Packed) -> Workflow:
    return inflate_workflow(packed.data)


def inflate_workflow(data: bytes) -> Workflow:
    """Rebuild a workflow. The caller must put its tasks on their machines and in the line."""
    record = inflate(data, WorkflowRecord)
    specs = [from_record(row.declared) for row in record.tasks]
    workloads = _StoredWorkloads({row.declared.id: row.workload for row in record.tasks})
    workflow = Workflow(record.id, Dag(specs), record.arrival, record.open, workloads)
    if record.first_tasks < len(specs):
        workflow.first_dag = Dag(specs[: record.first_tasks])
    for task, row in zip(workflow.tasks, record.tasks, strict=True):
        _restore_task(task, row)
        workflow.update_counts(task)
    workflow.last_finish, workflow.quiet_until = record.last_finish, record.quiet_until
    workflow.lapsed, workflow.ended, workflow.plan = record.lapsed, record.ended, record.plan
    workflow.counted, workflow.cancelled_tasks = record.counted, record.cancelled_tasks
    workflow.owner, workflow.engine = record.owner, record.engine
    workflow.priority, workflow.deadline = record.priority, record.deadline
    workflow.amended_at = record.amended_at
    paths, runs = workflow.paths, workflow.runs
    runs.by_type = {(name, hinted): Run(*structs.astuple(row)) for name, hinted, row in record.runs}
    runs.revision, runs.changes = record.runs_revision, record.runs_changes
    runs.as_of = record.runs_as_of
    paths.measured_with, paths.changes = record.measured_with, record.changes
    paths.sweep = Sweep(*record.sweep) if record.sweep else None
    if record.critical_path is not None:
        paths.critical_path = record.critical_path
    if record.work:
        paths.total_work, paths.unplaced_work, paths.unfinished_work = record.work
    if record.unplaced_extras is not None:
        paths.unplaced_extras = record.unplaced_extras
    if record.order:
        paths.parents_first = [workflow.tasks[position] for position in record.order]
    if record.tasks[0].paths:
        for task, row in zip(workflow.tasks, record.tasks, strict=True):
            assert row.paths
            task.path_after, task.work_after, task.parents, task.children = row.paths
        paths.sort_by_stored_paths()
    return workflow


class _StoredWorkloads:
    """Gives each task the workload that it had, which may lag behind the pool's estimates."""

    revision = 0

    def __init__(self, workloads: Mapping[str, float | None]) -> None:
        self._workloads = workloads

    def workload(self, task: Task) -> float:
        workload = self._workloads[task.id]
        return task.guess if workload is None else workload


def _task_record(task: Task, arrival: float, lags: bool) -> TaskRecord:
    hint, answer = task.spec.workload, task.assignment
    return TaskRecord(
        declared=to_record(task.declared),
        revised=None if task.spec is task.declared else to_record(task.spec),
        workload=None if task.workload == hint else task.workload,
        guess=None if task.guess == hint else task.guess,
        release=None if task.parents_finish_at == arrival else task.parents_finish_at,
        machine=task.machine_id,
        queued_at=task.queued_at,
        transfer_seconds=task.transfer_seconds,
        start=task.start,
        finish=task.finish,
        start_reported=task.start_reported,
        outcome=task.outcome,
        assignment=_assignment_row(answer) if answer else None,
        voided_at=task.voided_at,
        withdrawn_at=task.withdrawn_at,
        failed_on=task.failed_on,
        ran_on=task.ran_on,
        measured_workload=task.measured_workload,
        defer_deadline=task.defer_deadline,
        paths=(task.path_after, task.work_after, (*task.parents,), (*task.children,))
        if lags
        else None,
        gpus=task.gpus,
        offer=task.offer,
        assigned_gpus=answer.gpus if answer else (),
        dispatched=answer.dispatched if answer else False,
        log_size=None if task.log_size == task.spec.log_size else task.log_size,
        size_is_inherited=task.size_is_inherited,
        residual=task.residual,
        speedup=task.speedup,
        predicted=task.predicted,
        blames_machine=task.blames_machine,
        offered_at=task.offered_at,
        past=task.past,
    )


def _assignment_row(answer: TaskAssigned) -> tuple[float, str, str, float, float, str, int | None]:
    where_and_when = answer.machine_id, answer.expected_start, answer.expected_finish
    return answer.time, answer.assignment_id, *where_and_when, answer.policy, answer.model_version


def _restore_task(task: Task, row: TaskRecord) -> None:
    if row.revised:
        task.spec = from_record(row.revised)
    if row.guess is not None:
        task.guess = row.guess
    if row.release is not None:
        task.parents_finish_at = row.release
    if row.assignment:
        time, assignment_id, *rest = row.assignment
        answer: list[Any] = [time, assignment_id, *task.key, *rest]
        answer += row.assigned_gpus, row.dispatched
        task.assignment = TaskAssigned(*answer)
    task.machine_id, task.queued_at = row.machine, row.queued_at
    task.start, task.finish, task.start_reported = row.start, row.finish, row.start_reported
    task.voided_at, task.withdrawn_at = row.voided_at, row.withdrawn_at
    task.outcome, task.failed_on, task.ran_on = row.outcome, row.failed_on, row.ran_on
    task.transfer_seconds, task.measured_workload = row.transfer_seconds, row.measured_workload
    task.defer_deadline, task.gpus, task.offer = row.defer_deadline, row.gpus, row.offer
    task.log_size = task.spec.log_size if row.log_size is None else row.log_size
    task.speedup, task.predicted = row.speedup, row.predicted
    task.blames_machine, task.offered_at, task.past = row.blames_machine, row.offered_at, row.past
    task.size_is_inherited, task.residual = row.size_is_inherited, row.residual
