"""One stay of a task instance in the executor, and what its end means."""

import time
from dataclasses import dataclass
from typing import Any, Protocol

from raise_client._engines.airflow_dags import Instance, InstanceKey
from raise_client._engines.airflow_runs import Run, TaskKey
from raise_client.adapters import Session, Task

# Celery reports an end within seconds, unless the worker has died or the result is lost.
_SECONDS_TO_REPORT = 60.0


class Executor(Protocol):
    """What the dispatcher needs of the executor. Each `key` is Airflow's own, with a try number."""

    job_id: Any

    def release(self, key: Any, queue: str | None = None) -> None:
        """Send a held task to this queue, or to the one that its user gave it."""

    def forget(self, key: Any) -> None:
        """Drop a task, with no event for the scheduler."""

    def is_released(self, key: Any) -> bool:
        """Say whether Celery has a task, or is about to."""

    def celery_id(self, key: Any) -> str | None: ...

    def warn(self, key: Any, message: str) -> None: ...


@dataclass(eq=False)
class Attempt:
    """A try, or the part of one up to a deferral or a reschedule."""

    run: Run
    task: Task[TaskKey]
    # Its key in the executor, and its row when it came.
    key: Any
    instance: Instance
    queue: str = ""
    priority: int = 0
    has_special_needs: bool = False
    # It is None while the attempt is held.
    released_at: float | None = None
    was_refused: bool = False
    _inactive_since: float | None = None

    @property
    def name(self) -> InstanceKey:
        return self.instance.key

    def is_same_try(self, row: Instance | None) -> bool:
        came = self.instance
        return row is not None and (row.id, row.try_number) == (came.id, came.try_number)

    def may_start(self, row: Instance | None) -> bool:
        """Say whether the row still waits for this attempt, and was not cleared or marked."""
        waiting = "queued", self.instance.queued_by_job_id
        return (
            row is not None
            and self.is_same_try(row)
            and (row.state, row.queued_by_job_id) == waiting
        )

    def is_abandoned(self, row: Instance | None) -> bool:
        """Say whether Airflow has been done with the attempt for long, with no word from Celery."""
        if row and self.is_same_try(row) and row.state in ("queued", "running"):
            return False
        self._inactive_since = self._inactive_since or time.monotonic()
        return time.monotonic() > self._inactive_since + _SECONDS_TO_REPORT

    def report_end(self, session: Session[TaskKey], row: Instance | None) -> None:
        """Report by the row, since Celery calls any attempt a success whose process has ended."""
        if row and self.released_at is not None:
            if row.state == "success" and self.is_same_try(row):
                session.finished(self.task, run_time=_run_time(row, self.released_at))
            elif self._has_failed(row):
                session.failed(self.task)
        if self.task.has_ended:
            session.cancelled(self.task)  # It frees the machine of a cancelled task.
        else:
            session.reset(self.task)

    def _has_failed(self, row: Instance) -> bool:
        if self.is_same_try(row):
            # A row that still runs has lost its process, and Airflow is about to fail it.
            return row.state in ("failed", "up_for_retry", "running")
        # A clear gives a new id too, but it also grants more tries.
        return row.max_tries == self.instance.max_tries and row.state not in (None, "restarting")


def _run_time(row: Instance, released_at: float) -> float | None:
    """Return the seconds on the worker. A row's duration includes its deferrals and reschedules."""
    since_release = time.time() - released_at
    if row.duration is None or row.end_date is None:
        return None
    if row.duration <= since_release:
        return row.duration
    # The end is on the worker's clock, which may be off.
    last_part = row.end_date.timestamp() - released_at
    return last_part if 0 < last_part < since_release else since_release
