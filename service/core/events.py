"""The facts that change a pool. The journal stores them, and recovery applies them again."""

from dataclasses import dataclass
from typing import Literal

from service.core.dag import Dag
from service.core.errors import InvalidInputError

Clock = Literal["wall", "virtual"]

MIN_SPEED = 1e-9
MAX_SPEED = 1e18


@dataclass(frozen=True, slots=True)
class MachineSpec:
    """A machine as its owner declares it. `speed` is workload done in a second."""

    id: str
    speed: float

    def __post_init__(self) -> None:
        if not MIN_SPEED <= self.speed <= MAX_SPEED:
            raise InvalidInputError(
                "invalid_speed",
                f"machine {self.id!r} has speed {self.speed}; "
                f"give a number from {MIN_SPEED:g} to {MAX_SPEED:g}",
            )


@dataclass(slots=True)
class MachinesDeclared:
    clock: Clock
    machines: tuple[MachineSpec, ...]


@dataclass(slots=True)
class WorkflowSubmitted:
    time: float
    workflow_id: str
    dag: Dag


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
class TaskFinished:
    time: float
    workflow_id: str
    task_id: str


Event = MachinesDeclared | WorkflowSubmitted | TaskAssigned | TaskFinished
