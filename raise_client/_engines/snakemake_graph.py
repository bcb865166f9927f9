"""Keeps a workflow's tasks in step with Snakemake's DAG."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from raise_client._engines.snakemake_jobs import (
    Job,
    JobKey,
    does_nothing,
    key_of,
    members,
    name_of,
    resources_ahead,
    type_of,
    workload_in,
)
from raise_client._engines.snakemake_nodes import Needs, Nodes
from raise_client.adapters import Session, Task, Workflow

# A job, and how many tasks have stood for it before.
TaskKey: TypeAlias = tuple[JobKey, int]


class _Described(NamedTuple):
    task: Task[TaskKey]
    needs: Needs | None
    workload: float | None


class Graph:
    """Every job is a task from the start, so that the service sees all the work that is ahead.

    The service refuses a change to a task. So if a job turns out to need something else, once its
    inputs exist or on a retry, its task is cancelled and another takes its place.
    """

    def __init__(
        self, session: Session[TaskKey], workflow: Workflow[TaskKey], dag: Any, nodes: Nodes
    ) -> None:
        self._session, self._workflow, self._dag, self._nodes = session, workflow, dag, nodes
        self._current: dict[JobKey, _Described] = {}
        self._revisions: Counter[JobKey] = Counter()
        self._group_keys: dict[int, JobKey] = {}

    def read_dag(self) -> None:
        """Add the jobs that are new, and leave out those that a checkpoint has made needless."""
        self._group_keys.clear()
        needed = (job for job in self._dag.needrun_jobs() if not does_nothing(job))
        jobs = {self._key_of(job): self._dag.get_job_group(job) or job for job in needed}
        for key, job in jobs.items():
            if key not in self._current:
                resources = resources_ahead(job)
                self._add(key, job, self._nodes.needs(job, resources), workload_in(resources))
        for key in self._current.keys() - jobs.keys():
            if self._current[key].task.status == "pending":
                self._session.skipped(self._current[key].task)
        if self._current:  # The service refuses a workflow without tasks.
            self._session.announce(self._workflow)

    def task_for(
        self, job: Job, needs: Needs | None, resources: Mapping[str, Any]
    ) -> Task[TaskKey]:
        """Return a task that describes a ready job as it now is."""
        key, workload = key_of(job), workload_in(resources)
        if known := self._current.get(key):
            is_true = needs is None or (known.needs, known.workload) == (needs, workload)
            if is_true and not known.task.has_ended:
                return known.task
            self._session.skipped(known.task)
            self._revisions[key] += 1
        return self._add(key, job, needs, workload)

    def close(self) -> None:
        """Say that the run has succeeded, whatever the tasks that are left were taken to be."""
        for known in self._current.values():
            if not known.task.has_ended:
                self._session.skipped(known.task)
        self._session.close_workflow(self._workflow)

    def _key_of(self, job: Job) -> JobKey:
        """Return the key of the job's group, or its own."""
        group = self._dag.get_job_group(job)
        if group is None:
            return key_of(job)
        if id(group) not in self._group_keys:
            self._group_keys[id(group)] = key_of(group)
        return self._group_keys[id(group)]

    def _add(
        self, key: JobKey, job: Job, needs: Needs | None, workload: float | None
    ) -> Task[TaskKey]:
        before = (each for member in members(job) for each in self._dag.job_dependencies(member))
        parents = dict.fromkeys(self._key_of(each) for each in before)
        parents.pop(key, None)
        revision, amounts = self._revisions[key], needs.amounts if needs else {}
        task = self._session.add_task(
            self._workflow,
            (key, revision),
            id=name_of(key) + (f"#{revision + 1}" if revision else ""),
            parents=[(each, self._revisions[each]) for each in parents],
            type=type_of(job),
            workload=workload,
            slots=int(amounts.get("slots", 1)),
            resources=amounts,
            labels=sorted(needs.labels) if needs else (),
            candidates=[needs.node] if needs and needs.node else None,
        )
        self._current[key] = _Described(task, needs, workload)
        return task
