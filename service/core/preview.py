"""A pool's workflows as a request will leave them, for checking it before anything is applied."""

from collections import ChainMap

from service.core.dag import Dag
from service.core.events import TasksAdded, WorkflowSubmitted
from service.core.pool import Pool
from service.core.task import Task
from service.core.workflow import Workflow, unknown_task


class Outline:
    """The parts of a workflow that checks read. The request's own tasks are stand-ins."""

    def __init__(self, source: Workflow | WorkflowSubmitted) -> None:
        known = source if isinstance(source, Workflow) else None
        self.id = source.id if isinstance(source, Workflow) else source.workflow_id
        self.arrival = source.arrival if isinstance(source, Workflow) else source.time
        self.open, self.engine = source.open, source.engine
        self.lapsed, self.ended = (known.lapsed, known.ended) if known else (False, None)
        self.task_count, self.edge_count = (known.task_count, known.edge_count) if known else (0, 0)
        self.by_id: ChainMap[str, Task] = ChainMap({}, known.by_id if known else {})

    def task(self, task_id: str) -> Task:
        if (task := self.by_id.get(task_id)) is None:
            raise unknown_task(self.id, task_id)
        return task

    def add(self, dag: Dag) -> None:
        for spec in dag.specs:
            self.by_id[spec.id] = Task(self.id, self.task_count, spec.id, spec, spec, 0.0, 0.0)
            self.task_count += 1
            self.edge_count += len(spec.parents)


class Preview:
    """Finds workflows as `Pool` does, counting the events that it has been shown."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._outlines: dict[str, Outline] = {}

    def find(self, workflow_id: str) -> Outline | None:
        if workflow_id in self._outlines or self._pool.find(workflow_id):
            return self.workflow(workflow_id)
        return None

    def workflow(self, workflow_id: str) -> Outline:
        if workflow_id not in self._outlines:
            self._outlines[workflow_id] = Outline(self._pool.workflow(workflow_id))
        return self._outlines[workflow_id]

    def show(self, event: WorkflowSubmitted | TasksAdded) -> None:
        if isinstance(event, WorkflowSubmitted):
            self._outlines[event.workflow_id] = Outline(event)
        self.workflow(event.workflow_id).add(event.dag)
