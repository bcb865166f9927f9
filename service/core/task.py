"""One task's state. The engine knows best, so a report may skip a step.

waiting -> ready -> assigned -> running -> finished or cancelled
             ^---------'-----------'           |
             |    failed, or its machine went  |
             '------------- reset -------------'
"""

from collections.abc import Sequence
from math import inf
from typing import Literal, NamedTuple

from msgspec import Struct

from service.core.events import TaskAssigned
from service.core.specs import TaskSpec

TaskStatus = Literal["waiting", "ready", "assigned", "running", "finished", "cancelled"]
TaskOutcome = Literal["finished", "cancelled"]
HistoryEvent = Literal[
    "offered",
    "assigned",
    "queued",
    "started",
    "finished",
    "failed",
    "cancelled",
    "reset",
    "withdrawn",
]
# The workflow's id and the task's.
TaskKey = tuple[str, str]


class Offer(NamedTuple):
    """When a task joined the waiting line, and the priority that it was offered with."""

    time: float
    priority: float = 0.0


class HistoryEntry(NamedTuple):
    time: float
    event: HistoryEvent
    machine_id: str | None


class Prediction(NamedTuple):
    """What the run-time model expected of a task when it was placed."""

    # In seconds on its machine: the mean, and the 90th percentile.
    mean: float
    cautious: float
    # Only for a type whose runs differ: the median in the model's own terms, and its variance.
    value: float | None = None
    doubt: float = 0.0


class Task(Struct, eq=False, gc=False):
    """A task of a submitted workflow.

    A pool can hold a million, so they are hidden from the garbage collector. That is safe because
    a task names its workflow, its relatives and its machine by id or position, and holds none.
    """

    workflow_id: str
    position: int
    id: str
    # The two differ once a request has revised the task's candidates, inputs or size.
    spec: TaskSpec
    declared: TaskSpec
    # The workload to assume while nothing has been learned.
    guess: float
    # When the parents placed so far were expected to finish.
    parents_finish_at: float
    # The logarithm of what its run time is taken to grow with. See `Dag.log_sizes`.
    log_size: float | None = None
    # Whether that is only a stand-in; see `lineage`.
    size_is_inherited: bool = False
    # Positions in the workflow, the most urgent first.
    parents: Sequence[int] = ()
    children: Sequence[int] = ()

    # The machine that it runs on or is queued for. `Machine` writes these.
    machine_id: str | None = None
    queued_at: float = 0.0
    transfer_seconds: float = 0.0
    # How much faster its type runs there than the machine's speed says.
    speedup: float = 1.0
    predicted: Prediction | None = None
    # The indices of its devices on that machine.
    gpus: tuple[int, ...] = ()
    # When it started, if it runs or ran, and when it last left a machine. For the times that a
    # queued task can expect, see `Forecast`.
    start: float = 0.0
    finish: float = 0.0
    start_reported: bool = False

    outcome: TaskOutcome | None = None
    # The latest decision, until a failure or a reset voids it. Reports must name this one.
    assignment: TaskAssigned | None = None
    # Reports from before these times are about an attempt that is over.
    voided_at: float = -inf
    withdrawn_at: float = -inf
    # The machines that failed it, once for each failure, and the one that finished it.
    failed_on: tuple[str, ...] = ()
    ran_on: str | None = None
    # Whether its first failure still counts against that machine.
    blames_machine: bool = False
    # Its run time times its machine's estimated speed, where the engine's reports gave one.
    measured_workload: float | None = None
    # The logarithm of that over its type's usual workload, if it has no hint.
    residual: float | None = None
    defer_deadline: float | None = None
    # While it is in the waiting line. `WaitingLine` writes it.
    offer: Offer | None = None
    # For `task_history`: when this attempt joined the line, and the entries of earlier attempts.
    offered_at: float | None = None
    past: tuple[HistoryEntry, ...] = ()

    # `Workflow.update_counts` writes these. A task is placed once it has a machine or an outcome.
    placed: bool = False
    done: bool = False
    unfinished_parents: int = 0
    unplaced_parents: int = 0

    # `WorkflowPaths` writes these estimates, in units of workload.
    workload: float = 0.0
    # The longest path from its children to an exit.
    path_after: float = 0.0
    # The work that follows it. A task with several parents counts for a share of each.
    work_after: float = 0.0
    # A sort key that puts the longest path to an exit first.
    urgency: tuple[float, int] = (0.0, 0)

    @property
    def key(self) -> TaskKey:
        return self.workflow_id, self.id

    @property
    def status(self) -> TaskStatus:
        if self.outcome:
            return self.outcome
        if self.machine_id:
            return "running" if self.start_reported else "assigned"
        return "waiting" if self.unfinished_parents else "ready"

    def earliest_start(self, now: float) -> float:
        return (
            self.parents_finish_at
            if self.unfinished_parents and self.parents_finish_at > now
            else now
        )
