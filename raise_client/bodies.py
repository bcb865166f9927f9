"""The types of requests and answers. They are plain dicts, with the HTTP API's own field names."""

from collections.abc import Mapping, Sequence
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
    "workflow_changed",
    "machine_draining",
    "machine_restarted",
    "machine_lost",
    "machine_cordoned",
    "machine_uncordoned",
]
WorkflowStatus = Literal["running", "finished", "cancelled", "abandoned"]
WorkflowOrder = Literal["newest", "oldest", "id", "priority", "deadline", "finish", "flowtime"]
# The seconds for which a read waits for a new forecast.
Wait = float | Literal["auto"]
Billing = Literal["held", "span"]
DeadlineStatus = Literal["on_track", "at_risk", "missed", "met"]


class Machine(TypedDict, total=False):
    id: Required[str]
    speed: float | None
    slots: int
    labels: Sequence[str]
    bandwidth: float | None
    available_until: float | None
    resources: Mapping[str, float]
    kind: str | None


class Input(TypedDict, total=False):
    size: Required[float]
    task_id: str
    machine_id: str
    id: str


class TaskDescription(TypedDict, total=False):
    workload: float | None
    type: str | None
    parents: Sequence[str]
    slots: int
    labels: Sequence[str]
    candidates: Sequence[str] | None
    inputs: Sequence[Input]
    resources: Mapping[str, float]
    size: float | None


class Task(TaskDescription):
    id: str


class Submission(TypedDict, total=False):
    id: Required[str]
    tasks: Required[Sequence[Task]]
    open: bool
    plan: Mapping[str, Any]
    owner: str | None
    priority: float
    deadline: float | None
    time: float


class Rental(TypedDict, total=False):
    id: Required[str]
    speed: Required[float]
    price_per_hour: Required[float]
    slots: int
    resources: Mapping[str, float]
    labels: Sequence[str]
    bandwidth: float | None


class Addition(TypedDict):
    workflow_id: str
    tasks: Sequence[Task]
    time: NotRequired[float]


class Offer(TypedDict, total=False):
    workflow_id: str
    task_id: Required[str]
    task: TaskDescription
    priority: float
    candidates: Sequence[str]
    inputs: Sequence[Input]
    size: float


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
    gpus: Sequence[int]
    priority: float
    deadline: float | None


class MachineState(Machine, total=False):
    draining: bool


class TaskState(Task, total=False):
    status: SyncedStatus
    machine_id: str | None
    started_at: float | None
    finished_at: float | None
    gpus: Sequence[int] | None


class WorkflowState(TypedDict, total=False):
    id: Required[str]
    tasks: Required[Sequence[TaskState]]
    open: bool
    owner: str | None
    priority: float
    deadline: float | None
    time: float


class MachineView(TypedDict):
    id: str
    state: Literal["active", "draining", "lost"]
    cordoned: bool
    kind: str | None
    speed: float | None
    estimated_speed: float
    observations: int
    slots: int
    busy_slots: int
    resources: dict[str, float]
    free_resources: dict[str, float]
    labels: list[str]
    bandwidth: float | None
    available_until: float | None
    queued: int
    free_at: float | None
    failures_in_a_row: int


class Machines(TypedDict):
    clock: Clock
    machines: list[MachineView]


class WaitingFor(TypedDict):
    reason: str
    detail: str


class TaskView(TypedDict):
    id: str
    workload: float | None
    estimated_workload: float
    workload_p50: float | None
    workload_p90: float | None
    type: str | None
    parents: list[str]
    slots: int
    resources: dict[str, float]
    size: float | None
    status: Literal["waiting", "ready", "assigned", "running", "finished", "cancelled"]
    waiting_for: WaitingFor | None
    assignment_id: str | None
    machine_id: str | None
    gpus: list[int]
    expected_finish: float | None
    forecast: dict[str, Any] | None
    finished_at: float | None
    failures: int
    history: list[dict[str, Any]]


class ListedWorkflow(TypedDict):
    id: str
    status: WorkflowStatus
    owner: str | None
    priority: float
    deadline: float | None
    engine: str | None
    submitted_at: float
    flowtime: float | None
    task_count: int
    tasks_left: int
    expected_finish: float | None
    finish_range: list[float] | None
    deadline_status: DeadlineStatus | None
    forecast: dict[str, Any] | None


class Workflows(TypedDict):
    workflows: list[ListedWorkflow]
    next: str | None
    now: float


class Workflow(ListedWorkflow):
    now: float
    open: bool
    lower_bound: float | None
    progress: dict[str, int]
    matching_tasks: int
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
    gpus: list[int]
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


class Dispatched(TypedDict):
    assignments: list[Assignment]
    cursor: int
    ask_again_by: float | None
    unplaceable: list[Unplaceable]
    place_again: list[TaskRef]
    cancel: list[TaskRef]
    ignored: list[IgnoredEvent]


class PoolSettings(TypedDict):
    pool: str
    clock: Clock | None
    shares: dict[str, float]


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


class PlannedTask(TypedDict):
    task_id: str
    machine_id: str
    start: float
    finish: float


class Plan(TypedDict):
    makespan: float
    cost: float
    method: str
    assignments: list[PlannedTask]


class PlanChoice(TypedDict):
    index: int
    met: bool
    over_deadline: float
    over_budget: float


class Plans(TypedDict):
    plans: list[Plan]
    choice: PlanChoice | None
    searches: list[dict[str, Any]]


class Attention(TypedDict):
    now: float
    counts: dict[str, int]
    problems: list[dict[str, Any]]


class Status(TypedDict):
    pool: str
    pools: list[str]
    store: str
    policy: str
    clock: Clock | None
    time: float
    machines: list[MachineView]
    resources: dict[str, dict[str, float]]
    owners: list[dict[str, Any]]
    tasks_waiting: int
    workflows: dict[str, int]
    assignments: int
    flowtime: dict[str, Any]
    estimates: list[dict[str, Any]]
    prediction: dict[str, Any]
    model: dict[str, Any] | None
    learner: dict[str, Any]
