"""One workflow's graph and progress, and the sums over them that policies read."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal

from service.core.dag import Dag
from service.core.errors import NotFoundError
from service.core.events import WorkflowSubmitted
from service.core.forecast.estimates import Estimates
from service.core.forecast.horizon import Horizon
from service.core.task import Task

WorkflowStatus = Literal["running", "finished", "cancelled", "abandoned"]

# Paths are measured again after one change for this many tasks, so a change costs a constant.
_TASKS_PER_CHANGE = 32
# A larger workflow is measured again in parts, so that no request waits for the whole.
_TASKS_AT_ONCE = 2000
_URGENCY = attrgetter("urgency")


@dataclass(slots=True)
class Sweep:
    """From the exits to the entries. Each task's parents are then sorted by their new paths."""

    to_measure: int
    to_sort: int
    # Of the estimates when it began. None if the graph has grown since.
    revision: int | None
    longest_path: float = 0.0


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
        self.unfinished_tasks = self.cancelled_tasks = self.edge_count = self.reference_count = 0
        self.total_work = self.unplaced_work = self.unfinished_work = self.critical_path = 0.0
        # The urgencies of the unplaced tasks whose parents are all placed, most urgent first.
        self.frontier: list[tuple[float, int]] = []
        self.parents_first: list[Task] = []
        self.horizon = Horizon(arrival)
        self.sweep: Sweep | None = None
        self._lightest_paths: list[float] = []
        self._changes = 0
        revision = estimates.revision
        self.add(dag, estimates)
        # The estimates that the paths were measured with. None once the graph has outgrown them.
        self._measured_with: int | None = revision

    @classmethod
    def of(cls, event: WorkflowSubmitted, estimates: Estimates) -> "Workflow":
        """Build it with the event's own estimates, or else with these."""
        if event.estimates:
            estimates = Estimates.of_workloads(event.estimates)
        workflow = cls(event.workflow_id, event.dag, event.time, event.open, estimates)
        workflow.plan = event.plan
        return workflow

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
        placed = self.horizon.time
        if placed is None:
            placed = self.horizon.work_out(self.on_machines.values(), fastest)
        unplaced = now - self.frontier[0][0] / fastest if self.frontier else now
        return placed if placed > unplaced else unplaced

    def lightest_path_after(self, task: Task) -> float:
        """The lightest path from one of the task's children to an exit."""
        if not self._lightest_paths:
            self._lightest_paths = paths = [0.0] * len(self.tasks)
            for each in reversed(self.parents_first):
                through = (child.workload + paths[child.position] for child in each.children)
                paths[each.position] = min(through, default=0.0)
        return self._lightest_paths[task.position]

    def add(self, dag: Dag, estimates: Estimates) -> None:
        """Earlier tasks' paths do not count the new ones until `keep_measured` gets to them."""
        first = len(self.tasks)
        added = [
            Task(self, first + position, spec.id, spec, spec, dag.workloads[position], self.arrival)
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
        self.parents_first += in_order
        self.unfinished_tasks += len(added)
        self.reference_count += dag.reference_count
        self._measure(in_order, estimates)
        self._measured_with = None
        if self.sweep:
            self.sweep.revision = None
        self._changes += len(added)

    def keep_measured(self, estimates: Estimates, added: int = 0) -> Sequence[Task]:
        """Count one change, and catch up with growth and estimates if due. Give those measured.

        A change that has `added` tasks pays for as many more.
        """
        self._changes += 1
        if self._measured_with == estimates.revision:
            return ()
        if self._changes * _TASKS_PER_CHANGE < min(len(self.tasks), _TASKS_AT_ONCE):
            return ()
        self._changes = 0
        self.horizon.forget()
        if len(self.tasks) > _TASKS_AT_ONCE:
            measured: list[Task] = []
            for _ in range(1 + added * _TASKS_PER_CHANGE // _TASKS_AT_ONCE):
                if self._measured_with != estimates.revision:
                    measured += self._sweep_on(estimates)
            return measured
        self.total_work = self.unplaced_work = self.unfinished_work = self.critical_path = 0.0
        self.frontier = []
        self._measure(self.parents_first, estimates)
        self._measured_with = estimates.revision
        return self.tasks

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
        if not done:
            self.horizon.note(task, task.machine, fastest)

    def shift_arrival(self, seconds: float) -> None:
        self.arrival += seconds
        has_ended_tasks = self.unfinished_tasks < len(self.tasks)
        self.last_finish = max(self.arrival, self.last_finish) if has_ended_tasks else self.arrival
        self.horizon = Horizon(self.arrival)
        self.horizon.forget()

    def take_apart(self) -> Iterator[None]:
        """Break its cycles, a task at each step, so that it is freed without the collector."""
        self.on_machines.clear()
        self.horizon.forget()
        while self.tasks:
            task = self.tasks.pop()
            del self.by_id[task.id]
            task.parents, task.children = [], []
            task.ahead = task.behind = None
            yield
        while self.parents_first:
            self.parents_first.pop()
            yield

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
            _estimate(task, estimates)
        for task in parents_first:
            if len(task.parents) > 1:
                task.parents.sort(key=_URGENCY)
            if -task.urgency[0] > self.critical_path:
                self.critical_path = -task.urgency[0]
            self._add_work(task, task.workload)
            if not (task.placed or task.unplaced_parents):
                self.frontier.append(task.urgency)
        self.frontier.sort()
        self._lightest_paths = []

    def _sweep_on(self, estimates: Estimates) -> Sequence[Task]:
        """Do the next part of a large workflow."""
        count = len(self.tasks)
        sweep = self.sweep = self.sweep or Sweep(count, count, estimates.revision)
        if not sweep.to_measure:
            for task in self._part_before(sweep.to_sort):
                task.parents.sort(key=_URGENCY)
                sweep.to_sort -= 1
            if not sweep.to_sort:
                self._measured_with, self.sweep = sweep.revision, None
            return ()
        part = self._part_before(sweep.to_measure)
        for task in reversed(part):
            workload, is_next = task.workload, not (task.placed or task.unplaced_parents)
            if is_next:
                self._move_frontier(task, enters=False)
            _estimate(task, estimates)
            if is_next:
                self._move_frontier(task, enters=True)
            self._add_work(task, task.workload - workload)
            sweep.longest_path = max(sweep.longest_path, -task.urgency[0])
        self.unplaced_work = max(0.0, self.unplaced_work)
        self._lightest_paths = []
        sweep.to_measure -= len(part)
        if not sweep.to_measure:
            self.critical_path = sweep.longest_path
        return part

    def _part_before(self, end: int) -> list[Task]:
        return self.parents_first[max(0, end - _TASKS_AT_ONCE) : end]

    def _add_work(self, task: Task, work: float) -> None:
        self.total_work += work
        if not task.done:
            self.unfinished_work += work
        if not task.placed:
            self.unplaced_work += work


def _estimate(task: Task, estimates: Estimates) -> None:
    """From its children, which have been estimated already."""
    task.workload = estimates.workload(task.spec, task.guess)
    if len(task.children) > 1:
        task.children.sort(key=_URGENCY)
    task.path_after = -task.children[0].urgency[0] if task.children else 0.0
    task.work_after = 0.0
    for child in task.children:
        task.work_after += (child.workload + child.work_after) / len(child.parents)
    task.urgency = (-(task.workload + task.path_after), task.position)
