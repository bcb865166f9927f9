"""One workflow's graph and progress, and the sums over them that policies read."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from operator import attrgetter
from typing import Literal

from service.core.dag import Dag
from service.core.errors import NotFoundError
from service.core.estimates import Estimates
from service.core.task import Task

WorkflowStatus = Literal["running", "finished", "cancelled", "abandoned"]

# Paths are measured again after one change for this many tasks, so a change costs a constant.
_TASKS_PER_CHANGE = 32
_URGENCY = attrgetter("urgency")


class Workflow:
    def __init__(
        self, workflow_id: str, dag: Dag, arrival: float, is_open: bool, estimates: Estimates
    ) -> None:
        self.id = workflow_id
        self.first_dag = dag
        self.arrival = self.last_finish = arrival
        self.open = is_open
        self.lapsed = False
        self.plan: dict[str, str] | None = None
        self.ended: Literal["cancelled", "abandoned"] | None = None
        # Silence about this workflow is expected until then.
        self.quiet_until = arrival
        # What it added to its pool's flowtime and lower bound, once it has finished.
        self.counted: tuple[float, float] | None = None
        self.tasks: list[Task] = []
        self.by_id: dict[str, Task] = {}
        self.on_machines: dict[int, Task] = {}
        self.unfinished_tasks = self.cancelled_tasks = self.edge_count = 0
        self.total_work = self.unplaced_work = self.unfinished_work = self.critical_path = 0.0
        # The urgencies of the unplaced tasks whose parents are all placed, most urgent first.
        self.frontier: list[tuple[float, int]] = []
        self._parents_first: list[Task] = []
        self._queued_horizon: float | None = arrival
        self._lightest_paths: list[float] = []
        self._changes = 0
        self.add(dag, estimates)
        # The estimates that the paths were measured with. None once the graph has outgrown them.
        self._measured_with: int | None = estimates.revision

    @property
    def status(self) -> WorkflowStatus:
        if self.ended:
            return self.ended
        if self.open or self.unfinished_tasks:
            return "running"
        return "cancelled" if self.cancelled_tasks == len(self.tasks) else "finished"

    @property
    def flowtime(self) -> float | None:
        return self.last_finish - self.arrival if self.status == "finished" else None

    def task(self, task_id: str) -> Task:
        task = self.by_id.get(task_id)
        if task is None:
            raise NotFoundError(
                "unknown_task",
                f"workflow {self.id!r} has no task {task_id!r}; use an id that it was sent with",
            )
        return task

    def projected_finish(self, now: float, fastest: float) -> float:
        """The longest path, with placed tasks as expected and the rest at the fastest speed."""
        if self._queued_horizon is None:
            self._queued_horizon = max(
                (
                    t.finish + t.path_after / fastest
                    for t in self.on_machines.values()
                    if not t.done
                ),
                default=self.arrival,
            )
        longest_unplaced = -self.frontier[0][0] if self.frontier else 0.0
        return max(self._queued_horizon, now + longest_unplaced / fastest)

    def forget_projection(self) -> None:
        """Call when an expected finish or the fastest speed has changed."""
        self._queued_horizon = None

    def lightest_path_after(self, task: Task) -> float:
        """The lightest path from one of the task's children to an exit."""
        if not self._lightest_paths:
            self._lightest_paths = paths = [0.0] * len(self.tasks)
            for each in reversed(self._parents_first):
                through = (child.workload + paths[child.position] for child in each.children)
                paths[each.position] = min(through, default=0.0)
        return self._lightest_paths[task.position]

    def add(self, dag: Dag, estimates: Estimates) -> None:
        """Earlier tasks' paths do not count the new ones until `keep_measured` gets to them."""
        first = len(self.tasks)
        added = [
            Task(self, first + position, spec, dag.workloads[position])
            for position, spec in enumerate(dag.specs)
        ]
        self.tasks += added
        self.by_id.update((task.id, task) for task in added)
        for task in added:
            for parent_id in dict.fromkeys(task.spec.parents):
                parent = self.by_id[parent_id]
                self.edge_count += 1
                task.parents.append(parent)
                parent.children.append(task)
                task.unfinished_parents += not parent.done
                if parent.placed:
                    task.release = max(task.release, parent.finish)
                else:
                    task.unplaced_parents += 1
        in_order = [added[position] for position in dag.order]
        self._parents_first += in_order
        self.unfinished_tasks += len(added)
        self._measure(in_order, estimates)
        self._measured_with = None
        self._changes += len(added)

    def keep_measured(self, estimates: Estimates) -> bool:
        """Count one change, and catch up with growth and estimates if due. Say whether it did."""
        self._changes += 1
        if self._measured_with == estimates.revision:
            return False
        if self._changes * _TASKS_PER_CHANGE < len(self.tasks):
            return False
        self.total_work = self.unplaced_work = self.unfinished_work = self.critical_path = 0.0
        self.frontier = []
        self._measure(self._parents_first, estimates)
        self.forget_projection()
        self._measured_with, self._changes = estimates.revision, 0
        return True

    def settle(self, task: Task, fastest: float) -> None:
        """Bring the sums up to date after the task's machine or outcome has changed."""
        done = task.outcome is not None
        if (done or task.machine is not None) != task.placed:
            self._flip_placed(task)
        if done != task.done:
            task.done, step = done, -1 if done else 1
            self.unfinished_tasks += step
            self.unfinished_work = max(0.0, self.unfinished_work + step * task.workload)
            for child in task.children:
                child.unfinished_parents += step
        if task.machine is None:
            self.on_machines.pop(task.position, None)
            return
        self.on_machines[task.position] = task
        if self._queued_horizon is not None and not done:
            horizon = task.finish + task.path_after / fastest
            self._queued_horizon = max(self._queued_horizon, horizon)

    def _flip_placed(self, task: Task) -> None:
        task.placed = placed = not task.placed
        step = -1 if placed else 1
        self.unplaced_work = max(0.0, self.unplaced_work + step * task.workload)
        if task.unplaced_parents == 0:
            self._move_frontier(task, enters=not placed)
        for child in task.children:
            was_next = child.unplaced_parents == 0
            child.unplaced_parents += step
            if placed and task.finish > child.release:
                child.release = task.finish
            if not child.placed and was_next != (child.unplaced_parents == 0):
                self._move_frontier(child, enters=not was_next)

    def _move_frontier(self, task: Task, enters: bool) -> None:
        if enters:
            insort(self.frontier, task.urgency)
        else:
            del self.frontier[bisect_left(self.frontier, task.urgency)]

    def _measure(self, parents_first: Sequence[Task], estimates: Estimates) -> None:
        """Estimate these tasks, which include all of their own descendants, and add them up."""
        for task in reversed(parents_first):
            task.workload = workload = estimates.workload(task.spec, task.guess)
            task.children.sort(key=_URGENCY)
            task.path_after = -task.children[0].urgency[0] if task.children else 0.0
            task.work_after = 0.0
            for child in task.children:
                task.work_after += (child.workload + child.work_after) / len(child.parents)
            task.urgency = (-(workload + task.path_after), task.position)
        for task in parents_first:
            task.parents.sort(key=_URGENCY)
            self.critical_path = max(self.critical_path, -task.urgency[0])
            self.total_work += task.workload
            if not task.done:
                self.unfinished_work += task.workload
            if not task.placed:
                self.unplaced_work += task.workload
                if task.unplaced_parents == 0:
                    self.frontier.append(task.urgency)
        self.frontier.sort()
        self._lightest_paths = []
