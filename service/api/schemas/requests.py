"""The bodies of requests, and their conversion to the core's types."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from service.api.schemas.events import EventIn
from service.api.schemas.fields import (
    Amounts,
    GpuIndices,
    Id,
    Items,
    Name,
    Seconds,
    Slots,
    StrictBody,
    Time,
)
from service.core.commands import Submission, refuse_duplicates
from service.core.dag import Dag
from service.core.errors import InvalidInputError
from service.core.events import Clock
from service.core.limits import MAX_TASKS
from service.core.specs import MAX_WORKLOAD, Input, MachineSpec, TaskSpec
from service.scheduling.requests.asks import Ask
from service.scheduling.requests.calls import Addition, Call
from service.scheduling.requests.syncing import EngineState, WorkflowState
from service.scheduling.requests.task_states import SyncedStatus, TaskState

MAX_WAIT_SECONDS = 300


class MachineIn(StrictBody):
    id: Id
    speed: float | None = Field(None, gt=0, description="Workload that one slot does in a second.")
    slots: Slots = Field(1, description="Usually its cores.")
    labels: Items[Id] | None = Field(None, description="What it offers, for tasks to require.")
    bandwidth: float | None = Field(
        None, gt=0, description="Bytes a second. A transfer goes at the slower end's rate."
    )
    available_until: Time | None = Field(
        None, description="It gets no task that is expected to finish later."
    )
    resources: Amounts
    kind: Id | None = Field(None, description="Machines of one kind are alike.")

    def spec(self) -> MachineSpec:
        labels = tuple(sorted({*(self.labels or ())}))
        return MachineSpec(
            self.id,
            self.speed,
            self.slots,
            labels,
            self.bandwidth,
            self.available_until,
            self.resources,
            self.kind,
        )


class MachinesIn(StrictBody):
    machines: Items[MachineIn]
    clock: Clock | None = Field(None, description="Fixed by the pool's first request: `wall`.")
    time: Time | None = None


class StoredInputIn(StrictBody):
    size: float = Field(ge=0, le=1e18, description="Bytes.")
    machine_id: Id | None = Field(None, description="Where it is, if no parent writes it.")
    id: Id | None = Field(
        None, description="The file's name: in the workflow with a `task_id`, or else in the pool."
    )


class InputIn(StoredInputIn):
    task_id: Id | None = Field(None, description="The parent that writes it.")


class TaskDescription(StrictBody):
    workload: float | None = Field(
        None, ge=0, le=MAX_WORKLOAD, description="A hint: its seconds at speed 1."
    )
    type: Id | None = Field(None, description="Workloads are learned for each type.")
    parents: Items[Id] | None = Field(None, description="The ids of the tasks that it follows.")
    slots: Slots = Field(1, description="How many it holds while it runs.")
    labels: Items[Id] | None = Field(None, description="A machine must have all of them.")
    candidates: Items[Id] | None = Field(
        None, min_length=1, description="The only machines allowed."
    )
    inputs: Items[InputIn] | None = Field(
        None, description="Fetching those that are elsewhere counts in the task's time."
    )
    resources: Amounts
    size: float | None = Field(
        None,
        ge=0,
        le=1e18,
        description="What its run time grows with. The default is the sum of its inputs.",
    )

    def spec_for(self, task_id: str) -> TaskSpec:
        return TaskSpec(
            task_id,
            self.workload,
            self.type,
            tuple(self.parents or ()),
            self.slots,
            tuple(self.labels or ()),
            None if self.candidates is None else tuple(self.candidates),
            tuple(Input(i.size, i.task_id, i.machine_id, i.id) for i in self.inputs or ()),
            self.resources,
            self.size,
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


class _WorkflowTerms(StrictBody):
    id: Id
    owner: Name | None = Field(None, description="A team or user. Owners share the pool by weight.")
    priority: float = Field(0.0, description="Higher goes first among its owner's work.")
    deadline: Time | None = None


class WorkflowIn(_WorkflowTerms):
    tasks: Items[TaskIn]
    open: bool = Field(False, description="It takes more tasks, until it is closed.")
    plan: ChosenPlanIn | None = None
    time: Time | None = None

    def submission(self) -> Submission:
        dag = Dag(task.spec() for task in self.tasks)
        plan = self.plan.machines() if self.plan else None
        return Submission(
            self.id, dag, self.open, plan, self.time, self.owner, self.priority, self.deadline
        )


class TasksIn(StrictBody):
    workflow_id: Id
    tasks: Items[TaskIn]
    time: Time | None = None

    def addition(self) -> Addition:
        return Addition(self.workflow_id, [task.spec() for task in self.tasks], self.time)


class AskIn(StrictBody):
    workflow_id: Id | None = Field(None, description="Without it, a described task stands alone.")
    task_id: Id
    task: TaskDescription | None = Field(None, description="For a task that was not submitted.")

    def spec(self) -> TaskSpec | None:
        return self.task.spec_for(self.task_id) if self.task else None

    def ask(self, owner: str | None = None) -> Ask:
        return Ask(self.workflow_id, self.task_id, self.spec(), owner=owner)


class AssignIn(AskIn):
    time: Time | None = None
    explain: bool = Field(False, description="Add an `explanation`. A repeated answer has none.")


class OfferIn(AskIn):
    priority: float = Field(
        0.0, description="Higher goes first, after shares and the workflow's priority."
    )
    candidates: Items[Id] | None = Field(None, min_length=1, description="Replaces the declared.")
    inputs: Items[StoredInputIn] | None = Field(None, description="Replaces the declared.")
    size: float | None = Field(None, ge=0, le=1e18, description="Replaces the declared.")

    def ask(self, owner: str | None = None) -> Ask:
        candidates = None if self.candidates is None else tuple(self.candidates)
        inputs = None
        if self.inputs is not None:
            inputs = tuple(Input(i.size, None, i.machine_id, i.id) for i in self.inputs)
        revised = candidates, inputs, self.size
        return Ask(self.workflow_id, self.task_id, self.spec(), self.priority, *revised, owner)


class BatchIn(StrictBody):
    tasks: Items[OfferIn]
    defer: bool = Field(False, description="Leave unplaced the tasks that would only queue.")
    lookahead: Seconds = Field(0.0, description="With `defer`, also place what starts this soon.")
    time: Time | None = None
    explain: bool = False


class EventsIn(StrictBody):
    events: Items[EventIn]
    time: Time | None = Field(None, description="When it was sent. It tells skew from delay.")


class DispatchIn(StrictBody):
    """The five lists are applied in their order, all or nothing."""

    engine: Name | None = Field(None, description="Only this engine hears of its workflows' tasks.")
    after: int | None = Field(
        None,
        ge=0,
        description="The `cursor` of the last answer that the engine acted on. "
        "Without it, all that stands is listed.",
    )
    clock: Clock | None = Field(None, description="Fixed by the pool's first request: `wall`.")
    machines: Items[MachineIn] | None = None
    workflows: Items[WorkflowIn] | None = None
    tasks: Items[TasksIn] | None = None
    events: Items[EventIn] | None = None
    ready: Items[OfferIn] | None = Field(None, description="They wait in the service until placed.")
    lookahead: Seconds = Field(
        0.0,
        description="For workers with a queue: also place what starts this soon. A task with GPUs "
        "never comes early, and one of unknown run time only where nothing else is queued.",
    )
    wait: float = Field(
        0.0, ge=0, le=MAX_WAIT_SECONDS, description="Seconds to stay open with nothing to return."
    )
    explain: bool = False
    time: Time | None = None

    def call(self, owner: str | None = None) -> Call:
        return Call(
            engine=self.engine or "",
            after=self.after,
            clock=self.clock,
            machines=[machine.spec() for machine in self.machines or ()],
            workflows=[workflow.submission() for workflow in self.workflows or ()],
            tasks=[each.addition() for each in self.tasks or ()],
            events=[event.report() for event in self.events or ()],
            ready=[offer.ask(owner) for offer in self.ready or ()],
            lookahead=self.lookahead,
            explain=self.explain,
            time=self.time,
        )


class PoolIn(StrictBody):
    shares: dict[Name, Annotated[float, Field(ge=1e-6, le=1e6)]] = Field(
        description="Each owner's weight. It replaces all earlier ones. An owner not listed has 1."
    )


class MachineStateIn(MachineIn):
    draining: bool = False


class TaskStateIn(TaskIn):
    status: SyncedStatus = "pending"
    machine_id: Id | None = None
    started_at: Time | None = None
    finished_at: Time | None = None
    gpus: GpuIndices | None = None

    def state(self) -> TaskState:
        gpus = None if self.gpus is None else tuple(sorted(self.gpus))
        return TaskState(
            self.spec(), self.status, self.machine_id, self.started_at, self.finished_at, gpus
        )


class WorkflowStateIn(_WorkflowTerms):
    tasks: Items[TaskStateIn]
    open: bool = False
    time: Time | None = Field(None, description="When it was submitted.")

    def state(self) -> WorkflowState:
        tasks = [task.state() for task in self.tasks]
        return WorkflowState(
            self.id, tasks, self.open, self.time, self.owner, self.priority, self.deadline
        )


class SyncIn(StrictBody):
    engine: Name | None = Field(None, description="Other engines' workflows are left as they are.")
    machines: Items[MachineStateIn] | None = Field(None, description="Required without `engine`.")
    workflows: Items[WorkflowStateIn]
    clock: Clock | None = None
    time: Time | None = None

    @model_validator(mode="after")
    def _has_machines_or_engine(self) -> Self:
        if self.machines is None and self.engine is None:
            raise InvalidInputError(
                "invalid_request",
                "machines: Field required; list them, or give engine to leave them as they are",
            )
        return self

    def state(self, owner: str | None = None) -> EngineState:
        return EngineState(
            machines=None if self.machines is None else [each.spec() for each in self.machines],
            draining={machine.id for machine in self.machines or () if machine.draining},
            workflows=[workflow.state() for workflow in self.workflows],
            engine=self.engine,
            owner=owner,
        )


class ModelIn(StrictBody):
    version: int = Field(ge=1)
