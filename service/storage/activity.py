"""A pool's latest ends, for the status page. It is rebuilt from the entries after a snapshot."""

from collections import deque
from typing import NamedTuple

from service.core.events import Event, TaskFinished
from service.core.pool import Pool
from service.core.task import Task
from service.core.workflow import Workflow

_WORKFLOWS_KEPT, _TASKS_KEPT = 200, 600


class Flowtime(NamedTuple):
    finished_at: float
    flowtime: float
    lower_bound: float


class Run(NamedTuple):
    machine_id: str
    workflow_id: str
    task_id: str
    start: float
    finish: float

    @classmethod
    def of(cls, task: Task, machine_id: str) -> "Run":
        return cls(machine_id, task.workflow.id, task.id, task.start, task.finish)


class Activity:
    def __init__(self) -> None:
        self.flowtimes: deque[Flowtime] = deque(maxlen=_WORKFLOWS_KEPT)
        self.runs: deque[Run] = deque(maxlen=_TASKS_KEPT)

    def note(self, pool: Pool, event: Event, finished: Workflow | None) -> None:
        if isinstance(event, TaskFinished):
            workflow = finished or pool.running.get(event.workflow_id)
            workflow = workflow or pool.finished.get(event.workflow_id)
            task = workflow.by_id.get(event.task_id) if workflow else None
            if task and task.ran_on:
                self.runs.append(Run.of(task, task.ran_on.id))
        if finished and finished.counted:
            self.flowtimes.append(Flowtime(finished.last_finish, *finished.counted))
