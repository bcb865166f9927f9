"""The stored form of events: a journal entry is a JSON list of them, applied as one.
A large entry is that list in gzip.

An object holds its class's fields under their own names, less those that have their defaults. So
those names and defaults are the format: a test pins them, and a rename needs a mapping here.
"""

import gzip
import json
import zlib
from collections.abc import Container, Sequence
from dataclasses import MISSING, fields
from functools import cache
from typing import Any

import msgspec

from service.core import events
from service.core.dag import Dag
from service.core.forecast.estimates import WorkloadEstimates
from service.core.specs import Input, MachineSpec, TaskSpec

_TYPES: dict[str, type[events.Event]] = {
    "clock_adjusted": events.ClockAdjusted,
    "machines_declared": events.MachinesDeclared,
    "machine_changed": events.MachineChanged,
    "workflow_submitted": events.WorkflowSubmitted,
    "tasks_added": events.TasksAdded,
    "workflow_changed": events.WorkflowChanged,
    "task_assigned": events.TaskAssigned,
    "task_deferred": events.TaskDeferred,
    "task_revised": events.TaskRevised,
    "task_seen": events.TaskSeen,
    "task_finished": events.TaskFinished,
    "task_stopped": events.TaskStopped,
}
_LARGEST_PLAIN, _LEVEL, _GZIP = 2**18, 3, b"\x1f\x8b"
_NAMES = {kind: name for name, kind in _TYPES.items()}


def encode_entry(entry: Sequence[events.Event]) -> bytes:
    objects = [{"type": _NAMES[type(event)], **plain_fields(event)} for event in entry]
    text = _ENCODER.encode(objects).encode()
    # A store takes about 10 ms a megabyte, and the pool's other requests wait for that.
    return text if len(text) <= _LARGEST_PLAIN else gzip.compress(text, _LEVEL, mtime=0)


def format_needed(entry: Sequence[events.Event], former_machines: Container[str] = ()) -> int:
    """The first version of the store's format whose readers can apply all of these events."""
    for event in entry:
        if (
            isinstance(event, events.ClockAdjusted)
            or (isinstance(event, events.WorkflowSubmitted) and event.estimates)
            or (
                isinstance(event, events.TaskFinished | events.TaskStopped)
                and event.machine_id in former_machines
            )
        ):
            return 2
    return 1


def decode_entry(entry: bytes) -> list[events.Event]:
    """A damaged one raises ValueError."""
    try:
        text = gzip.decompress(entry) if entry.startswith(_GZIP) else entry
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"its gzip is damaged: {error}") from error
    # The hook lets other threads have a turn in the midst of a large one.
    stored = json.loads(text, object_hook=None if text is entry else lambda each: each)
    return [_event(each) for each in stored]


def plain_size(entry: bytes) -> int:
    """The length of its JSON, with which gzip ends."""
    return int.from_bytes(entry[-4:], "little") if entry.startswith(_GZIP) else len(entry)


def plain_fields(value: Any) -> dict[str, Any]:
    """A dataclass's fields that differ from their defaults, with a DAG as its `tasks`."""
    plain = {}
    for name, default in _defaults(value.__class__):
        field = getattr(value, name)
        if name == "dag":
            plain["tasks"] = field.specs
        elif default is MISSING or field != default:
            plain[name] = field
    return plain


_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=plain_fields)


def machine_spec(stored: dict[str, Any]) -> MachineSpec:
    return MachineSpec(**_tuples(stored))


def task_spec(stored: dict[str, Any]) -> TaskSpec:
    return TaskSpec(**_with_inputs(stored))


@cache
def _defaults(kind: Any) -> list[tuple[str, Any]]:
    if issubclass(kind, msgspec.Struct):
        return [
            (f.name, MISSING if f.required else f.default) for f in msgspec.structs.fields(kind)
        ]
    return [(field.name, field.default) for field in fields(kind) if field.compare]


def _event(stored: dict[str, Any]) -> events.Event:
    kind = _TYPES[stored.pop("type")]
    if "machines" in stored:
        stored["machines"] = tuple(map(machine_spec, stored["machines"]))
    if "estimates" in stored:
        frozen = stored["estimates"]
        rows = (tuple(map(tuple, frozen[name])) for name in ("types", "overall"))
        stored["estimates"] = WorkloadEstimates(frozen["revision"], *rows)
    if "tasks" in stored:
        specs = [task_spec(each) for each in stored.pop("tasks")]
        earlier = {parent for spec in specs for parent in spec.parents}
        stored["dag"] = Dag(specs, earlier if kind is events.TasksAdded else ())
    return kind(**(_with_inputs(stored) if kind is events.TaskRevised else stored))


def _with_inputs(stored: dict[str, Any]) -> dict[str, Any]:
    return _tuples({**stored, "inputs": [Input(**each) for each in stored.get("inputs", ())]})


def _tuples(stored: dict[str, Any]) -> dict[str, Any]:
    return {
        name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()
    }
