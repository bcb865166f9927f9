"""A workflow's estimated workloads and longest paths, and the sums over them that policies read."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass
from math import isclose
from typing import Protocol

from service.core.resources import SLOTS
from service.core.task import Task

# Paths are measured again after one change for this many tasks, so a change costs a constant.
_TASKS_PER_CHANGE = 32
# A larger workflow is measured again in parts, so that no request waits for the whole.
_TASKS_AT_ONCE = 2000


class Workloads(Protocol):
    """A source of workload estimates. Its revision goes up whenever they change."""

    revision: int

    def workload(self, task: Task) -> float: ...


@dataclass(slots=True)
class Sweep:
    """How far a large workflow has been measured again, from its exits to its entries.

    A second pass then sorts each task's parents by their new paths.
    """

    to_measure: int
    to_sort: int
    # Of the estimates when it began. None if the graph has grown since.
    revision: int | None
    longest_path: float = 0.0


class WorkflowPaths:
    """The estimates over one workflow's tasks, in units of workload.

    They follow the pool's estimates with a lag that depends on the events so far. So `Pool.apply`
    updates them, and not a read.
    """

    def __init__(self, tasks: list[Task]) -> None:
        self._tasks = tasks
        self.total_work = self.unplaced_work = self.unfinished_work = self.critical_path = 0.0
        # Each unplaced task's workload times its resources, and times its slots beyond the first.
        self.unplaced_extras: dict[str, float] = {}
        # The urgencies of the unplaced tasks whose parents are all placed, most urgent first.
        self.frontier: list[tuple[float, int]] = []
        self.parents_first: list[Task] = []
        # The revision of the estimates that were used. None once the graph has outgrown them.
        self.measured_with: int | None = None
        # Goes up whenever a task may have been measured again or revised. It is not stored.
        self.revision = 0
        # Events and added tasks since the last measuring.
        self.changes = 0
        self.sweep: Sweep | None = None
        self._lightest_paths: list[float] = []

    def unplaced_use(self, resource: str) -> float:
        """Return the sum, over the unplaced tasks, of workload times the amount that is held."""
        extra = max(0.0, self.unplaced_extras.get(resource, 0.0))
        return extra + self.unplaced_work if resource == SLOTS else extra

    def add_unplaced_use(self, task: Task, work: float) -> None:
        for name, amount in task.spec.extras:
            self.unplaced_extras[name] = self.unplaced_extras.get(name, 0.0) + work * amount

    def lightest_path_after(self, task: Task) -> float:
        """Return the lightest path from one of the task's children to an exit."""
        if not self._lightest_paths:
            self._lightest_paths = paths = [0.0] * len(self._tasks)
            for each in reversed(self.parents_first):
                through = (self._tasks[child].workload + paths[child] for child in each.children)
                paths[each.position] = min(through, default=0.0)
        return self._lightest_paths[task.position]

    def add(self, parents_first: Sequence[Task], estimates: Workloads) -> None:
        """Measure new tasks. Earlier tasks' paths count them only after `remeasure_if_due` does."""
        self.measured_with = None if self.parents_first else estimates.revision
        self.parents_first += parents_first
        self._measure(parents_first, estimates)
        if self.sweep:
            self.sweep.revision = None
        self.changes += len(parents_first)

    def remeasure_if_due(self, estimates: Workloads, added: int = 0) -> Sequence[Task]:
        """Count one change, and measure again if that is due. Return the tasks that were measured.

        The more tasks the change has `added`, the more of a large workflow is measured.
        """
        self.changes += 1
        if self.measured_with == estimates.revision:
            return ()
        if self.changes * _TASKS_PER_CHANGE < min(len(self._tasks), _TASKS_AT_ONCE):
            return ()
        self.changes = 0
        if len(self._tasks) > _TASKS_AT_ONCE:
            measured: list[Task] = []
            for _ in range(1 + added * _TASKS_PER_CHANGE // _TASKS_AT_ONCE):
                if self.measured_with != estimates.revision:
                    measured += self._remeasure_next_part(estimates)
            return measured
        self.total_work = self.unplaced_work = self.unfinished_work = self.critical_path = 0.0
        self.frontier, self.unplaced_extras = [], {}
        self._measure(self.parents_first, estimates)
        self.measured_with = estimates.revision
        return self._tasks

    def revise(self, task: Task, estimates: Workloads) -> None:
        """Measure a task whose size has changed. Its ancestors follow in `remeasure_if_due`."""
        self.revision += 1
        if estimates.workload(task) == task.workload:
            return
        self._estimate_again(task, estimates)
        self.unplaced_work = max(0.0, self.unplaced_work)
        self.measured_with, self._lightest_paths = None, []
        if self.sweep:
            self.sweep.revision = None

    def move_frontier(self, task: Task, enters: bool) -> None:
        if enters:
            insort(self.frontier, task.urgency)
        else:
            del self.frontier[bisect_left(self.frontier, task.urgency)]

    def sort_by_stored_paths(self) -> None:
        """Work out the urgencies and the frontier, after a snapshot has set the tasks' paths."""
        for task in self._tasks:
            task.urgency = _urgency(task)
        self.frontier = sorted(task.urgency for task in self._tasks if _is_in_frontier(task))

    def validate(self) -> None:
        tasks = self._tasks
        assert self.frontier == sorted(task.urgency for task in tasks if _is_in_frontier(task))
        for kept, counted in (
            (self.total_work, tasks),
            (self.unplaced_work, [task for task in tasks if not task.placed]),
            (self.unfinished_work, [task for task in tasks if not task.done]),
        ):
            work = sum(task.workload for task in counted)
            assert isclose(kept, work, abs_tol=1e-9 * (1 + self.total_work)), (kept, work)
        use = [(task.workload * task.spec.slots, task.placed) for task in tasks]
        unplaced, total = sum(work for work, placed in use if not placed), sum(w for w, _ in use)
        assert isclose(self.unplaced_use(SLOTS), unplaced, abs_tol=1e-9 * (1 + total))

    def _measure(self, parents_first: Sequence[Task], estimates: Workloads) -> None:
        """Estimate these tasks, which include all of their own descendants, and add them up."""
        self.revision += 1
        for task in reversed(parents_first):
            self._estimate(task, estimates)
        for task in parents_first:
            task.parents = self._most_urgent_first(task.parents)
            self.critical_path = max(self.critical_path, -task.urgency[0])
            self._add_work(task, task.workload)
            if _is_in_frontier(task):
                self.frontier.append(task.urgency)
        self.frontier.sort()
        self._lightest_paths = []

    def _remeasure_next_part(self, estimates: Workloads) -> Sequence[Task]:
        """Do the next part of a large workflow, and return the tasks that it measured."""
        count = len(self._tasks)
        sweep = self.sweep = self.sweep or Sweep(count, count, estimates.revision)
        if not sweep.to_measure:
            for task in self._part_before(sweep.to_sort):
                task.parents = self._most_urgent_first(task.parents)
                sweep.to_sort -= 1
            if not sweep.to_sort:
                self.measured_with, self.sweep = sweep.revision, None
            return ()
        self.revision += 1
        part = self._part_before(sweep.to_measure)
        for task in reversed(part):
            self._estimate_again(task, estimates)
            sweep.longest_path = max(sweep.longest_path, -task.urgency[0])
        self.unplaced_work = max(0.0, self.unplaced_work)
        self._lightest_paths = []
        sweep.to_measure -= len(part)
        if not sweep.to_measure:
            self.critical_path = sweep.longest_path
        return part

    def _estimate_again(self, task: Task, estimates: Workloads) -> None:
        workload = task.workload
        if _is_in_frontier(task):
            self.move_frontier(task, enters=False)
        self._estimate(task, estimates)
        if _is_in_frontier(task):
            self.move_frontier(task, enters=True)
        self._add_work(task, task.workload - workload)

    def _part_before(self, end: int) -> list[Task]:
        return self.parents_first[max(0, end - _TASKS_AT_ONCE) : end]

    def _estimate(self, task: Task, estimates: Workloads) -> None:
        """Estimate a task whose children have been estimated already."""
        tasks = self._tasks
        task.workload = estimates.workload(task)
        task.children = children = self._most_urgent_first(task.children)
        task.path_after = -tasks[children[0]].urgency[0] if children else 0.0
        task.work_after = 0.0
        for position in children:
            child = tasks[position]
            task.work_after += (child.workload + child.work_after) / len(child.parents)
        task.urgency = _urgency(task)

    def _most_urgent_first(self, positions: Sequence[int]) -> tuple[int, ...]:
        if len(positions) < 2:
            return tuple(positions)
        return tuple(sorted(positions, key=lambda position: self._tasks[position].urgency))

    def _add_work(self, task: Task, work: float) -> None:
        self.total_work += work
        if not task.done:
            self.unfinished_work += work
        if not task.placed:
            self.unplaced_work += work
            if task.spec.slots > 1 or task.spec.resources:
                self.add_unplaced_use(task, work)


def _urgency(task: Task) -> tuple[float, int]:
    return -(task.workload + task.path_after), task.position


def _is_in_frontier(task: Task) -> bool:
    return not (task.placed or task.unplaced_parents)
