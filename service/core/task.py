"""One task's state. The engine knows best, so a report may skip a step.

waiting -> ready -> assigned -> running -> finished or cancelled
             ^---------'-----------'           |
             |    failed, or its machine went  |
             '------------- reset -------------'
"""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING, Literal

from service.core.events import TaskAssigned
from service.core.specs import TaskSpec

if TYPE_CHECKING:
    from service.core.machines import Machine
    from service.core.workflow import Workflow

TaskStatus = Literal["waiting", "ready", "assigned", "running", "finished", "cancelled"]


class Task:
    # Its place on a machine, which `Machine` keeps. Times are expectations until it has finished.
    machine: Machine | None = None
    ahead: Task | None = None
    behind: Task | None = None
    queued_at = start = finish = transfer_seconds = 0.0
    start_reported = False

    outcome: Literal["finished", "cancelled"] | None = None
    # The latest decision, until a failure or a reset voids it. Reports must name this one.
    assignment: TaskAssigned | None = None
    # Reports from before this time are about an attempt that is over.
    voided_at = withdrawn_at = -inf
    # The machines that failed it, once for each failure.
    failed_on: tuple[str, ...] = ()
    ran_on: Machine | None = None
    # Its run time by its machine's estimated speed, where the engine's reports gave one.
    measured_workload: float | None = None
    defer_deadline: float | None = None

    # Its place in the workflow, which `Workflow` keeps. A task is placed once it needs no machine.
    placed = done = False
    unfinished_parents = unplaced_parents = 0
    workload = path_after = 0.0
    # The work that follows it. A task with several parents counts for a share of each.
    work_after = 0.0
    # A sort key that puts the longest path to the exit first.
    urgency = (0.0, 0)

    def __init__(self, workflow: Workflow, position: int, spec: TaskSpec, guess: float) -> None:
        self.workflow = workflow
        self.position = position
        # They differ once an ask has revised the task.
        self.spec = self.declared = spec
        self.id = spec.id
        # The workload to assume while nothing has been learned.
        self.guess = guess
        # Both have the most urgent first, so that a prefix holds the neighbours that matter most.
        self.parents: list[Task] = []
        self.children: list[Task] = []
        # When the parents placed so far were expected to finish.
        self.release = workflow.arrival

    @property
    def status(self) -> TaskStatus:
        if self.outcome:
            return self.outcome
        if self.machine:
            return "running" if self.start_reported else "assigned"
        return "waiting" if self.unfinished_parents else "ready"

    def earliest_start(self, now: float) -> float:
        return self.release if self.unfinished_parents and self.release > now else now
