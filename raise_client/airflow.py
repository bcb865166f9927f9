"""An Airflow 3 executor that has the service order and place Celery's tasks.

    [core]
    executor = raise_client.airflow.RaiseExecutor

    [raise]
    url = http://127.0.0.1:8000

See docs/guides/airflow.md.
"""

import hashlib
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from airflow.exceptions import AirflowConfigException
from airflow.executors.executor_loader import ExecutorLoader
from airflow.executors.workloads import ExecuteTask
from airflow.models.taskinstancekey import TaskInstanceKey
from airflow.providers.celery.executors.celery_executor import CeleryExecutor
from airflow.utils.session import create_session
from celery.backends.base import BaseKeyValueStoreBackend
from celery.backends.database import DatabaseBackend
from celery.states import READY_STATES
from sqlalchemy.orm import object_session

from raise_client import ConfigurationError
from raise_client._engines import airflow_database as database
from raise_client._engines.airflow_dispatcher import Dispatcher
from raise_client._engines.airflow_settings import Options
from raise_client._engines.airflow_sleep import IdleSleep

__all__ = ["RaiseExecutor"]

_SECONDS_BETWEEN_ELECTIONS = 2.0
_SECONDS_AFTER_A_FAULT = 30.0
# Airflow asks any other result backend task by task, from forked processes.
_BULK_BACKENDS = (BaseKeyValueStoreBackend, DatabaseBackend)


def _default_name() -> str:
    """Name this Airflow by its database. Two with one name would cancel each other's runs."""
    with create_session() as session:
        url = session.get_bind().url
    place = f"{url.host}:{url.port}/{url.database}"
    return f"airflow-{hashlib.sha256(place.encode()).hexdigest()[:10]}"


