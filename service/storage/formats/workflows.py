"""The stored form of one workflow: what was declared and what has happened, not what follows.

The names in the tables below are the format, and tests/storage/fixtures pins them. A value that
equals its class's default is left out.
"""

import json
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import astuple, fields
from typing import Any

from msgspec import structs

from service.core.archive import Packed
from service.core.dag import Dag
from service.core.events import TaskAssigned
from service.core.fleet import Fleet
from service.core.forecast.estimates import Estimates
from service.core.specs import TaskSpec
from service.core.task import Task
from service.core.workflow import Sweep, Workflow
from service.storage.formats.journal import plain_fields, task_spec

Saved = dict[str, Any]

_WORKFLOW = (
    *("last_finish", "open", "lapsed", "ended", "quiet_until", "cancelled_tasks"),
    *("critical_path", "_measured_with", "_changes"),
)
_TASK = (
    *("queued_at", "start", "finish", "transfer_seconds", "start_reported", "outcome"),
    *("voided_at", "withdrawn_at", "measured_workload", "defer_deadline", "ran_on"),
)
_TASK_DEFAULTS = {f.name: f.default for f in fields(Task) if f.name in (*_TASK, "failed_on")}
_ASSIGNMENT = (
    *("time", "assignment_id", "machine_id", "expected_start", "expected_finish"),
    *("policy", "model_version"),
)


def attributes(thing: object, names: Iterable[str]) -> Saved:
    return {name.lstrip("_"): getattr(thing, name) for name in names}


def set_attributes(thing: object, names: Iterable[str], saved: Saved) -> None:
    for name in names:
        if name.lstrip("_") in saved:
            setattr(thing, name, saved[name.lstrip("_")])


def deflate(saved: Saved) -> bytes:
    return zlib.compress(json.dumps(saved, separators=(",", ":"), default=plain_fields).encode(), 1)


def inflate(data: bytes) -> Saved:
    return dict(json.loads(zlib.decompress(data)))


class _SavedEstimates(Estimates):
    """Gives each task the workload that it had, which may lag behind the pool's estimates."""

    def __init__(self, workloads: Mapping[str, float]) -> None:
        super().__init__()
        self._workloads = workloads

    def workload(self, spec: TaskSpec, guess: float) -> float:
        return self._workloads[spec.id]


class WorkflowPacker:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def pack(self, workflow: Workflow) -> Packed:
        saved = {
            **attributes(workflow, ("id", "arrival", "counted", "plan", *_WORKFLOW)),
            "first_tasks": len(workflow.first_dag),
            "tasks": [_saved_task(task) for task in workflow.tasks],
        }
        # How far a large one has been measured again, in an order that depends on how it grew.
        if workflow.sweep:
            saved["sweep"] = astuple(workflow.sweep)
        if len(workflow.first_dag) < len(workflow.tasks):
            saved["order"] = [task.position for task in workflow.parents_first]
        return Packed(len(workflow.tasks), deflate(saved))

    def unpack(self, packed: Packed) -> Workflow:
        """Its tasks know their machines. Putting them in the queues is for the caller."""
        saved = inflate(packed.data)
        specs = [task_spec(row["declared"]) for row in saved["tasks"]]
        rows = {spec.id: row for spec, row in zip(specs, saved["tasks"], strict=True)}
        estimates = _SavedEstimates({s.id: rows[s.id].get("workload", s.workload) for s in specs})
        workflow = Workflow(saved["id"], Dag(specs), saved["arrival"], saved["open"], estimates)
        if saved["first_tasks"] < len(specs):
            workflow.first_dag = Dag(specs[: saved["first_tasks"]])
        for task in workflow.tasks:
            self._restore(task, rows[task.id])
            workflow.settle(task, self._fleet.fastest)
        for task in workflow.tasks:
            task.release = rows[task.id].get("release", workflow.arrival)
        set_attributes(workflow, ("plan", *_WORKFLOW), saved)
        workflow.counted = saved["counted"] and tuple(saved["counted"])
        workflow.sweep = Sweep(*saved["sweep"]) if "sweep" in saved else None
        if "order" in saved:
            workflow.parents_first = [workflow.tasks[position] for position in saved["order"]]
        workflow.horizon.forget()
        return workflow

    def _restore(self, task: Task, row: Saved) -> None:
        set_attributes(task, (*_TASK, "guess"), row)
        task.failed_on = tuple(row.get("failed_on", ()))
        task.machine = self._fleet.by_id[row["machine"]] if "machine" in row else None
        if "revised" in row:
            revised = task_spec(row["revised"])
            task.spec = structs.replace(
                task.spec, candidates=revised.candidates, inputs=revised.inputs
            )
        if "assignment" in row:
            answer = dict(zip(_ASSIGNMENT, row["assignment"], strict=True))
            task.assignment = TaskAssigned(workflow_id=task.workflow.id, task_id=task.id, **answer)


def _saved_task(task: Task) -> Saved:
    row: Saved = {"declared": task.declared}
    for name, default in _TASK_DEFAULTS.items():
        if (value := getattr(task, name)) != default:
            row[name] = value
    for name, usual in (
        ("workload", task.spec.workload),
        ("guess", task.spec.workload),
        ("release", task.workflow.arrival),
    ):
        if (value := getattr(task, name)) != usual:
            row[name] = value
    if task.machine:
        row["machine"] = task.machine.id
    if task.spec is not task.declared:
        row["revised"] = task.spec
    if task.assignment:
        row["assignment"] = [getattr(task.assignment, name) for name in _ASSIGNMENT]
    return row
