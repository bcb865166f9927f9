"""One task's state. The engine knows best, so a report may skip a step.

waiting -> ready -> assigned -> running -> finished or cancelled
             ^---------'-----------'           |
             |    failed, or its machine went  |
             '------------- reset -------------'
"""

from __future__ import annotations

from dataclasses import dataclass, field
from math import inf
from typing import TYPE_CHECKING, Literal

from service.core.events import TaskAssigned
from service.core.specs import TaskSpec

if TYPE_CHECKING:
    from service.core.machines import Machine
    from service.core.workflow import Workflow

TaskStatus = Literal["waiting", "ready", "assigned", "running", "finished", "cancelled"]
# Its workflow's id and its own.
TaskKey = tuple[str, str]


@dataclass(slots=True, eq=False, repr=False)
class Task:
    workflow: Workflow
    position: int
    id: str
    # They differ once an ask has revised the task.
    spec: TaskSpec
    declared: TaskSpec
    # The workload to assume while nothing has been learned.
    guess: float
    # When the parents placed so far were expected to finish.
    release: float
    # Both have the most urgent first, so that a prefix holds the neighbours that matter most.
    parents: list[Task] = field(default_factory=list)
    children: list[Task] = field(default_factory=list)

    # Its place on a machine, which `Machine` keeps. Times are expectations until it has finished.
    machine: Machine | None = None
    ahead: Task | None = None
    behind: Task | None = None
    queued_at: float = 0.0
    start: float = 0.0
    finish: float = 0.0
    transfer_seconds: float = 0.0
    start_reported: bool = False

    outcome: Literal["finished", "cancelled"] | None = None
    # The latest decision, until a failure or a reset voids it. Reports must name this one.
    assignment: TaskAssigned | None = None
    # Reports from before these times are about an attempt that is over.
    voided_at: float = -inf
    withdrawn_at: float = -inf
    # The machines that failed it, once for each failure.
    failed_on: tuple[str, ...] = ()
    # An id, since the pool may forget the machine before it forgets the task.
    ran_on: str | None = None
    # Its run time by its machine's estimated speed, where the engine's reports gave one.
    measured_workload: float | None = None
    defer_deadline: float | None = None

    # Its place in the workflow, which `Workflow` keeps. A task is placed once it needs no machine.
    placed: bool = False
    done: bool = False
    unfinished_parents: int = 0
    unplaced_parents: int = 0
    workload: float = 0.0
    path_after: float = 0.0
    # The work that follows it. A task with several parents counts for a share of each.
    work_after: float = 0.0
    # A sort key that puts the longest path to the exit first.
    urgency: tuple[float, int] = (0.0, 0)

    @property
    def key(self) -> TaskKey:
        return self.workflow.id, self.id

    @property
    def status(self) -> TaskStatus:
        if self.outcome:
            return self.outcome
        if self.machine:
            return "running" if self.start_reported else "assigned"
        return "waiting" if self.unfinished_parents else "ready"

    def earliest_start(self, now: float) -> float:
        return self.release if self.unfinished_parents and self.release > now else now