class RaiseExecutor(CeleryExecutor):
    """Holds each ready task until the service names a worker, and sends it to that worker's queue.

    Of several schedulers, the one that has run longest queues all tasks, and the others stand by.
    Outside a scheduler, as in `dag.test()`, this is Celery's executor.

    A DAG run is the workflow `DAG/RUN@START`, and a cleared run that had ended gets a new one. Only
    a sensor in `poke` mode keeps its slot. Callbacks, and tasks of a queue that no known worker
    has, go straight to Celery. A short task keeps its slot until Celery reports its end. After a
    fault of the executor's own, Celery gets the held tasks, and the executor starts afresh after 30
    s.
    """

    supports_multi_team = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Celery's executor would fork to send tasks, which is not safe beside threads.
        self._sync_parallelism = 1
        self._options: Options | None = None
        self._dispatcher: Dispatcher | None = None
        self._is_standby = False
        # Held tasks are not among `queued_tasks`, and so do not count against `parallelism`.
        self._held: dict[Any, Any] = {}
        self._worker_queues: dict[Any, str] = {}
        self._queued_timeout = float(self.conf.get("scheduler", "task_queued_timeout"))
        self._next_election = self._next_renewal = 0.0
        self._idle_sleep = IdleSleep(self._has_a_task_ended)

    def start(self) -> None:
        super().start()
        if self.job_id is None:
            return
        names = {*Options.model_fields, *(self.conf.getsection("raise") or ())}
        try:
            section = {name: self.conf.get("raise", name, fallback="") for name in names}
            self._options = Options.of(section | {"engine": section["engine"] or _default_name()})
        except ConfigurationError as error:
            raise AirflowConfigException(error.detail) from None
        self._idle_sleep.install()
        with self._falling_back():
            self._elect(self._options)

    def end(self, synchronous: bool = False) -> None:
        # The next scheduler may have another executor, which would wait for Celery to run these.
        with self._falling_back():
            self._give_back_held()
            if self._dispatcher:
                self._dispatcher.close()
        super().end(synchronous)

    def queue_workload(self, workload: Any, session: Any) -> None:
        if not (self._dispatcher and isinstance(workload, ExecuteTask)):
            super().queue_workload(workload, session)
            return
        self._held[workload.ti.key] = workload
        with self._falling_back():
            self._dispatcher.hold(workload.ti)

    def heartbeat(self) -> None:
        super().heartbeat()
        if self._options is None:
            return
        with self._falling_back():
            if time.monotonic() >= self._next_election:
                self._elect(self._options)
            if self._dispatcher:
                self._dispatcher.step()
            self._renew_queued_times()
        self.trigger_tasks(self.parallelism - len(self.running))

    @property
    def slots_available(self) -> int:
        return 0 if self._is_standby else int(super().slots_available)

    def has_task(self, task_instance: Any) -> bool:
        return task_instance.key in self._held or bool(super().has_task(task_instance))

    def revoke_task(self, *, ti: Any) -> None:
        super().revoke_task(ti=ti)
        self.forget(ti.key)

    def try_adopt_task_instances(self, tis: Sequence[Any]) -> Any:
        """Adopt the tasks that have started, and have Airflow queue the others anew.

        Nothing tells a task that was held from one that waits in Celery. If both its old and its
        new message reach a worker, Airflow's API lets only one of them start.
        """
        if not tis:
            return []
        again = database.schedule_again([ti.id for ti in tis], object_session(tis[0]))
        if old := [ti.external_executor_id for ti in tis if ti.id in again]:
            try:
                self.celery_app.control.revoke([*filter(None, old)])
            except Exception as error:
                self.log.warning("Could not revoke the old messages of queued tasks: %r", error)
        return super().try_adopt_task_instances([ti for ti in tis if ti.id not in again])

    def _send_workloads(self, workload_tuples_to_send: Sequence[Any]) -> None:
        # Only the message's queue changes, so a retry is placed afresh.
        super()._send_workloads(
            [
                (key, self._with_new_token(workload), self._worker_queues.get(key, queue), team)
                for key, workload, queue, team in workload_tuples_to_send
            ]
        )
        for key, *_ in workload_tuples_to_send:
            if key not in self.queued_tasks:
                self._worker_queues.pop(key, None)

    # The next five are the dispatcher's, as `airflow_attempts.Executor` describes them.

    def release(self, key: Any, queue: str | None = None) -> None:
        if workload := self._held.pop(key, None):
            self.queued_tasks[key] = workload
            if queue:
                self._worker_queues[key] = queue

    def forget(self, key: Any) -> None:
        for each in (self._held, self._worker_queues, self.queued_tasks, self.workloads):
            each.pop(key, None)
        self.running.discard(key)

    def is_released(self, key: Any) -> bool:
        return key in self.running or key in self.queued_tasks

    def celery_id(self, key: Any) -> str | None:
        return self.workloads[key].task_id if key in self.workloads else None

    def warn(self, key: Any, message: str) -> None:
        self.log.warning("%s.%s in %s: %s", key.dag_id, key.task_id, key.run_id, message)
        database.add_to_audit_log(key, message)

    @contextmanager
    def _falling_back(self) -> Iterator[None]:
        """On any fault, leave all tasks to Celery, and begin afresh a little later."""
        try:
            yield
        except Exception:
            self.log.exception("RaiseExecutor has failed, so Celery places tasks for a while")
            self._is_standby = False
            self._next_election = time.monotonic() + _SECONDS_AFTER_A_FAULT
            for key in list(self._held):
                self.release(key)
            self._close_dispatcher()

    def _has_a_task_ended(self) -> bool:
        """Ask Celery, and leave the result, or the error, for the next heartbeat to find."""
        with suppress(Exception):
            is_cheap = isinstance(self.celery_app.backend, _BULK_BACKENDS)
            if is_cheap and self._dispatcher and self.workloads:
                states = self.bulk_state_fetcher.get_many(self.workloads.values())
                return any(state in READY_STATES for state, _ in states.values())
        return False

    def _elect(self, options: Options) -> None:
        """Lead or stand by. A session needs all of the tasks, and its engine name for itself."""
        self._next_election = time.monotonic() + _SECONDS_BETWEEN_ELECTIONS
        leader, was_standby = database.oldest_live_scheduler(), self._is_standby
        self._is_standby = leader not in (None, self.job_id)
        if self._is_standby and not was_standby:
            self.log.info("Standing by, while the scheduler with job id %s queues tasks", leader)
            self._give_back_held()
            self._close_dispatcher()
        elif not (self._is_standby or self._dispatcher):
            self.log.info("Queueing tasks through the pool %r at %s", options.pool, options.url)
            self._take_over()
            self._dispatcher = Dispatcher(self, options, self.celery_app, self._idle_sleep.wake)
            keys = (*self.running, *self.queued_tasks)
            self._dispatcher.start([key for key in keys if isinstance(key, TaskInstanceKey)])

    def _take_over(self) -> None:
        """Adopt other schedulers' tasks now. Airflow looks for orphans only every five minutes."""
        names = {self.name.alias or type(self).__name__, self.name.module_path, type(self).__name__}
        if ExecutorLoader.get_default_executor_name() == self.name:
            names.add(None)
        with database.instances_of_other_schedulers(self.job_id) as found:
            ours = [ti for ti in found if ti.executor in names]
            for ti in {*ours} - {*self.try_adopt_task_instances(ours)}:
                ti.queued_by_job_id = self.job_id

    def _give_back_held(self) -> None:
        waiting = self._held | self.queued_tasks
        with create_session() as session:
            database.schedule_again([w.ti.id for w in waiting.values()], session, self.job_id)
        for key in waiting:
            self.forget(key)

    def _close_dispatcher(self) -> None:
        if self._dispatcher:
            # Closing waits for the service, which the scheduler's loop must not.
            threading.Thread(target=self._dispatcher.close, name="raise-close", daemon=True).start()
            self._dispatcher = None

    def _renew_queued_times(self) -> None:
        """Keep `task_queued_timeout` from the tasks that have not gone to Celery."""
        if time.monotonic() >= self._next_renewal:
            self._next_renewal = time.monotonic() + self._queued_timeout / 8
            ids = [each.ti.id for each in (*self._held.values(), *self.queued_tasks.values())]
            database.renew_queued_times(ids, older_than=self._queued_timeout / 8)

    def _with_new_token(self, workload: Any) -> Any:
        """Renew a task's token for Airflow's API, which expires after `task_queued_timeout`."""
        if isinstance(workload, ExecuteTask) and workload.token:
            workload.token = workload.generate_token(str(workload.ti.id), self.jwt_generator)
        return workload
