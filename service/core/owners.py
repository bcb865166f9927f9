"""The teams or users that share a pool: their weights, and what their tasks hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from service.core.resources import SLOTS, Totals
from service.core.task import Task

# What is left of an owner's recent work after each of the pool's assignments.
_DECAY = 0.99


@dataclass(slots=True)
class Owner:
    running_workflows: int = 0
    # By its tasks that are on machines, running or queued. It includes the slots.
    held: Totals = field(default_factory=Totals)
    # The work that it was given lately, as of the pool's assignment of that number.
    recent_work: float = 0.0
    recent_as_of: int = 0

    def copy(self) -> "Owner":
        return replace(self, held=self.held.copy())

    def hold(self, task: Task, sign: int = 1) -> None:
        self.held.add(((SLOTS, task.spec.slots), *task.spec.resources), sign)

    def recent_work_at(self, assignment_count: int) -> float:
        return self.recent_work * _DECAY ** (assignment_count - self.recent_as_of)

    def count_assignment(self, task: Task, assignment_count: int) -> None:
        self.recent_work = self.recent_work_at(assignment_count) + task.workload * task.spec.slots
        self.recent_as_of = assignment_count


class Owners:
    """The owners of the running workflows. Workflows without one share the owner None."""

    def __init__(self) -> None:
        self.weights: dict[str, float] = {}
        self.by_name: dict[str | None, Owner] = {}

    def weight(self, name: str | None) -> float:
        return 1.0 if name is None else self.weights.get(name, 1.0)

    def add_workflow(self, name: str | None) -> Owner:
        owner = self.by_name.setdefault(name, Owner())
        owner.running_workflows += 1
        return owner

    def remove_workflow(self, name: str | None) -> None:
        self.by_name[name].running_workflows -= 1
        if not self.by_name[name].running_workflows:
            del self.by_name[name]


def dominant_share(held: Mapping[str, float], totals: Mapping[str, float]) -> float:
    """Return the largest share that is held of any of the pool's resources."""
    return max((n / totals[name] for name, n in held.items() if totals.get(name)), default=0.0)
