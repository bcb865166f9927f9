"""The stored records of events and specs.

A record's field names and defaults are the format. A record has the fields of its core type in the
same order, and is converted by position, so renaming a field in the core changes nothing stored.
"""

from typing import Any

from msgspec import Struct, structs

from service.core import events
from service.core.dag import Dag
from service.core.specs import Input, MachineSpec, TaskSpec

_NO_PRIORITY = 0.0


class Record(Struct, gc=False, omit_defaults=True, forbid_unknown_fields=True):
    """Stored as a JSON object. A field that has its default may be left out."""


class InputRecord(Record):
    size: float
    task_id: str | None = None
    machine_id: str | None = None
    id: str | None = None


class TaskSpecRecord(Record):
    id: str
    workload: float | None = None
    type: str | None = None
    parents: tuple[str, ...] = ()
    slots: int = 1
    labels: tuple[str, ...] = ()
    candidates: tuple[str, ...] | None = None
    inputs: tuple[InputRecord, ...] = ()
    resources: tuple[tuple[str, float], ...] = ()
    size: float | None = None


class MachineSpecRecord(Record):
    id: str
    speed: float | None = None
    slots: int = 1
    labels: tuple[str, ...] = ()
    bandwidth: float | None = None
    available_until: float | None = None
    resources: tuple[tuple[str, float], ...] = ()
    kind: str | None = None


class WorkloadsRecord(Record):
    revision: int
    types: tuple[tuple[str | None, bool, float], ...]
    overall: tuple[tuple[bool, float], ...]
    curves: tuple[tuple[str | None, bool, float, events.CurveFields], ...] = ()


class ClockAdjustedRecord(Record, tag="clock_adjusted"):
    engine_offset: float
    service_offset: float
    arrival_shift: float = 0.0


class MachinesDeclaredRecord(Record, tag="machines_declared"):
    clock: events.Clock
    machines: tuple[MachineSpecRecord, ...]
    time: float = 0.0


class MachineChangedRecord(Record, tag="machine_changed"):
    time: float
    machine_id: str
    change: events.MachineChange


class CordonChangedRecord(Record, tag="cordon_changed"):
    time: float
    machine_id: str
    cordoned: bool


class SharesSetRecord(Record, tag="shares_set"):
    weights: dict[str, float]


class RunTimesTaughtRecord(Record, tag="run_times_taught"):
    tasks: tuple[tuple[str, float, float | None, str | None], ...]


class EngineHeardRecord(Record, tag="engine_heard"):
    time: float
    engine: str


class CancelsConfirmedRecord(Record, tag="cancels_confirmed"):
    tasks: tuple[tuple[str, str], ...]


class _AboutWorkflow(Record):
    time: float
    workflow_id: str


class WorkflowSubmittedRecord(_AboutWorkflow, tag="workflow_submitted"):
    tasks: tuple[TaskSpecRecord, ...]
    open: bool = False
    plan: dict[str, str] | None = None
    estimates: WorkloadsRecord | None = None
    owner: str | None = None
    priority: float = _NO_PRIORITY
    deadline: float | None = None
    engine: str | None = None

    def __post_init__(self) -> None:
        # msgspec leaves out only the very object that is the default, and not an equal float.
        # Readers of the formats before 3 refuse an entry that has this field.
        self.priority = self.priority or _NO_PRIORITY


class TasksAddedRecord(_AboutWorkflow, tag="tasks_added"):
    tasks: tuple[TaskSpecRecord, ...]


class WorkflowChangedRecord(_AboutWorkflow, tag="workflow_changed"):
    change: events.WorkflowChange
    still_running: bool = False
    by_operator: bool = False


class WorkflowAmendedRecord(_AboutWorkflow, tag="workflow_amended"):
    priority: float
    deadline: float | None


class TasksOfferedRecord(_AboutWorkflow, tag="tasks_offered"):
    engine: str
    task_ids: tuple[str, ...]
    priority: float = 0.0


class TaskAssignedRecord(Record, tag="task_assigned"):
    time: float
    assignment_id: str
    workflow_id: str
    task_id: str
    machine_id: str
    expected_start: float
    expected_finish: float
    policy: str
    model_version: int | None
    gpus: tuple[int, ...] = ()
    dispatched: bool = False


class _AboutTask(_AboutWorkflow):
    task_id: str


class TaskDeferredRecord(_AboutTask, tag="task_deferred"):
    deadline: float


class TaskRevisedRecord(_AboutTask, tag="task_revised"):
    candidates: tuple[str, ...] | None = None
    inputs: tuple[InputRecord, ...] = ()
    size: float | None = None


class TaskSeenRecord(_AboutTask, tag="task_seen"):
    machine_id: str
    started: bool = True
    gpus: tuple[int, ...] | None = None


class TaskFinishedRecord(_AboutTask, tag="task_finished"):
    machine_id: str | None = None
    started_at: float | None = None
    timed: bool = True
    run_time: float | None = None


class TaskStoppedRecord(_AboutTask, tag="task_stopped"):
    reason: events.StopReason
    machine_id: str | None = None
    still_running: bool = False
    by_operator: bool = False


RECORD_TYPES: dict[type, type[Record]] = {
    Input: InputRecord,
    TaskSpec: TaskSpecRecord,
    MachineSpec: MachineSpecRecord,
    events.WorkloadEstimates: WorkloadsRecord,
    events.ClockAdjusted: ClockAdjustedRecord,
    events.MachinesDeclared: MachinesDeclaredRecord,
    events.MachineChanged: MachineChangedRecord,
    events.CordonChanged: CordonChangedRecord,
    events.SharesSet: SharesSetRecord,
    events.RunTimesTaught: RunTimesTaughtRecord,
    events.EngineHeard: EngineHeardRecord,
    events.CancelsConfirmed: CancelsConfirmedRecord,
    events.WorkflowSubmitted: WorkflowSubmittedRecord,
    events.TasksAdded: TasksAddedRecord,
    events.WorkflowChanged: WorkflowChangedRecord,
    events.WorkflowAmended: WorkflowAmendedRecord,
    events.TasksOffered: TasksOfferedRecord,
    events.TaskAssigned: TaskAssignedRecord,
    events.TaskDeferred: TaskDeferredRecord,
    events.TaskRevised: TaskRevisedRecord,
    events.TaskSeen: TaskSeenRecord,
    events.TaskFinished: TaskFinishedRecord,
    events.TaskStopped: TaskStoppedRecord,
}
_CORE_TYPES: dict[type, type] = {record: core for core, record in RECORD_TYPES.items()}
_PLAIN_TYPES = {str, float, int, bool, type(None)}


def to_record(value: Struct) -> Any:
    """Convert an event or a spec to its record. A DAG becomes its tasks."""
    return _converted(value, RECORD_TYPES)


def from_record(record: Record) -> Any:
    return _converted(record, _CORE_TYPES)


def _converted(value: Struct, types: dict[type, Any]) -> Any:
    fields = list(structs.astuple(value))
    for place, field in enumerate(fields):
        if type(field) in _PLAIN_TYPES:
            continue
        if type(field) is Dag:
            field = field.specs
        if type(field) in types:
            fields[place] = _converted(field, types)
        elif type(field) is tuple and field and type(field[0]) in types:
            fields[place] = tuple([_converted(item, types) for item in field])
    return types[type(value)](*fields)
