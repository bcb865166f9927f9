"""A DAG run as a workflow: its tasks, and how Airflow's states become reports."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress

from raise_client import ConfigurationError
from raise_client._engines.airflow_dags import Dag, DagRun, Instance, InstanceKey
from raise_client._engines.airflow_settings import Needs, queue_label
from raise_client.adapters import Session, Task

# A task's key in the session: its workflow's first id, and its own id.
TaskKey = tuple[str, str]


def workflow_id(row: DagRun) -> str:
    """Return an id that a restarted scheduler finds again.

    A cancelled workflow never runs again, so a run that has ended and is cleared needs a new id.
    Airflow gives such a run a new start date.
    """
    start = row.start_date.strftime("%Y%m%dT%H%M%S.%f")[:-3] if row.start_date else ""
    return f"{row.dag_id}/{row.run_id}@{start}"


class Run:
    """A running DAG run. Its workflow stays open, since only Airflow can say how it has ended."""

    def __init__(
        self, session: Session[TaskKey], row: DagRun, dag: Dag, owner: str | None, suffix: str = ""
    ) -> None:
        self.row, self.dag, self.id = row, dag, workflow_id(row) + suffix
        arrival = row.start_date.timestamp() if row.start_date else None
        self.workflow = session.add_workflow(self.id, owner=owner, open=True, time=arrival)
        self.tasks: dict[InstanceKey, Task[TaskKey]] = {}
        self._session = session
        self._keys: dict[TaskKey, InstanceKey] = {}

    def declare(self, keys: Iterable[InstanceKey]) -> None:
        """Add the instances that are new. They depend on the DAG alone, as a restart needs."""
        for key in sorted(key for key in keys if key not in self.tasks):
            self.tasks[key] = self._task(key, *self._as_defined(key))

    def task_for(self, key: InstanceKey, queue: str, needs: Needs) -> Task[TaskKey]:
        """Return the task of an instance that is ready.

        A cluster policy or a new version of the DAG may have changed what it needs. The service
        takes no change to a task, so another then takes its place.
        """
        earlier, task = self.tasks.get(key), self._task(key, queue, needs)
        if earlier and earlier is not task:
            self._session.skipped(earlier)
        self.tasks[key] = task
        return task

    def unfinished_parents(self, key: InstanceKey) -> list[InstanceKey]:
        tasks = self.workflow.tasks
        parents = (each for each in self.tasks[key].parents if each in tasks)
        return [self._keys[each] for each in parents if not tasks[each].has_ended]

    def follow(self, key: InstanceKey, instance: Instance | None) -> None:
        """Report the state of an instance that the executor does not have. None: it is deleted."""
        task, state = self.tasks[key], instance.state if instance else "removed"
        if instance is None and key.map_index < 0 and key._replace(map_index=0) in self.tasks:
            del self.tasks[key]  # It has expanded, and its first instance has its task.
        elif state == "success":
            if task.status == "cancelled":
                self._session.reset(task)
            if not task.has_ended:
                self._session.finished(task)
        elif state in ("skipped", "removed", "failed", "upstream_failed"):
            self._session.cancelled(task)
        elif task.status != "pending":
            self._session.reset(task)

    def end(self, has_succeeded: bool) -> None:
        """Finish or cancel the workflow. A task that still runs keeps its machine."""
        if not has_succeeded:
            self._session.cancel_workflow(self.workflow, still_running=True)
            return
        for task in self.workflow.tasks.values():
            self._session.cancelled(task, still_running=True)
        self._session.close_workflow(self.workflow)

    def _as_defined(self, key: InstanceKey) -> tuple[str, Needs]:
        operator, needs = self.dag[key.task_id], Needs()
        # The error is reported once the task is ready.
        with suppress(ConfigurationError):
            needs = Needs.of(operator.executor_config)
        return operator.queue, needs

    def _task_id(self, task_id: str, index: int) -> str:
        return f"{task_id}[{index}]" if index or self.dag[task_id].is_mapped else task_id

    def _task(self, key: InstanceKey, queue: str, needs: Needs) -> Task[TaskKey]:
        index, is_empty = max(key.map_index, 0), self.dag[key.task_id].is_empty
        task_id = self._task_id(key.task_id, index)
        if (queue, needs) != self._as_defined(key):
            task_id += "#" + hashlib.sha256(repr((queue, needs)).encode()).hexdigest()[:8]
        self._keys[self.id, task_id] = key
        parents = self.dag.parents(key.task_id, index)
        return self.workflow.tasks.get((self.id, task_id)) or self._session.add_task(
            self.workflow,
            (self.id, task_id),
            id=task_id,
            parents=[(self.id, self._task_id(*parent)) for parent in parents],
            type=None if is_empty else f"{key.dag_id}.{key.task_id}",
            workload=0.0 if is_empty else needs.workload,
            size=needs.size,
            slots=needs.slots,
            resources=needs.resources.amounts,
            labels=sorted({queue_label(queue), *needs.labels}),
        )
