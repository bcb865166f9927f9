"""The types of requests and answers. They are plain dicts, with the HTTP API's own field names."""

from collections.abc import Sequence
from typing import Any, Literal, NotRequired, Required, TypedDict

Clock = Literal["wall", "virtual"]
SyncedStatus = Literal["pending", "assigned", "running", "finished", "cancelled"]
EventType = Literal[
    "task_queued",
    "task_started",
    "task_finished",
    "task_failed",
    "task_cancelled",
    "task_reset",
    "workflow_closed",
    "workflow_cancelled",
    "machine_draining",
    "machine_restarted",
    "machine_lost",
]


class Machine(TypedDict, total=False):
    id: Required[str]
    speed: float | None
    slots: int
    labels: Sequence[str]
    bandwidth: float | None
    available_until: float | None


class Input(TypedDict, total=False):
    size: Required[float]
    task_id: str
    machine_id: str


class TaskDescription(TypedDict, total=False):
    workload: float | None
    type: str | None
    parents: Sequence[str]
    slots: int
    labels: Sequence[str]
    candidates: Sequence[str] | None
    inputs: Sequence[Input]


class Task(TaskDescription):
    id: str


class Offer(TypedDict, total=False):
    workflow_id: str
    task_id: Required[str]
    task: TaskDescription
    priority: float
    candidates: Sequence[str]
    inputs: Sequence[Input]


class Event(TypedDict, total=False):
    type: Required[EventType]
    time: float
    workflow_id: str
    task_id: str
    assignment_id: str
    machine_id: str
    started_at: float
    run_time: float
    still_running: bool


class MachineState(Machine, total=False):
    draining: bool


class TaskState(Task, total=False):
    status: SyncedStatus
    machine_id: str | None
    started_at: float | None
    finished_at: float | None


class WorkflowState(TypedDict, total=False):
    id: Required[str]
    tasks: Required[Sequence[TaskState]]
    open: bool
    time: float


class MachineView(TypedDict):
    id: str
    state: Literal["active", "draining", "lost"]
    speed: float | None
    estimated_speed: float
    observations: int
    slots: int
    busy_slots: int
    labels: list[str]
    bandwidth: float | None
    available_until: float | None
    queued: int
    free_at: float | None
    failures_in_a_row: int


class Machines(TypedDict):
    clock: Clock
    machines: list[MachineView]


class TaskView(TypedDict):
    id: str
    workload: float | None
    estimated_workload: float
    type: str | None
    parents: list[str]
    status: Literal["waiting", "ready", "assigned", "running", "finished", "cancelled"]
    assignment_id: str | None
    machine_id: str | None
    expected_finish: float | None
    finished_at: float | None
    failures: int


class Workflow(TypedDict):
    id: str
    status: Literal["running", "finished", "cancelled", "abandoned"]
    open: bool
    submitted_at: float
    flowtime: float | None
    lower_bound: float | None
    tasks: list[TaskView]


class AddedTasks(TypedDict):
    workflow_id: str
    tasks: list[TaskView]


class TaskRef(TypedDict):
    workflow_id: str
    task_id: str


class Assignment(TaskRef):
    assignment_id: str
    machine_id: str
    expected_start: float
    expected_finish: float
    policy: str
    model_version: int | None
    explanation: NotRequired[dict[str, Any]]


class Deferred(TaskRef):
    offer_again_by: float


class Unplaceable(TaskRef):
    code: str
    reasons: dict[str, int]
    detail: str


class Batch(TypedDict):
    assignments: list[Assignment]
    deferred: list[Deferred]
    unplaceable: list[Unplaceable]


class AppliedEvent(TypedDict):
    index: int
    type: EventType
    workflow_id: NotRequired[str]
    task_id: NotRequired[str]
    machine_id: NotRequired[str]


class IgnoredEvent(AppliedEvent):
    reason: Literal["repeat", "stale"]


class Receipt(TypedDict):
    applied: list[AppliedEvent]
    ignored: list[IgnoredEvent]
    place_again: list[TaskRef]


class Synced(TypedDict):
    changes: int
    ready: list[TaskRef]


class Deleted(TypedDict):
    deleted: bool


class Gain(TypedDict):
    workflows: int
    tasks: int
    observed: float
    predicted: float
    predicted_eft: float
    lower_bound: float
    ratio: float | None


class Status(TypedDict):
    pool: str
    pools: list[str]
    store: str
    policy: str
    clock: Clock | None
    time: float
    machines: list[MachineView]
    workflows: dict[str, int]
    assignments: int
    flowtime: dict[str, Any]
    estimates: list[dict[str, Any]]
    model: dict[str, Any] | None
    learner: dict[str, Any]
