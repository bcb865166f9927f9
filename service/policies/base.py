"""The one interface that the server, the simulator and the trainer ask for decisions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from service.core.machines import Machine
from service.core.pool import Pool
from service.core.workflow import Task

if TYPE_CHECKING:
    from service.policies.transition import Transition


class Decision(NamedTuple):
    machine: Machine
    policy: str
    model_version: int | None = None
    tied: bool = False
    transition: Transition | None = None
    # What went wrong, when a rule answered in a model's place.
    failure: Exception | None = None


class Policy(ABC):
    name: str

    @abstractmethod
    def decide(self, pool: Pool, task: Task, now: float) -> Decision:
        """Pick a machine for a ready task, and leave the pool as it is."""

    def order(self, tasks: Sequence[Task]) -> Sequence[Task]:
        """The order in which to place tasks that became ready together."""
        return tasks
