"""The one state machine: the server, the simulator, the trainer and recovery all apply it."""

from collections import deque
from typing import NamedTuple

from service.core.errors import NotFoundError
from service.core.events import (
    Clock,
    Event,
    MachinesDeclared,
    TaskAssigned,
    TaskFinished,
    WorkflowSubmitted,
)
from service.core.machines import Fleet
from service.core.workflow import Task, Workflow

# Finished workflows are forgotten, oldest first, once they hold more tasks than this.
FINISHED_TASKS_KEPT = 200_000
_ARRIVALS_REMEMBERED = 32


class _Arrival(NamedTuple):
    time: float
    work: float
    critical_path: float


class Pool:
    """One set of machines and the workflows on them.

    `apply` never refuses: `service.core.commands` checks a request and turns it into events first.
    """

    def __init__(self, finished_tasks_kept: int = FINISHED_TASKS_KEPT) -> None:
        self.clock: Clock | None = None
        self.now = 0.0
        self.first_arrival: float | None = None
        self.fleet = Fleet()
        self.running: dict[str, Workflow] = {}
        self.finished: dict[str, Workflow] = {}
        self.unplaced_work = 0.0
        self.assignment_count = 0
        self.finished_count = 0
        self.total_flowtime = 0.0
        self.total_lower_bound = 0.0
        self._arrivals: deque[_Arrival] = deque(maxlen=_ARRIVALS_REMEMBERED)
        self._recent_work = 0.0
        self._recent_critical_path = 0.0
        self._finished_tasks = 0
        self._finished_tasks_kept = finished_tasks_kept

    def find(self, workflow_id: str) -> Workflow | None:
        return self.running.get(workflow_id) or self.finished.get(workflow_id)

    def workflow(self, workflow_id: str) -> Workflow:
        workflow = self.find(workflow_id)
        if workflow is None:
            raise NotFoundError(
                "unknown_workflow",
                f"this pool has no workflow {workflow_id!r}; check the id and the pool, "
                "and POST /workflows first (long-finished workflows are forgotten)",
            )
        return workflow

    def lower_bound(self, workflow: Workflow) -> float | None:
        """The flowtime that no scheduler can beat: the longest path at the fastest speed."""
        return workflow.dag.critical_path / self.fleet.fastest if self.fleet.machines else None

    @property
    def typical_span(self) -> float:
        """The mean lower bound of recent workflows: the pool's own unit of time. Never zero."""
        return max(self._recent_critical_path / self.fleet.fastest, 1e-30)

    def recent_load(self, now: float) -> float:
        """Recently arriving work over the pool's capacity."""
        # The added span stands for the gap before the oldest arrival, and tames a first burst.
        seconds = max(0.0, now - self._arrivals[0].time) + self.typical_span
        return self._recent_work / (seconds * self.fleet.capacity)

    def apply(self, event: Event) -> Workflow | None:
        """Change the state. Return the workflow that this event completed, if any."""
        if isinstance(event, MachinesDeclared):
            self._declare(event)
            return None
        if event.time > self.now:
            self.now = event.time
        if isinstance(event, TaskAssigned):
            self._assign(event)
        elif isinstance(event, TaskFinished):
            return self._finish(event)
        else:
            self._submit(event)
        return None

    def _declare(self, event: MachinesDeclared) -> None:
        self.clock = event.clock
        self.fleet.declare(event.machines)
        for workflow in self.running.values():
            workflow.forget_projection()

    def _submit(self, event: WorkflowSubmitted) -> None:
        # A journal written under a shorter retention may reuse an id that is still kept here.
        if event.workflow_id in self.finished:
            self._forget(event.workflow_id)
        dag = event.dag
        self.running[event.workflow_id] = Workflow(event.workflow_id, dag, event.time)
        self.unplaced_work += dag.total_work
        if self.first_arrival is None:
            self.first_arrival = event.time
        arrivals = self._arrivals
        arrivals.append(_Arrival(event.time, dag.total_work, dag.critical_path))
        self._recent_work = sum(arrival.work for arrival in arrivals)
        self._recent_critical_path = sum(a.critical_path for a in arrivals) / len(arrivals)

    def _assign(self, event: TaskAssigned) -> None:
        workflow = self.running[event.workflow_id]
        task = workflow.task(event.task_id)
        task.assignment = event
        self.fleet.by_id[event.machine_id].enqueue(task, event.time)
        workflow.mark_queued(task, self.fleet.fastest)
        self._count_as_placed(task)
        self.assignment_count += 1

    def _finish(self, event: TaskFinished) -> Workflow | None:
        workflow = self.running[event.workflow_id]
        task = workflow.task(event.task_id)
        if task.machine:
            task.machine.dequeue(task, event.time)
        else:
            self._count_as_placed(task)
        workflow.mark_finished(task, event.time)
        flowtime = workflow.flowtime
        if flowtime is None:
            return None
        self.finished[workflow.id] = self.running.pop(workflow.id)
        self.finished_count += 1
        self.total_flowtime += flowtime
        self.total_lower_bound += self.lower_bound(workflow) or 0.0
        self._finished_tasks += len(workflow.tasks)
        while self._finished_tasks > self._finished_tasks_kept and len(self.finished) > 1:
            self._forget(next(iter(self.finished)))
        if not self.running:
            self.unplaced_work = 0.0  # Drops the rounding error of the running sum.
        return workflow

    def _count_as_placed(self, task: Task) -> None:
        self.unplaced_work = max(0.0, self.unplaced_work - task.workload)

    def _forget(self, workflow_id: str) -> None:
        self._finished_tasks -= len(self.finished.pop(workflow_id).tasks)
