"""The bodies of requests and answers."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from service.core.commands import IgnoredReason
from service.core.dag import MAX_WORKLOAD
from service.core.events import Clock
from service.core.workflow import TaskStatus
from service.settings import LearnerMode

DEFAULT_POOL = "default"

Id = Annotated[str, Field(min_length=1, max_length=4096)]
Time = Annotated[
    float,
    Field(ge=0, le=1e15, description="Seconds: Unix time, or the caller's own in a virtual pool."),
]


class _Request(BaseModel):
    # A typo must never become a silent default, nor `true` a speed of 1.
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class MachineIn(_Request):
    id: Id
    speed: float = Field(gt=0, description="Workload done in a second.")


class MachinesIn(_Request):
    machines: list[MachineIn]
    clock: Clock | None = Field(None, description="Fixed by the pool's first request: `wall`.")


class TaskIn(_Request):
    id: Id
    workload: float | None = Field(None, ge=0, le=MAX_WORKLOAD)
    type: Id | None = None
    parents: list[Id] | None = None


class WorkflowIn(_Request):
    id: Id
    tasks: list[TaskIn]
    time: Time | None = None


class AssignIn(_Request):
    workflow_id: Id
    task_id: Id
    time: Time | None = None


class EventIn(_Request):
    type: Literal["task_finished"]
    workflow_id: Id
    task_id: Id
    assignment_id: Id | None = None
    time: Time | None = None


class EventsIn(_Request):
    events: list[EventIn]


class Error(BaseModel):
    code: str
    detail: str


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class MachineOut(BaseModel):
    id: str
    speed: float
    queued: int = Field(description="Unfinished tasks assigned to it, the running one included.")
    free_at: float | None = Field(description="When its queue should end. Null while idle.")


class MachinesOut(BaseModel):
    clock: Clock
    machines: list[MachineOut]


class TaskOut(BaseModel):
    id: str
    workload: float | None
    type: str | None
    parents: list[str]
    status: TaskStatus
    assignment_id: str | None
    machine_id: str | None
    expected_finish: float | None = Field(description="As now expected, while it is assigned.")
    finished_at: float | None


class WorkflowOut(BaseModel):
    id: str
    status: Literal["running", "finished"]
    submitted_at: float
    flowtime: float | None
    lower_bound: float | None = Field(description="Its longest path at the fastest speed.")
    tasks: list[TaskOut]


class AssignmentOut(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    assignment_id: str
    workflow_id: str
    task_id: str
    machine_id: str
    expected_start: float
    expected_finish: float
    policy: str = Field(description="`raise` when the ensemble decided, or the rule that did.")
    model_version: int | None


class AppliedEvent(BaseModel):
    index: int = Field(description="The event's position in the request.")
    type: str
    workflow_id: str
    task_id: str


class IgnoredEvent(AppliedEvent):
    reason: IgnoredReason


class EventsOut(BaseModel):
    applied: list[AppliedEvent]
    ignored: list[IgnoredEvent]


class WorkflowCounts(BaseModel):
    running: int
    finished: int


class FlowtimeStatus(BaseModel):
    """Over every workflow that the pool has finished."""

    count: int
    mean: float | None
    mean_lower_bound: float | None


class ModelStatus(BaseModel):
    version: int
    features: str
    actors: int


class LearnerStatus(BaseModel):
    mode: LearnerMode
    running: bool = Field(description="Whether this server's own learner has started.")
    window: int | None
    windows: int
    last_window: dict[str, float]


class StatusOut(BaseModel):
    pool: str
    pools: list[str]
    store: str
    policy: str
    clock: Clock | None
    time: float = Field(description="The latest time that the pool has been told of.")
    machines: list[MachineOut]
    workflows: WorkflowCounts
    assignments: int
    flowtime: FlowtimeStatus
    model: ModelStatus | None
    learner: LearnerStatus
