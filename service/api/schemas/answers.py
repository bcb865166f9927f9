"""The bodies of answers."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from service.core.events import Clock
from service.core.machines import MachineState
from service.core.reports import IgnoredReason
from service.core.task import HistoryEvent, TaskStatus
from service.core.workflow import WorkflowStatus
from service.models.records import Verdict
from service.scheduling.filters import Reason
from service.scheduling.waiting_for import WaitingReason
from service.settings import LearnerMode

DeadlineStatus = Literal["on_track", "at_risk", "missed", "met"]


def _is_none(value: object) -> bool:
    return value is None


class Error(BaseModel):
    code: str
    detail: str
    reasons: dict[Reason, int] | None = Field(None, description="With `no_machine_fits` only.")


# The answers that any route can give, for /docs.
ERRORS: dict[int | str, dict[str, Any]] = {
    307: {"model": Error, "description": "Another replica serves this pool."},
    "4XX": {"model": Error, "description": "Refused, and nothing has changed."},
    503: {"model": Error, "description": "The store is down. Send it again."},
}


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class DeletedOut(BaseModel):
    deleted: bool = Field(description="False if there was no such pool.")


class MachineOut(BaseModel):
    id: str
    state: MachineState
    cordoned: bool = Field(description="Whether an operator has closed it to new work.")
    kind: str | None
    speed: float | None = Field(description="As declared.")
    estimated_speed: float = Field(description="What scheduling uses.")
    observations: int
    slots: int
    busy_slots: int
    resources: dict[str, float] = Field(description="As declared.")
    free_resources: dict[str, float] = Field(description="What its running tasks leave.")
    labels: list[str]
    bandwidth: float | None
    available_until: float | None
    queued: int = Field(description="Tasks that hold it or wait for it.")
    free_at: float | None = Field(description="When its queue should end. Null while idle.")
    failures_in_a_row: int


class MachinesOut(BaseModel):
    clock: Clock
    machines: list[MachineOut]


class WaitingForOut(BaseModel):
    """Why a task has not started.

    - `parent`: a parent has not finished.
    - `engine`: its engine has yet to offer it, or to call.
    - `unplaceable`: no machine could have it.
    - `resource`: no machine has room.
    - `owner`: another owner gets the room first.
    - `reservation`: the free room is kept for a task ahead of it.
    - `machine`: it is queued on a machine, or waits for one that suits it better than a free one.
    """

    reason: WaitingReason
    detail: str = Field(description="It names the parent, resource, machine or owner.")


class ExpectedRunOut(BaseModel):
    start: float
    finish: float
    machine_id: str


class HistoryEntryOut(BaseModel):
    time: float
    event: HistoryEvent
    machine_id: str | None


class TaskOut(BaseModel):
    id: str
    workload: float | None
    estimated_workload: float = Field(description="The mean.")
    workload_p50: float | None = Field(description="Null if it is unknown, or has ended.")
    workload_p90: float | None = Field(description="The cautious estimate.")
    type: str | None
    parents: list[str]
    slots: int
    resources: dict[str, float]
    size: float | None = Field(description="As declared, or as given when it was ready.")
    status: TaskStatus
    waiting_for: WaitingForOut | None = Field(description="Null once it has started or ended.")
    assignment_id: str | None
    machine_id: str | None = Field(description="Where it is queued, runs or ran.")
    gpus: tuple[int, ...] = Field(description="The devices that it has on that machine now.")
    expected_finish: float | None = Field(description="As now expected, while it has a machine.")
    forecast: ExpectedRunOut | None = Field(description="Its run in the latest simulation.")
    finished_at: float | None
    failures: int
    history: list[HistoryEntryOut] = Field(description="Oldest first, earlier attempts included.")


class ForecastOut(BaseModel):
    """Where an expected finish comes from.

    A simulation takes every engine to answer at once, and no task to fail. It has an open
    workflow's tasks so far. A workflow whose engine is silent goes last, and the room that it holds
    is taken to come free. A pool with over 5,000 unfinished tasks gets one run in place of three,
    and a range that is scaled from it. A pool with over 250,000 is not simulated.

    `critical_path` ignores other workflows, so it is too early in a busy pool. The answer to a
    submission always has it.
    """

    method: Literal["simulation", "critical_path"] = Field(
        description="`critical_path` is a rough estimate, until a simulation has the workflow."
    )
    as_of: float
    outdated: bool = Field(description="The machines, shares or its own terms have changed since.")
    unknown_run_times: int | None = Field(description="Tasks whose run times are only guessed.")


class ListedWorkflow(BaseModel):
    id: str
    status: WorkflowStatus
    owner: str | None
    priority: float
    deadline: float | None
    engine: str | None = Field(description='Its engine in `/dispatch`. One without a name is "".')
    submitted_at: float
    flowtime: float | None
    task_count: int
    tasks_left: int = Field(0, description="Of a running workflow: those that have not ended.")
    expected_finish: float | None = Field(
        None, description="Null once it has ended, and while a task can have no machine."
    )
    finish_range: tuple[float, float] | None = Field(None, description="The earliest and latest.")
    deadline_status: DeadlineStatus | None = Field(
        description="`at_risk` if the range ends after the deadline, the workflow cannot finish, "
        "or its engine has stopped calling while it has tasks in the line."
    )
    forecast: ForecastOut | None = Field(None, description="Where `expected_finish` comes from.")


class WorkflowsOut(BaseModel):
    workflows: list[ListedWorkflow]
    next: str | None = Field(description="Send it as `?next=` for the next page. Null on the last.")
    now: float = Field(description="The time on the pool's clock.")


class ProgressOut(BaseModel):
    """Numbers of tasks. One that is presumed to have started counts as running."""

    finished: int
    cancelled: int
    running: int
    not_started: int
    stopping: int = Field(description="Cancelled tasks that still hold a machine.")


class WorkflowOut(ListedWorkflow):
    now: float = Field(description="The time on the pool's clock.")
    open: bool
    lower_bound: float | None = Field(description="Its longest path at the fastest speed.")
    progress: ProgressOut
    matching_tasks: int = Field(description="How many tasks pass the filters, on all pages.")
    tasks: list[TaskOut]


class TasksOut(BaseModel):
    workflow_id: str
    tasks: list[TaskOut] = Field(description="Those of the request.")


class TaskRef(BaseModel):
    workflow_id: str
    task_id: str


class CandidateOut(BaseModel):
    machine_id: str
    expected_start: float
    expected_finish: float
    votes: int | None = Field(description="Null for a machine that the actors did not score.")
    free: dict[str, float] = Field(description="What it had free of each thing in `needs`.")


class TieBreakOut(BaseModel):
    critics: str
    mean_ranks: dict[str, float] = Field(description="By machine. The lowest wins.")


class Explanation(BaseModel):
    """Why a task got its machine.

    Most reasons in `ruled_out` name a requirement. The others are preferences:
    - `no_room`: the machine is full or reserved, and the task starts elsewhere now.
    - `failed_this_task`: it has failed this task more often than another machine that fits.
    - `fails_this_type`: it, or its kind, keeps failing tasks of this type.
    - `keeps_failing`: it has failed three different tasks in a row.
    - `trial_elsewhere`: the task goes to another machine, to test an estimate.
    """

    estimated_workload: float
    needs: dict[str, float] = Field(description="The task's slots and resources.")
    candidates: list[CandidateOut] = Field(description="Earliest finish first.")
    ruled_out: dict[str, Reason]
    votes: list[str] = Field(description="Each actor's machine.")
    tie_break: TieBreakOut | None


class AssignmentOut(BaseModel):
    assignment_id: str
    workflow_id: str
    task_id: str
    machine_id: str
    expected_start: float
    expected_finish: float
    policy: str = Field(
        description="`raise` when the ensemble decided, `plan` for a planned machine, or else the "
        "rule or policy that did: `rule` in `/dispatch`, `defer` in a deferring batch, or `eft`."
    )
    model_version: int | None
    gpus: tuple[int, ...] = Field(description="The indices of the devices to use.")
    explanation: Explanation | None = Field(None, exclude_if=_is_none)


class DeferredOut(TaskRef):
    offer_again_by: float = Field(description="Offer it at the next completion, or by this time.")


class UnplaceableOut(TaskRef):
    """A task that no machine could have. In `/dispatch` it stays in the line until one can.

    A task that has ended, or runs elsewhere, is listed too, and does not join the line.
    """

    code: str = Field(description="What `/assign` would have been refused with.")
    reasons: dict[Reason, int]
    detail: str


class BatchOut(BaseModel):
    assignments: list[AssignmentOut] = Field(description="In the order in which to queue them.")
    deferred: list[DeferredOut]
    unplaceable: list[UnplaceableOut]


class AppliedEvent(BaseModel):
    index: int = Field(description="The event's position in the request.")
    type: str
    workflow_id: str | None = Field(exclude_if=_is_none)
    task_id: str | None = Field(exclude_if=_is_none)
    machine_id: str | None = Field(exclude_if=_is_none)


class IgnoredEvent(AppliedEvent):
    reason: IgnoredReason


class EventsOut(BaseModel):
    applied: list[AppliedEvent]
    ignored: list[IgnoredEvent]
    place_again: list[TaskRef] = Field(description="The tasks of a lost or restarted machine.")


class DispatchOut(BaseModel):
    assignments: list[AssignmentOut] = Field(description="Start each now, unless it has started.")
    cursor: int = Field(description="Send it as `after`, once you have acted on this answer.")
    ask_again_by: float | None = Field(description="When time alone could change the answer.")
    unplaceable: list[UnplaceableOut] = Field(description="Of the tasks that this call offered.")
    place_again: list[TaskRef] = Field(description="Offer these again.")
    cancel: list[TaskRef] = Field(description="An operator has cancelled these. Stop them.")
    ignored: list[IgnoredEvent] = Field(description="This call's events that changed nothing.")


class PoolOut(BaseModel):
    pool: str
    clock: Clock | None
    shares: dict[str, float] = Field(description="An owner that is not listed has 1.")


class SyncOut(BaseModel):
    changes: int
    ready: list[TaskRef] = Field(description="The tasks that are ready and have no machine.")


class WorkflowCounts(BaseModel):
    running: int
    finished: int


class ResourceUse(BaseModel):
    capacity: float
    used: float = Field(description="By running tasks.")


class OwnerOut(BaseModel):
    owner: str | None = Field(description="Null for the workflows that have none.")
    weight: float
    share: float = Field(description="The largest part of any resource that its tasks hold.")
    running_workflows: int


class FlowtimeStatus(BaseModel):
    """Over every workflow that the pool has finished."""

    count: int
    mean: float | None
    mean_lower_bound: float | None


class GainOut(BaseModel):
    """Mean flowtimes of the latest finished workflows."""

    workflows: int
    tasks: int
    observed: float
    predicted: float = Field(description="Had the pool's policy placed their tasks.")
    predicted_eft: float
    lower_bound: float
    ratio: float | None = Field(description="Predicted over observed. Below 1 is a gain.")


class TypeEstimateOut(BaseModel):
    type: str | None
    observations: int
    hint_factor: float | None = Field(description="The real workload over the hint.")
    workload: float | None = Field(description="The mean, of a task without a hint or a size.")
    workload_p50: float | None
    workload_p90: float | None
    size_exponent: float | None = Field(description="1 if the workload is in proportion to size.")
    speedups: dict[str, float] = Field(description="By `kind NAME`, or else by `machine ID`.")
    avoids: list[str] = Field(description="Where it keeps failing, named in the same way.")


class TypeErrorOut(BaseModel):
    type: str | None
    hinted: bool = Field(description="Whether these are its tasks that have a workload.")
    tasks: int
    error_factor: float
    outran_share: float


class PredictionOut(BaseModel):
    """Run times beside what was predicted when their tasks were placed, over about the last 200."""

    tasks: int = Field(description="All that had a prediction.")
    error_factor: float | None = Field(
        description="The typical factor between the two. 1 is exact."
    )
    outran_share: float | None = Field(description="Of the 90th percentile. It should be near 0.1.")
    worst_types: list[TypeErrorOut] = Field(description="The 10 with the largest errors.")


class PartStatus(BaseModel):
    features: str
    actors: int
    learned: bool = Field(description="False while it is as the server's starting model has it.")
    falling_back: bool


class ModelStatus(BaseModel):
    version: int
    features: str = Field(description="Of the part `assign`.")
    actors: int = Field(description="Of the part `assign`.")
    parts: dict[str, PartStatus] = Field(description="`assign`, and `dispatch` if it has that.")
    pinned: bool
    falling_back: bool = Field(description="Whether a rule answers, because the model loses to it.")


class LearnerStatus(BaseModel):
    mode: LearnerMode
    running: bool = Field(description="Whether this server's own learner has started.")
    window: int | None
    windows: int
    replayed_decisions: int
    last_window: dict[str, float]
    last_verdict: Verdict | None


class StatusOut(BaseModel):
    pool: str
    pools: list[str]
    store: str
    policy: str
    clock: Clock | None
    time: float = Field(description="The latest time that the pool has been told of.")
    machines: list[MachineOut]
    resources: dict[str, ResourceUse] = Field(description="With `slots`.")
    owners: list[OwnerOut] = Field(description="The 1,000 with the largest shares.")
    tasks_waiting: int = Field(description="In the line of `/dispatch`.")
    workflows: WorkflowCounts
    assignments: int
    flowtime: FlowtimeStatus
    estimates: list[TypeEstimateOut] = Field(description="The 1,000 types seen most recently.")
    prediction: PredictionOut
    model: ModelStatus | None
    learner: LearnerStatus
