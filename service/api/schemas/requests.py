"""The bodies of requests, and their conversion to the core's types."""

from typing import Annotated, Any, Literal, TypeVar

from fastapi import Query
from pydantic import BaseModel, ConfigDict, Field, model_validator

from service.core.commands import refuse_duplicates
from service.core.errors import InvalidInputError
from service.core.events import Clock
from service.core.limits import MAX_EDGES, MAX_MACHINES, MAX_TASKS, require_at_most
from service.core.reports import Report
from service.core.specs import MAX_SLOTS, MAX_WORKLOAD, Input, MachineSpec, TaskSpec
from service.scheduling.requests.asks import Ask
from service.scheduling.requests.syncing import EngineState, WorkflowState
from service.scheduling.requests.task_states import SyncedStatus, TaskState

_MAX_FIELDS = 64

_Item = TypeVar("_Item")
# Validation stops at the first wrong item. An error for each of a million would take gigabytes.
Items = Annotated[list[_Item], Field(fail_fast=True)]
Id = Annotated[str, Field(min_length=1, max_length=4096)]
Time = Annotated[
    float,
    Field(ge=0, le=1e15, description="Seconds: Unix time, or the caller's own in a virtual pool."),
]
Seconds = Annotated[float, Field(ge=0, le=1e15)]
Slots = Annotated[int, Field(ge=1, le=MAX_SLOTS)]
PoolName = Annotated[
    str,
    Query(min_length=1, max_length=256, description="A set of machines with its own state."),
]


class StrictBody(BaseModel):
    # A typo must never become a silent default, nor `true` a speed of 1.
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _has_few_fields(cls, body: Any) -> Any:
        if isinstance(body, dict) and len(body) > _MAX_FIELDS:
            raise InvalidInputError(
                "invalid_request",
                f"an object has {len(body):,} fields, most of them unknown; see /docs",
            )
        return body


class MachineIn(StrictBody):
    id: Id
    speed: float | None = Field(None, gt=0, description="Workload that one slot does in a second.")
    slots: Slots = 1
    labels: Items[Id] | None = None
    bandwidth: float | None = Field(None, gt=0, description="Bytes a second.")
    available_until: Time | None = None

    def spec(self) -> MachineSpec:
        labels = tuple(sorted({*(self.labels or ())}))
        return MachineSpec(
            self.id, self.speed, self.slots, labels, self.bandwidth, self.available_until
        )


class MachinesIn(StrictBody):
    machines: Items[MachineIn]
    clock: Clock | None = Field(None, description="Fixed by the pool's first request: `wall`.")
    time: Time | None = None


class StoredInputIn(StrictBody):
    size: float = Field(ge=0, le=1e18, description="Bytes.")
    machine_id: Id | None = Field(None, description="Where it is, if no parent writes it.")


class InputIn(StoredInputIn):
    task_id: Id | None = Field(None, description="The parent that writes it.")


class TaskDescription(StrictBody):
    workload: float | None = Field(None, ge=0, le=MAX_WORKLOAD)
    type: Id | None = Field(None, description="Workloads are learned for each type.")
    parents: Items[Id] | None = None
    slots: Slots = 1
    labels: Items[Id] | None = Field(None, description="A machine must have all of them.")
    candidates: Items[Id] | None = Field(
        None, min_length=1, description="The only machines allowed."
    )
    inputs: Items[InputIn] | None = None

    def spec_for(self, task_id: str) -> TaskSpec:
        return TaskSpec(
            task_id,
            self.workload,
            self.type,
            tuple(self.parents or ()),
            self.slots,
            tuple(self.labels or ()),
            None if self.candidates is None else tuple(self.candidates),
            tuple(Input(i.size, i.task_id, i.machine_id) for i in self.inputs or ()),
        )


class TaskIn(TaskDescription):
    id: Id

    def spec(self) -> TaskSpec:
        return self.spec_for(self.id)


class PlannedTaskIn(StrictBody):
    task_id: Id
    machine_id: Id
    start: float | None = None
    finish: float | None = None


class ChosenPlanIn(StrictBody):
    """One of the plans that /plan gives. Only its machines count."""

    assignments: Items[PlannedTaskIn] = Field(max_length=MAX_TASKS)
    makespan: float | None = None
    cost: float | None = None
    method: Id | None = None

    def machines(self) -> dict[str, str]:
        refuse_duplicates((each.task_id for each in self.assignments), "task")
        return {each.task_id: each.machine_id for each in self.assignments}


class WorkflowIn(StrictBody):
    id: Id
    tasks: Items[TaskIn]
    open: bool = Field(False, description="It takes more tasks, until it is closed.")
    plan: ChosenPlanIn | None = None
    time: Time | None = None


class TasksIn(StrictBody):
    workflow_id: Id
    tasks: Items[TaskIn]
    time: Time | None = None


class AskIn(StrictBody):
    workflow_id: Id | None = Field(None, description="Without it, a described task stands alone.")
    task_id: Id
    task: TaskDescription | None = Field(None, description="For a task that was not submitted.")

    def spec(self) -> TaskSpec | None:
        return self.task.spec_for(self.task_id) if self.task else None

    def ask(self) -> Ask:
        return Ask(self.workflow_id, self.task_id, self.spec())


class AssignIn(AskIn):
    time: Time | None = None
    explain: bool = False


