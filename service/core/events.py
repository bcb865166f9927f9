"""The facts that change a pool. The journal stores them, and recovery applies them again.

A new event needs its case in `Pool.apply`, its record in `storage/formats/records.py`, and its
version in `format_needed`.
"""

from typing import Literal

from msgspec import Struct

from service.core.dag import Dag
from service.core.specs import Input, MachineSpec

Clock = Literal["wall", "virtual"]
MachineChange = Literal["draining", "restarted", "lost"]
# `lapsed` closes an idle workflow, but only until it gets another task.
WorkflowChange = Literal["opened", "closed", "lapsed", "cancelled", "abandoned"]
# `reset` voids a result or an attempt. `withdrawn` only takes a task off its machine.
StopReason = Literal["failed", "cancelled", "reset", "withdrawn"]
_Slope = tuple[float, float, float]
CurveFields = tuple[tuple[float, ...], tuple[float, ...], _Slope, _Slope, float, float]


class WorkloadEstimates(Struct, frozen=True):
    """All that `Estimates.workload` answers from, at one moment, as logarithms."""

    revision: int
    types: tuple[tuple[str | None, bool, float], ...]
    overall: tuple[tuple[bool, float], ...]
    # For each type that depends on size: what raises a median to a mean, and its `Curve`.
    curves: tuple[tuple[str | None, bool, float, CurveFields], ...] = ()

    def equals(self, other: "WorkloadEstimates") -> bool:
        """Compare without regard to the order of types."""
        is_alike = (self.revision, self.overall) == (other.revision, other.overall)
        return is_alike and {*self.types, *self.curves} == {*other.types, *other.curves}


class ClockAdjusted(Struct, gc=False):
    """The engine's clock has been found to differ from the service's; see `ClockOffsets`."""

    engine_offset: float
    service_offset: float
    # Added to the arrivals of the running workflows, if the engine dated those.
    arrival_shift: float = 0.0


class MachinesDeclared(Struct, gc=False):
    clock: Clock
    machines: tuple[MachineSpec, ...]
    time: float = 0.0


class MachineChanged(Struct, gc=False):
    time: float
    machine_id: str
    change: MachineChange


class CordonChanged(Struct, gc=False):
    """An operator has closed a machine to new work, or opened it again."""

    time: float
    machine_id: str
    cordoned: bool


class SharesSet(Struct, gc=False):
    """These replace the owners' weights. An owner that is not listed has 1."""

    weights: dict[str, float]


# A task's type, its seconds, its size, and its workflow's id.
PastTask = tuple[str, float, float | None, str | None]


class RunTimesTaught(Struct, gc=False):
    """These tasks ran elsewhere, on a typical machine. Their types are new to the pool."""

    tasks: tuple[PastTask, ...]


class EngineHeard(Struct, gc=False):
    """The engine still calls, so its work in the line has not been abandoned."""

    time: float
    engine: str


class CancelsConfirmed(Struct, gc=False):
    """The engine has heard of these cancelled tasks, none of which holds a machine."""

    tasks: tuple[tuple[str, str], ...]


class WorkflowSubmitted(Struct, gc=False):
    time: float
    workflow_id: str
    dag: Dag
    # An open workflow takes more tasks, and does not finish until it is closed.
    open: bool = False
    # The machine that was planned for each task.
    plan: dict[str, str] | None = None
    # What it was built with, if the pool's own estimates have moved on since.
    estimates: WorkloadEstimates | None = None
    owner: str | None = None
    priority: float = 0.0
    deadline: float | None = None
    # The engine that sent it to `/dispatch`. One that gives no name is "".
    engine: str | None = None


class TasksAdded(Struct, gc=False):
    time: float
    workflow_id: str
    dag: Dag


class WorkflowChanged(Struct, gc=False):
    time: float
    workflow_id: str
    change: WorkflowChange
    still_running: bool = False
    # A cancel that did not come from the workflow's engine, which must be told.
    by_operator: bool = False


class WorkflowAmended(Struct, gc=False):
    """The workflow's priority and deadline from now on."""

    time: float
    workflow_id: str
    priority: float
    deadline: float | None


class TasksOffered(Struct, gc=False):
    """Ready tasks join the waiting line. The first offer gives the workflow its engine."""

    time: float
    workflow_id: str
    engine: str
    task_ids: tuple[str, ...]
    priority: float = 0.0


class TaskAssigned(Struct, gc=False):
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
    gpus: tuple[int, ...] = ()
    # It was taken from the waiting line, and so is listed until its engine has it.
    dispatched: bool = False


class TaskDeferred(Struct, gc=False):
    """A task was deferred for the first time. From the deadline on, it is placed at once."""

    time: float
    workflow_id: str
    task_id: str
    deadline: float


class TaskRevised(Struct, gc=False):
    """Candidates, inputs and a size that the engine knew only once the task was ready."""

    time: float
    workflow_id: str
    task_id: str
    candidates: tuple[str, ...] | None = None
    inputs: tuple[Input, ...] = ()
    # None leaves the size as it is.
    size: float | None = None


class TaskSeen(Struct, gc=False):
    """The engine has the task on this machine, whoever placed it: started at `time`, or queued."""

    time: float
    workflow_id: str
    task_id: str
    machine_id: str
    started: bool = True
    # The devices that it has, if the engine says.
    gpus: tuple[int, ...] | None = None


class TaskFinished(Struct, gc=False):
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


class TaskStopped(Struct, gc=False):
    time: float
    workflow_id: str
    task_id: str
    reason: StopReason
    machine_id: str | None = None
    still_running: bool = False
    by_operator: bool = False


TaskEvent = TaskDeferred | TaskRevised | TaskSeen | TaskFinished | TaskStopped
WorkflowEvent = TasksAdded | TasksOffered | WorkflowChanged | WorkflowAmended
Event = (
    ClockAdjusted
    | MachinesDeclared
    | MachineChanged
    | CordonChanged
    | SharesSet
    | RunTimesTaught
    | EngineHeard
    | CancelsConfirmed
    | WorkflowSubmitted
    | WorkflowEvent
    | TaskAssigned
    | TaskEvent
)
