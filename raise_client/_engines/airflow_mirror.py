"""Keeps a session in step with Airflow's database: the runs, their tasks, and attempts' ends."""

import time
from collections.abc import Collection, Mapping
from typing import Any

from raise_client import ConfigurationError
from raise_client._engines import airflow_database as database
from raise_client._engines.airflow_attempts import Attempt, Executor
from raise_client._engines.airflow_dags import DagRun, Instance, InstanceKey
from raise_client._engines.airflow_runs import Run, TaskKey
from raise_client._engines.airflow_settings import Needs, Options
from raise_client.adapters import Session, Task

# The executor hears nothing of a task that is skipped, cleared or marked by a user.
_SECONDS_BETWEEN_FULL_READS = 10.0
# A worker can stay busy for seconds after a success, so a short task ends only when Celery says so.
# A long task ends at once, or its children would be placed by an estimate that may be far off.
_SHORT_TASK_SECONDS = 60.0


def name_of(key: Any) -> InstanceKey:
    return InstanceKey(key.dag_id, key.task_id, key.run_id, key.map_index)


class DatabaseMirror:
    def __init__(self, session: Session[TaskKey], executor: Executor, options: Options) -> None:
        self.attempts: dict[InstanceKey, Attempt] = {}
        self.by_task: dict[Task[TaskKey], Attempt] = {}
        # The attempts that are no longer held.
        self.released: set[Attempt] = set()
        self._session, self._executor, self._options = session, executor, options
        self._runs: dict[tuple[str, str], Run] = {}
        self._next_read: dict[Run, float] = {}

    def restore(self, keys: Collection[Any]) -> None:
        """Record every running run, and the tasks that Celery has under these keys.

        The first sync cancels any workflow that it does not list.
        """
        for running in database.running_runs():
            self.track(running)
        rows = database.read_instances([name_of(key) for key in keys])
        for key in keys:
            row, run = rows.get(name_of(key)), self._runs.get((key.dag_id, key.run_id))
            if row and run and row.try_number == key.try_number and row.key in run.tasks:
                attempt = self._add(Attempt(run, run.tasks[row.key], key, row))
                attempt.released_at = row.queued_dttm.timestamp() if row.queued_dttm else 0.0
                self.released.add(attempt)

    def track(self, row: DagRun, suffix: str = "") -> Run:
        dag = database.read_dag(row.created_dag_version_id)
        owner = dag.owner if self._options.share_by_owner else None
        run = self._runs[row.dag_id, row.run_id] = Run(self._session, row, dag, owner, suffix)
        self._read_whole(run)
        self._session.announce(run.workflow)
        return run

    def is_tracked(self, run: Run) -> bool:
        return run in self._next_read

    def follow(self, arrivals: Mapping[InstanceKey, Any]) -> list[Attempt]:
        """Report all that has ended, and return an attempt for each task instance that is ready.

        Only the rows that this concerns are read, and each whole run now and then.
        """
        is_released = self._executor.is_released
        ended = {each for each in self.released if not is_released(each.key)}
        ended |= {self.attempts[name] for name in arrivals if name in self.attempts}
        rows = database.read_instances({*arrivals, *(each.name for each in ended)})
        for attempt in ended:
            self.end(attempt, rows.get(attempt.name))
        self._follow_runs({(name.dag_id, name.run_id) for name in arrivals})
        ready = [self._take_in(each, rows.get(name)) for name, each in arrivals.items()]
        attempts = [each for each in ready if each]
        # Airflow can be ahead of Celery, and some parents never come to the executor.
        parents = {name: a.run for a in attempts for name in a.run.unfinished_parents(a.name)}
        rows = database.read_instances(parents)
        for name, run in parents.items():
            self._compare(run, name, rows.get(name))
        return [each for each in attempts if self.attempts.get(each.name) is each]

    def release(self, attempt: Attempt, queue: str | None = None) -> None:
        attempt.released_at = time.time()
        self.released.add(attempt)
        self._executor.release(attempt.key, queue)

    def drop(self, attempt: Attempt, row: Instance | None) -> None:
        """End an attempt that Celery will never report."""
        self._executor.forget(attempt.key)
        self.end(attempt, row)

    def end(self, attempt: Attempt, row: Instance | None) -> None:
        del self.attempts[attempt.name], self.by_task[attempt.task]
        self.released.discard(attempt)
        attempt.report_end(self._session, row)
        if self.is_tracked(attempt.run):
            attempt.run.follow(attempt.name, row)

    def untrack(self, run: Run, has_succeeded: bool = False) -> None:
        """End a run's workflow, and leave to Celery what it still holds."""
        rows = self._read_whole(run)
        for name, task in list(run.tasks.items()):
            attempt, row = self.attempts.get(name), rows.get(name)
            if attempt is None or attempt.task is not task:
                continue
            if attempt.released_at is None:
                self.release(attempt)
            elif row and row.state == "success":
                self.end(attempt, row)
        run.end(has_succeeded)
        del self._runs[run.row.dag_id, run.row.run_id], self._next_read[run]

    def _follow_runs(self, wanted: set[tuple[str, str]]) -> None:
        rows, now = database.read_runs(wanted | self._runs.keys()), time.monotonic()
        for name, run in list(self._runs.items()):
            row = rows.get(name)
            if row is None or row.start_date != run.row.start_date:
                self.untrack(run)
            elif row.state != "running":
                self.untrack(run, has_succeeded=row.state == "success")
            elif now >= self._next_read[run]:
                self._read_whole(run)
        for name in wanted - self._runs.keys():
            if name in rows and rows[name].state == "running":
                self.track(rows[name])

    def _take_in(self, ti: Any, row: Instance | None) -> Attempt | None:
        run = self._runs.get((ti.dag_id, ti.run_id))
        if not (run and row and (row.id, row.state) == (ti.id, "queued")):
            self._executor.release(ti.key)  # Airflow refuses to start a task that is stale.
            return None
        if row.key not in run.tasks:
            self._read_whole(run)  # A mapped task has expanded.
        try:
            needs = Needs.of(ti.executor_config)
        except ConfigurationError as error:
            needs = Needs()
            self._executor.warn(ti.key, f"{error.detail}. The task runs without those settings")
        priority = database.read_dag(ti.dag_version_id).priority(ti.task_id, ti.priority_weight)
        task = run.task_for(row.key, ti.queue, needs)
        return self._add(Attempt(run, task, ti.key, row, ti.queue, priority, needs.are_special))

    def _add(self, attempt: Attempt) -> Attempt:
        self.attempts[attempt.name] = self.by_task[attempt.task] = attempt
        return attempt

    def _read_whole(self, run: Run) -> Mapping[InstanceKey, Instance]:
        self._next_read[run] = time.monotonic() + _SECONDS_BETWEEN_FULL_READS
        rows = database.instances_of(run.row)
        run.declare(rows)
        for name in list(run.tasks):
            self._compare(run, name, rows.get(name))
        return rows

    def _compare(self, run: Run, name: InstanceKey, row: Instance | None) -> None:
        attempt = self.attempts.get(name)
        if attempt is None or attempt.run is not run:
            run.follow(name, row)
        elif attempt.released_at is None:
            if not attempt.may_start(row):
                self.drop(attempt, row)
        elif row and row.state == "success" and (row.duration or 0.0) > _SHORT_TASK_SECONDS:
            self.end(attempt, row)
        elif attempt.is_abandoned(row):
            self.drop(attempt, row)
