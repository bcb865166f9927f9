"""What the simulated engine needs of a scheduler, whether in this process or behind HTTP."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from service.core.reports import Report
from service.core.specs import MachineSpec
from service.core.task import TaskKey
from service.scheduling.requests.asks import Ask
from service.scheduling.requests.calls import Call
from service.scheduling.requests.syncing import EngineState
from service.simulation.scenario import Arrival


class Placement(NamedTuple):
    workflow_id: str
    task_id: str
    machine_id: str
    assignment_id: str
    gpus: tuple[int, ...] = ()


class Orders(NamedTuple):
    """What an engine acts on in an answer of `/dispatch`."""

    placements: list[Placement]
    cursor: int
    ask_again_by: float | None
    place_again: list[TaskKey]
    cancel: list[TaskKey]


class Scheduler(Protocol):
    def declare(self, machines: Sequence[MachineSpec], now: float) -> None: ...

    def set_shares(self, weights: Mapping[str, float]) -> None: ...

    def submit(self, arrival: Arrival) -> None: ...

    def assign_each(self, asks: Sequence[Ask], now: float) -> Iterable[Placement]:
        """Send one request for each task. A task that no machine fits is left out."""

    def assign_batch(
        self, asks: Sequence[Ask], now: float, defer: bool
    ) -> tuple[list[Placement], float | None]:
        """Return the placements, and the time by which to offer the deferred tasks again."""

    def dispatch(self, call: Call) -> Orders: ...

    def report(self, report: Report) -> list[tuple[str, str]]:
        """Send a report, and return the workflow and task ids to place again."""

    def sync(self, state: EngineState, now: float) -> None: ...
