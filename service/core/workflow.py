"""One workflow's graph and progress."""

from math import inf
from typing import Literal

from service.core.dag import Dag
from service.core.errors import NotFoundError
from service.core.events import WorkflowSubmitted
from service.core.forecast.estimates import FrozenWorkloads
from service.core.forecast.paths import WorkflowPaths, Workloads
from service.core.forecast.run_times.runs import WorkflowRuns
from service.core.resources import Resources
from service.core.task import Task

WorkflowStatus = Literal["running", "finished", "cancelled", "abandoned"]


def unknown_task(workflow_id: str, task_id: str) -> NotFoundError:
    return NotFoundError(
        "unknown_task",
        f"workflow {workflow_id!r} has no task {task_id!r}; use an id that it was sent with",
    )


class Workflow:
    def __init__(
        self, workflow_id: str, dag: Dag, arrival: float, is_open: bool, estimates: Workloads
    ) -> None:
        self.id = workflow_id
        self.first_dag = dag
        self.arrival = self.last_finish = arrival
        self.open = is_open
        self.lapsed = False
        self.owner: str | None = None
        self.priority = 0.0
        self.deadline: float | None = None
        # When the last two were changed. Older changes are stale.
        self.amended_at = -inf
        # The engine that sent it, or its first ready task, to `/dispatch`.
        self.engine: str | None = None
        # The machine that `/plan` chose for each task.
        self.plan: dict[str, str] | None = None
        self.ended: Literal["cancelled", "abandoned"] | None = None
        # Silence about this workflow is expected until then.
        self.quiet_until = arrival
        # What it added to its pool's flowtime and lower bound, once it has finished.
        self.counted: tuple[float, float] | None = None
        self.tasks: list[Task] = []
        self.by_id: dict[str, Task] = {}
        self.on_machines: set[Task] = set()
        self.unfinished_tasks = self.cancelled_tasks = self.edge_count = self.reference_count = 0
        self.paths = WorkflowPaths(self.tasks)
        self.runs = WorkflowRuns()
        self.add(dag, estimates)

    @classmethod
    def of(cls, event: WorkflowSubmitted, estimates: Workloads) -> "Workflow":
        """Build a submitted workflow, with the event's own estimates if it has them."""
        if event.estimates:
            estimates = FrozenWorkloads(event.estimates)
        workflow = cls(event.workflow_id, event.dag, event.time, event.open, estimates)
        workflow.plan, workflow.owner, workflow.engine = event.plan, event.owner, event.engine
        workflow.priority, workflow.deadline = event.priority, event.deadline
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

    @property
    def task_count(self) -> int:
        return len(self.tasks)

    @property
    def critical_path(self) -> float:
        return self.paths.critical_path

    @property
    def total_work(self) -> float:
        return self.paths.total_work

    @property
    def mean_extras(self) -> Resources:
        return self.first_dag.mean_extras

    def task(self, task_id: str) -> Task:
        task = self.by_id.get(task_id)
        if task is None:
            raise unknown_task(self.id, task_id)
        return task

    def parents_of(self, task: Task) -> list[Task]:
        return [self.tasks[position] for position in task.parents]

    def children_of(self, task: Task) -> list[Task]:
        return [self.tasks[position] for position in task.children]

    def add(self, dag: Dag, estimates: Workloads) -> list[Task]:
        """Add tasks, whose parents may be old or new, and return them."""
        added = [
            Task(self.id, position, spec.id, spec, spec, guess, self.arrival, log_size)
            for position, (spec, guess, log_size) in enumerate(
                zip(dag.specs, dag.workloads, dag.log_sizes, strict=True), start=len(self.tasks)
            )
        ]
        self.tasks += added
        self.by_id.update((task.id, task) for task in added)
        for task in added:
            parents = [self.by_id[parent_id] for parent_id in dict.fromkeys(task.spec.parents)]
            task.parents = tuple([parent.position for parent in parents])
            self.edge_count += len(parents)
            for parent in parents:
                # Measuring makes it a tuple again, which the garbage collector passes over.
                if not isinstance(parent.children, list):
                    parent.children = [*parent.children]
                parent.children.append(task.position)
                task.unfinished_parents += not parent.done
                task.unplaced_parents += not parent.placed
        self.unfinished_tasks += len(added)
        self.reference_count += dag.reference_count
        self.runs.add_tasks(dag.specs)
        self.paths.add([added[position] for position in dag.order], estimates)
        return added

    def update_counts(self, task: Task) -> None:
        """Bring the counts and sums up to date after the task's machine or outcome has changed."""
        done = task.outcome is not None
        if (done or task.machine_id is not None) != task.placed:
            self._flip_placed(task)
        if done != task.done:
            task.done, step = done, -1 if done else 1
            self.unfinished_tasks += step
            self.paths.unfinished_work = max(0.0, self.paths.unfinished_work + step * task.workload)
            for position in task.children:
                self.tasks[position].unfinished_parents += step
        if task.machine_id:
            self.on_machines.add(task)
        else:
            self.on_machines.discard(task)

    def shift_arrival(self, seconds: float) -> None:
        self.arrival += seconds
        has_ended_tasks = self.unfinished_tasks < len(self.tasks)
        self.last_finish = max(self.arrival, self.last_finish) if has_ended_tasks else self.arrival

    def validate(self) -> None:
        tasks = self.tasks
        for task in tasks:
            parents = self.parents_of(task)
            assert task.done == (task.outcome is not None), task.key
            assert task.placed == (task.done or task.machine_id is not None), task.key
            assert not (task.machine_id and task.outcome == "finished"), task.key
            assert not (task.offer and (task.placed or self.ended)), task.key
            assert task.unfinished_parents == sum(not each.done for each in parents), task.key
            assert task.unplaced_parents == sum(not each.placed for each in parents), task.key
        assert self.on_machines == {task for task in tasks if task.machine_id}
        assert self.unfinished_tasks == sum(not task.done for task in tasks)
        assert self.cancelled_tasks == sum(task.outcome == "cancelled" for task in tasks)
        self.paths.validate()

    def _flip_placed(self, task: Task) -> None:
        task.placed = placed = not task.placed
        paths, step = self.paths, -1 if placed else 1
        paths.unplaced_work = max(0.0, paths.unplaced_work + step * task.workload)
        if task.spec.slots > 1 or task.spec.resources:
            paths.add_unplaced_use(task, step * task.workload)
        if task.unplaced_parents == 0:
            paths.move_frontier(task, enters=not placed)
        for child in self.children_of(task):
            was_next = child.unplaced_parents == 0
            child.unplaced_parents += step
            if not child.placed and was_next != (child.unplaced_parents == 0):
                paths.move_frontier(child, enters=not was_next)
