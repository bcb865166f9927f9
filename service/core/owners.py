"""The teams or users that share a pool: their weights, and what their tasks hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from sortedcontainers import SortedList

from service.core.resources import SLOTS, Totals
from service.core.task import Task
from service.core.workflow import Workflow

# What is left of an owner's recent work after each of the pool's assignments.
_DECAY = 0.99


@dataclass(slots=True)
class Owner:
    # Of its running workflows.
    priorities: "SortedList[float]" = field(default_factory=SortedList)
    # By its tasks that are on machines, running or queued. It includes the slots.
    held: Totals = field(default_factory=Totals)
    # The work that it was given lately, as of the pool's assignment of that number.
    recent_work: float = 0.0
    recent_as_of: int = 0

    @property
    def running_workflows(self) -> int:
        return len(self.priorities)

    def change_priority(self, old: float, new: float) -> None:
        self.priorities.remove(old)
        self.priorities.add(new)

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

    def rivals_of(self, workflow: Workflow, running: int) -> int:
        """Count the other running workflows, less those of its own owner that it outranks."""
        return max(0, running - 1 - self.outranked_by(workflow))

    def outranked_by(self, workflow: Workflow) -> int:
        """Count its owner's running workflows that have a lower priority."""
        owner = self.by_name.get(workflow.owner)
        return owner.priorities.bisect_left(workflow.priority) if owner else 0

    def add_workflow(self, workflow: Workflow) -> Owner:
        owner = self.by_name.get(workflow.owner) or self.by_name.setdefault(workflow.owner, Owner())
        owner.priorities.add(workflow.priority)
        return owner

    def remove_workflow(self, workflow: Workflow) -> None:
        self.by_name[workflow.owner].priorities.remove(workflow.priority)
        if not self.by_name[workflow.owner].priorities:
            del self.by_name[workflow.owner]


def dominant_share(held: Mapping[str, float], totals: Mapping[str, float]) -> float:
    """Return the largest share that is held of any of the pool's resources."""
    return max((n / totals[name] for name, n in held.items() if totals.get(name)), default=0.0)