class OfferIn(AskIn):
    priority: float = Field(0, description="Higher ones choose their machines first.")
    candidates: Items[Id] | None = Field(None, min_length=1, description="Replaces the declared.")
    inputs: Items[StoredInputIn] | None = Field(None, description="Replaces the declared.")

    def ask(self) -> Ask:
        candidates = None if self.candidates is None else tuple(self.candidates)
        inputs = None
        if self.inputs is not None:
            inputs = tuple(Input(each.size, None, each.machine_id) for each in self.inputs)
        return Ask(self.workflow_id, self.task_id, self.spec(), self.priority, candidates, inputs)


class BatchIn(StrictBody):
    tasks: Items[OfferIn]
    defer: bool = Field(False, description="Leave unplaced the tasks that would only queue.")
    lookahead: Seconds = Field(0, description="With `defer`, also place what starts this soon.")
    time: Time | None = None
    explain: bool = False


class _Event(StrictBody):
    time: Time | None = None

    def report(self) -> Report:
        return Report(**self.__dict__)


class _TaskEvent(_Event):
    workflow_id: Id
    task_id: Id
    assignment_id: Id | None = None
    machine_id: Id | None = Field(None, description="Where it really ran.")


class TaskQueuedIn(_TaskEvent):
    type: Literal["task_queued"]
    machine_id: Id = Field(description="Where the engine has put it.")


class TaskStartedIn(_TaskEvent):
    type: Literal["task_started"]


class TaskEndedIn(_TaskEvent):
    type: Literal["task_finished", "task_failed"]
    started_at: Time | None = None
    run_time: Seconds | None = Field(None, description="Without fetching its inputs.")


class TaskCancelledIn(_TaskEvent):
    type: Literal["task_cancelled"]
    still_running: bool = Field(False, description="It holds its machine until its next event.")


class TaskResetIn(_TaskEvent):
    type: Literal["task_reset"]


class WorkflowClosedIn(_Event):
    type: Literal["workflow_closed"]
    workflow_id: Id


class WorkflowCancelledIn(_Event):
    type: Literal["workflow_cancelled"]
    workflow_id: Id
    still_running: bool = Field(False, description="Running tasks hold their machines meanwhile.")


class MachineEventIn(_Event):
    type: Literal["machine_draining", "machine_lost"]
    machine_id: Id


class MachineRestartedIn(_Event):
    type: Literal["machine_restarted"]
    machine_id: Id
    time: Time = Field(
        description="Required, since nothing else tells a repeat from a new restart."
    )


EventIn = Annotated[
    TaskQueuedIn
    | TaskStartedIn
    | TaskEndedIn
    | TaskCancelledIn
    | TaskResetIn
    | WorkflowClosedIn
    | WorkflowCancelledIn
    | MachineEventIn
    | MachineRestartedIn,
    Field(discriminator="type"),
]


class EventsIn(StrictBody):
    events: Items[EventIn]
    time: Time | None = Field(None, description="When it was sent. It tells skew from delay.")


class MachineStateIn(MachineIn):
    draining: bool = False


class TaskStateIn(TaskIn):
    status: SyncedStatus = "pending"
    machine_id: Id | None = None
    started_at: Time | None = None
    finished_at: Time | None = None

    def state(self) -> TaskState:
        return TaskState(
            self.spec(), self.status, self.machine_id, self.started_at, self.finished_at
        )


class WorkflowStateIn(StrictBody):
    id: Id
    tasks: Items[TaskStateIn]
    open: bool = False
    time: Time | None = Field(None, description="When it was submitted.")


class SyncIn(StrictBody):
    machines: Items[MachineStateIn]
    workflows: Items[WorkflowStateIn]
    clock: Clock | None = None
    time: Time | None = None

    def state(self) -> EngineState:
        return EngineState(
            machines=[machine.spec() for machine in self.machines],
            draining={machine.id for machine in self.machines if machine.draining},
            workflows=[
                WorkflowState(w.id, [task.state() for task in w.tasks], w.open, w.time)
                for w in self.workflows
            ],
        )


class ModelIn(StrictBody):
    version: int = Field(ge=1)


def check_counts(body: Any) -> Any:
    """Refuse a parsed body that lists too many things, before its slow validation. Return it."""
    workflows, machines = _listed(body, "workflows"), _listed(body, "machines")
    tasks = [task for holder in (body, *workflows) for task in _listed(holder, "tasks")]
    advice = "send fewer at a time"
    for what, count, limit in (
        ("machines", len(machines), MAX_MACHINES),
        ("events", len(_listed(body, "events")), MAX_TASKS),
        ("tasks", max(len(tasks), len(workflows)), MAX_TASKS),
    ):
        require_at_most(count, limit, f"{what} in one request", advice)
    inline = (ask.get("task") for ask in (body, *tasks) if isinstance(ask, dict))
    holders = [*tasks, *filter(None, inline), *machines]
    for name in ("parents", "inputs", "labels", "candidates"):
        count = sum(len(_listed(holder, name)) for holder in holders)
        require_at_most(count, MAX_EDGES, f"{name} in one request", advice)
    return body


def _listed(holder: Any, name: str) -> list[Any]:
    items = holder.get(name) if isinstance(holder, dict) else None
    return items if isinstance(items, list) else []
