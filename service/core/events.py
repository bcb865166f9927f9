"""The facts that change a pool. The journal stores them, and recovery applies them again."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from service.core.dag import Dag
from service.core.forecast.estimates import WorkloadEstimates
from service.core.specs import Input, MachineSpec

if TYPE_CHECKING:
    from service.core.workflow import Workflow

Clock = Literal["wall", "virtual"]
MachineChange = Literal["draining", "restarted", "lost"]
# `lapsed` closes an idle workflow, but only until it gets another task.
WorkflowChange = Literal["opened", "closed", "lapsed", "cancelled", "abandoned"]
# `reset` voids a result or an attempt. `withdrawn` only takes a task off its machine.
StopReason = Literal["failed", "cancelled", "reset", "withdrawn"]


@dataclass(slots=True)
class ClockAdjusted:
    """The engine's clock has been found to differ from the service's; see `ClockOffsets`."""

    engine_offset: float
    service_offset: float
    # Added to the arrivals of the running workflows, if the engine dated those.
    arrival_shift: float = 0.0


@dataclass(slots=True)
class MachinesDeclared:
    clock: Clock
    machines: tuple[MachineSpec, ...]
    time: float = 0.0


@dataclass(slots=True)
class MachineChanged:
    time: float
    machine_id: str
    change: MachineChange


@dataclass(slots=True)
class WorkflowSubmitted:
    time: float
    workflow_id: str
    dag: Dag
    # An open workflow takes more tasks, and does not finish until it is closed.
    open: bool = False
    # The machine that was planned for each task.
    plan: dict[str, str] | None = None
    # What it was built with, if the pool's own estimates have moved on since.
    estimates: WorkloadEstimates | None = None
    # The slow part of applying it, if that was done ahead. The pool takes it, and it is not stored.
    built: "Workflow | None" = field(default=None, compare=False, repr=False)


@dataclass(slots=True)
class TasksAdded:
    time: float
    workflow_id: str
    dag: Dag


@dataclass(slots=True)
class WorkflowChanged:
    time: float
    workflow_id: str
    change: WorkflowChange
    still_running: bool = False


@dataclass(slots=True)
class TaskAssigned:
    """A decision, exactly as its caller was told it."""

    time: float
    assignment_id: str
    workflow_id: str
    task_id: str
    machine_id: str
    expected_start: float
    expected_finish: float
    policy: str
    model_version: int | None


@dataclass(slots=True)
class TaskDeferred:
    """The first time that a task was left unplaced. After the deadline it no longer is."""

    time: float
    workflow_id: str
    task_id: str
    deadline: float


@dataclass(slots=True)
class TaskRevised:
    """What an engine knows only once the task is ready. It replaces what was declared."""

    time: float
    workflow_id: str
    task_id: str
    candidates: tuple[str, ...] | None = None
    inputs: tuple[Input, ...] = ()


@dataclass(slots=True)
class TaskSeen:
    """The engine has the task on this machine, whoever placed it: started at `time`, or queued."""

    time: float
    workflow_id: str
    task_id: str
    machine_id: str
    started: bool = True


@dataclass(slots=True)
class TaskFinished:
    time: float
    workflow_id: str
    task_id: str
    # Where and from when it really ran, if the engine says.
    machine_id: str | None = None
    started_at: float | None = None
    # False when `time` is only when we heard of it, so that nothing is learned from it.
    timed: bool = True
    # Its own seconds, without fetching its inputs.
    run_time: float | None = None


@dataclass(slots=True)
class TaskStopped:
    time: float
    workflow_id: str
    task_id: str
    reason: StopReason
    machine_id: str | None = None
    still_running: bool = False


TaskNews = TaskDeferred | TaskRevised | TaskSeen | TaskFinished | TaskStopped
Event = (
    ClockAdjusted
    | MachinesDeclared
    | MachineChanged
    | WorkflowSubmitted
    | TasksAdded
    | WorkflowChanged
    | TaskAssigned
    | TaskNews
)
