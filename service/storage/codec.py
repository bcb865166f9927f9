"""The stored form of events: a journal entry is a JSON list of them, applied as one.

The names here are the format. They do not follow renames in the code.
"""

import json
from collections.abc import Sequence
from typing import Any

from service.core.dag import Dag, TaskSpec
from service.core.events import (
    Event,
    MachinesDeclared,
    MachineSpec,
    TaskAssigned,
    TaskFinished,
    WorkflowSubmitted,
)


def encode_entry(events: Sequence[Event]) -> bytes:
    fields = [_to_json(event) for event in events]
    return json.dumps(fields, separators=(",", ":"), allow_nan=False).encode()


def decode_entry(entry: bytes) -> list[Event]:
    return [_from_json(fields) for fields in json.loads(entry)]


def _to_json(event: Event) -> dict[str, Any]:
    match event:
        case MachinesDeclared():
            machines = [{"id": m.id, "speed": m.speed} for m in event.machines]
            return {"type": "machines_declared", "clock": event.clock, "machines": machines}
        case WorkflowSubmitted():
            return {
                "type": "workflow_submitted",
                "time": event.time,
                "workflow_id": event.workflow_id,
                "tasks": [
                    {"id": s.id, "workload": s.workload, "type": s.type, "parents": s.parents}
                    for s in event.dag.specs
                ],
            }
        case TaskAssigned():
            return {
                "type": "task_assigned",
                "time": event.time,
                "assignment_id": event.assignment_id,
                "workflow_id": event.workflow_id,
                "task_id": event.task_id,
                "machine_id": event.machine_id,
                "expected_start": event.expected_start,
                "expected_finish": event.expected_finish,
                "policy": event.policy,
                "model_version": event.model_version,
            }
        case TaskFinished():
            return {
                "type": "task_finished",
                "time": event.time,
                "workflow_id": event.workflow_id,
                "task_id": event.task_id,
            }


def _from_json(fields: dict[str, Any]) -> Event:
    match fields.pop("type"):
        case "machines_declared":
            machines = tuple(MachineSpec(m["id"], m["speed"]) for m in fields["machines"])
            return MachinesDeclared(fields["clock"], machines)
        case "workflow_submitted":
            dag = Dag(
                TaskSpec(task["id"], task["workload"], task["type"], tuple(task["parents"]))
                for task in fields["tasks"]
            )
            return WorkflowSubmitted(fields["time"], fields["workflow_id"], dag)
        case "task_assigned":
            return TaskAssigned(**fields)
        case "task_finished":
            return TaskFinished(**fields)
        case unknown:
            raise ValueError(f"unknown event type {unknown!r}")
