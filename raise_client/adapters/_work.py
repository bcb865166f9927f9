"""An engine's workflows and tasks as a session has them, and the orders that it gives."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from raise_client import bodies

# What the engine calls a task.
Key = TypeVar("Key", bound=Hashable)

TaskStatus = Literal["pending", "offered", "assigned", "running", "finished", "cancelled"]


@dataclass(eq=False)
class Workflow(Generic[Key]):
    """A workflow, from `Session.add_workflow`. Read its fields, and let the session change them."""

    id: str
    time: float
    owner: str | None
    priority: float
    deadline: float | None
    open: bool
    is_cancelled: bool = False
    # The engine chose its id, which the pool may have from an earlier workflow.
    is_named: bool = False
    tasks: dict[Key, "Task[Key]"] = field(default_factory=dict, repr=False)
    by_id: dict[str, "Task[Key]"] = field(default_factory=dict, repr=False)
    # Its tasks that have neither finished nor been cancelled, and those that hold a machine.
    unfinished: int = 0
    on_machines: int = 0
    # The service hears of it only once one of its tasks is offered or reported.
    is_announced: bool = False
    is_sent: bool = False
    # The service has accepted it under its present id.
    is_accepted: bool = False

    @property
    def is_over(self) -> bool:
        return not (self.open or self.unfinished or self.on_machines)


@dataclass(eq=False, slots=True)
class Task(Generic[Key]):
    """A task, from `Session.add_task`. Read its fields, and let the session change them."""

    workflow: Workflow[Key] = field(repr=False)
    key: Key
    id: str
    description: bodies.TaskDescription
    parents: tuple[Key, ...]
    status: TaskStatus = "pending"
    # The machine that it holds. A cancelled task keeps it until it has really stopped.
    machine_id: str | None = None
    gpus: tuple[int, ...] = ()
    assignment_id: str | None = None
    failed_on: tuple[str, ...] = ()
    ran_on: str | None = None
    started_at: float | None = None
    finished_at: float | None = None

    @property
    def has_ended(self) -> bool:
        return self.status in ("finished", "cancelled")


@dataclass(frozen=True, slots=True)
class Start(Generic[Key]):
    """An order to start a task now. Without a `machine_id`, the engine places it by itself."""

    task: Task[Key]
    machine_id: str | None = None
    gpus: tuple[int, ...] = ()
    expected_start: float | None = None
    # Why no machine could have the task. It is None if the service was not asked, or is away.
    refusal: str | None = None


@dataclass(frozen=True, slots=True)
class Cancel(Generic[Key]):
    """An operator's order to stop a task, or not to start it. Answer with `Session.cancelled`."""

    task: Task[Key]
