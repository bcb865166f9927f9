"""The progress of one submitted workflow.

A task moves one way, and may skip a step, because the engine knows best:

    waiting -> ready -> assigned -> finished
"""

from __future__ import annotations

from bisect import bisect_left, insort
from typing import TYPE_CHECKING, Literal

from service.core.dag import Dag
from service.core.errors import NotFoundError
from service.core.events import TaskAssigned

if TYPE_CHECKING:
    from service.core.machines import Machine

TaskStatus = Literal["waiting", "ready", "assigned", "finished"]


class Task:
    """One task's state. `start` and `finish` are expectations until the task has finished."""

    __slots__ = (
        "ahead",
        "assignment",
        "behind",
        "finish",
        "finished",
        "id",
        "machine",
        "path_after",
        "position",
        "release",
        "start",
        "unfinished_parents",
        "unplaced_parents",
        "workflow",
        "workload",
    )

    def __init__(self, workflow: Workflow, position: int) -> None:
        dag = workflow.dag
        self.workflow = workflow
        self.position = position
        self.id = dag.specs[position].id
        self.workload = dag.workloads[position]
        self.path_after = dag.path_after[position]
        self.unfinished_parents = self.unplaced_parents = len(dag.parents[position])
        # When the parents placed so far were expected to finish.
        self.release = workflow.arrival
        self.start = self.finish = 0.0
        self.finished = False
        self.assignment: TaskAssigned | None = None
        # The machine and the neighbours in its queue, only while the task is queued or running.
        self.machine: Machine | None = None
        self.ahead: Task | None = None
        self.behind: Task | None = None

    @property
    def status(self) -> TaskStatus:
        if self.finished:
            return "finished"
        if self.assignment:
            return "assigned"
        return "waiting" if self.unfinished_parents else "ready"

    @property
    def urgency(self) -> tuple[float, int]:
        """A sort key that puts the longest path to the exit first."""
        return (-(self.workload + self.path_after), self.position)

    def earliest_start(self, now: float) -> float:
        return self.release if self.unfinished_parents and self.release > now else now


class Workflow:
    def __init__(self, workflow_id: str, dag: Dag, arrival: float) -> None:
        self.id = workflow_id
        self.dag = dag
        self.arrival = self.last_finish = arrival
        self.tasks = [Task(self, position) for position in range(len(dag))]
        self.unfinished_tasks = len(dag)
        self.unplaced_work = self.unfinished_work = dag.total_work
        # The urgencies of the unplaced tasks whose parents are all placed, most urgent first.
        self.frontier = sorted(self.tasks[root].urgency for root in dag.roots)
        self._queued: dict[int, Task] = {}
        self._queued_horizon: float | None = arrival

    @property
    def flowtime(self) -> float | None:
        return None if self.unfinished_tasks else self.last_finish - self.arrival

    def task(self, task_id: str) -> Task:
        position = self.dag.positions.get(task_id)
        if position is None:
            raise NotFoundError(
                "unknown_task",
                f"workflow {self.id!r} has no task {task_id!r}; use an id that it was sent with",
            )
        return self.tasks[position]

    def projected_finish(self, now: float, fastest: float) -> float:
        """The longest path, with placed tasks as expected and the rest at the fastest speed."""
        if self._queued_horizon is None:
            self._queued_horizon = max(
                (task.finish + task.path_after / fastest for task in self._queued.values()),
                default=self.arrival,
            )
        longest_unplaced = -self.frontier[0][0] if self.frontier else 0.0
        return max(self._queued_horizon, now + longest_unplaced / fastest)

    def forget_projection(self) -> None:
        """Call when an expected finish or the fastest speed has changed."""
        self._queued_horizon = None

    def mark_queued(self, task: Task, fastest: float) -> None:
        self._leave_frontier(task)
        self._queued[task.position] = task
        if self._queued_horizon is not None:
            horizon = task.finish + task.path_after / fastest
            self._queued_horizon = max(self._queued_horizon, horizon)

    def mark_finished(self, task: Task, time: float) -> None:
        if time != task.finish:
            self.forget_projection()
        task.finish = time
        task.finished = True
        if self._queued.pop(task.position, None) is None:
            self._leave_frontier(task)
        for child in self.dag.children[task.position]:
            self.tasks[child].unfinished_parents -= 1
        self.unfinished_tasks -= 1
        self.unfinished_work = max(0.0, self.unfinished_work - task.workload)
        self.last_finish = max(self.last_finish, time)

    def _leave_frontier(self, task: Task) -> None:
        self.unplaced_work = max(0.0, self.unplaced_work - task.workload)
        if task.unplaced_parents == 0:
            del self.frontier[bisect_left(self.frontier, task.urgency)]
        for position in self.dag.children[task.position]:
            child = self.tasks[position]
            child.unplaced_parents -= 1
            child.release = max(child.release, task.finish)
            if child.unplaced_parents == 0 and not (child.assignment or child.finished):
                insort(self.frontier, child.urgency)
