"""Offers ready tasks to the service, and carries out its orders on Celery's workers."""

import time
import uuid
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

from airflow.utils.session import create_session

from raise_client import RaiseError
from raise_client._engines import airflow_database as database
from raise_client._engines.airflow_attempts import Attempt, Executor
from raise_client._engines.airflow_dags import InstanceKey
from raise_client._engines.airflow_mirror import DatabaseMirror, name_of
from raise_client._engines.airflow_runs import Run, TaskKey
from raise_client._engines.airflow_settings import Options
from raise_client._engines.airflow_workers import Survey, WorkerWatch, logger
from raise_client.adapters import Cancel, Session, Start

# An answer that comes in this time need not wait for the scheduler's next loop.
_SECONDS_FOR_AN_ANSWER = 0.2
_SECONDS_FOR_FIRST_SURVEY = 20.0


class Dispatcher:
    """The executor's side of one session. Only the scheduler's thread calls it."""

    def __init__(
        self, executor: Executor, options: Options, celery_app: Any, wake: Callable[[], None]
    ) -> None:
        self._executor, self._options = executor, options
        self._session = Session[TaskKey](options.session_settings(), wake)
        self._mirror = DatabaseMirror(self._session, executor, options)
        self._watch = WorkerWatch(celery_app, options.worker_check_interval)
        self._arrivals: dict[InstanceKey, Any] = {}
        self._survey = Survey({}, {})
        self._served_queues: set[str] = set()
        # The session starts once the workers are known, or at this time.
        self._start_by: float | None = time.monotonic() + _SECONDS_FOR_FIRST_SURVEY

    def start(self, running: Collection[Any]) -> None:
        """Take up Airflow's present state, in which Celery has the tasks with these keys."""
        self._mirror.restore(running)
        self._watch.wanted = [*self._unlocated()]
        self._watch.start()

    def close(self) -> None:
        self._watch.stop()
        self._session.close(cancel=False)

    def hold(self, ti: Any) -> None:
        """Note a ready task. Airflow calls this with its pools locked, so the work comes later."""
        name = name_of(ti)
        earlier, attempt = self._arrivals.get(name), self._mirror.attempts.get(name)
        for stale in (earlier, attempt if attempt and attempt.released_at is None else None):
            if stale and stale.key != ti.key:
                self._executor.forget(stale.key)
        self._arrivals[name] = ti

    def step(self) -> None:
        """Report what has changed, and carry out the service's orders."""
        session, mirror = self._session, self._mirror
        if self._start_by and not self._watch.latest and time.monotonic() < self._start_by:
            return
        released = len(mirror.released)
        with session.batch():
            arrivals, self._arrivals = self._arrivals, {}
            ready = mirror.follow(arrivals)
            self._follow_workers()
            self._offer(ready)
        if self._start_by:
            self._start_by = None
            session.start()
        has_news = bool(ready) or len(mirror.released) < released
        slots = sum(worker.slots for worker in self._survey.workers.values())
        may_get_orders = has_news and len(mirror.released) < min(slots, len(mirror.attempts))
        orders = session.take_orders(wait=_SECONDS_FOR_AN_ANSWER if may_get_orders else 0.0)
        self._carry_out(orders)
        self._watch.wanted = [*self._unlocated()]

    def _offer(self, attempts: Iterable[Attempt]) -> None:
        for attempt in attempts:
            if attempt.has_special_needs or attempt.queue in self._served_queues:
                self._session.offer(attempt.task, priority=attempt.priority)
            else:
                # Celery keeps it for any worker of its queue, under Airflow's own timeout.
                self._session.reset(attempt.task)
                self._mirror.release(attempt)

    def _carry_out(self, orders: Sequence[Start[TaskKey] | Cancel[TaskKey]]) -> None:
        mirror = self._mirror
        attempts = {
            each.task: mirror.by_task[each.task] for each in orders if each.task in mirror.by_task
        }
        rows = database.read_instances([each.name for each in attempts.values()])
        cancelled: dict[Run, list[Attempt]] = {}
        for order in orders:
            attempt = attempts.get(order.task)
            if attempt is None:
                (self._session.cancelled if isinstance(order, Cancel) else self._session.reset)(
                    order.task
                )
            elif isinstance(order, Cancel):
                cancelled.setdefault(attempt.run, []).append(attempt)
            elif attempt.may_start(rows.get(attempt.name)):
                self._start(attempt, order)
            else:
                mirror.drop(attempt, rows.get(attempt.name))
        for run, its_attempts in cancelled.items():
            self._cancel(run, its_attempts)

    def _start(self, attempt: Attempt, order: Start[TaskKey]) -> None:
        machine = order.machine_id
        if machine is None and attempt.has_special_needs:
            # Its user's queue could give it to a worker that lacks what it needs.
            machine = self._session.least_busy_machine(attempt.task)
            if machine is None:
                if not attempt.was_refused:
                    message = f"no worker of the queue {attempt.queue!r} has what the task needs"
                    self._executor.warn(attempt.key, f"{message}, so it waits for one that does")
                attempt.was_refused = True
                return
            self._session.placed(attempt.task, machine)
        queue = self._survey.workers[machine].own_queue if machine else None
        self._mirror.release(attempt, queue)

    def _cancel(self, run: Run, attempts: Sequence[Attempt]) -> None:
        """Fail the tasks, and their run too if the whole workflow is cancelled."""
        mirror, statuses = self._mirror, self._statuses_of(run)
        is_cancelled = statuses.get(run.workflow.id) == "cancelled"
        if is_cancelled and any(each.startswith(f"{run.workflow.id}~") for each in statuses):
            # No operator did this: an earlier session moved the run to another id.
            if mirror.is_tracked(run):
                mirror.untrack(run)
                mirror.track(run.row, f"~{uuid.uuid4().hex[:6]}")
            return
        for attempt in attempts:
            self._session.cancelled(attempt.task, still_running=True)
            if run.dag[attempt.name.task_id].is_teardown:
                if attempt.released_at is None:
                    mirror.release(attempt)
                continue
            self._executor.warn(attempt.key, "an operator has cancelled the task in the service")
            database.fail_instance(attempt.instance.id)
            if attempt.released_at is None:
                mirror.drop(attempt, None)
        if is_cancelled and mirror.is_tracked(run):
            database.fail_run(run.row)

    def _statuses_of(self, run: Run) -> dict[str, str]:
        """Ask for the workflows of a run. It is the only call that the scheduler waits for."""
        with suppress(RaiseError), self._session.settings.client() as client:
            listed = client.workflows(q=run.workflow.id, wait=0)["workflows"]
            return {each["id"]: each["status"] for each in listed}
        return {}

    def _follow_workers(self) -> None:
        earlier, survey = self._survey, self._watch.latest
        if survey is None or survey is earlier:
            return
        self._survey = survey
        if survey.workers != earlier.workers:
            for name, worker in earlier.workers.items():
                if name not in survey.workers or survey.workers[name].restarts != worker.restarts:
                    self._lose(name)
            for name, worker in survey.workers.items():
                self._session.set_machine(self._options.machine(name, worker.slots, worker.queues))
            self._served_queues = {q for worker in survey.workers.values() for q in worker.queues}
            held = (each for each in self._mirror.attempts.values() if each.released_at is None)
            self._offer([each for each in held if each.task.status in ("pending", "offered")])
        for celery_id, attempt in self._unlocated().items():
            if survey.locations.get(celery_id) in survey.workers:
                self._session.placed(attempt.task, survey.locations[celery_id])

    def _lose(self, worker: str) -> None:
        """Have Airflow queue anew what waits for a worker. What ran there fails by timeout."""
        logger.warning("the worker %s has gone or restarted", worker)
        attempts = map(self._mirror.by_task.get, self._session.lose_machine(worker))
        sent = {each.instance.id: each for each in attempts if each and each.released_at}
        with create_session() as session:
            taken_back = database.schedule_again(sent, session, self._executor.job_id)
        for instance_id in taken_back:
            self._mirror.drop(sent[instance_id], None)

    def _unlocated(self) -> dict[str, Attempt]:
        """Return, by Celery's ids, the attempts that Celery has on no known worker."""
        attempts = (each for each in self._mirror.released if each.task.machine_id is None)
        ids = ((self._executor.celery_id(each.key), each) for each in attempts)
        return {celery_id: each for celery_id, each in ids if celery_id}
