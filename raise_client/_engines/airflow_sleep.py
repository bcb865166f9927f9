"""Ends the scheduler's idle sleep as soon as there is something to do.

Under Celery alone, a worker takes its next task the moment that it is free. A held task goes out
only in the scheduler's next loop, which would leave the worker idle for up to a second.
"""

import sys
import threading
import time
from collections.abc import Callable
from typing import Any

_SECONDS_BETWEEN_LOOKS = 0.1
# A slow result backend is asked less often, so that it is busy for at most this share of the time.
_LARGEST_BUSY_SHARE = 0.1


class IdleSleep:
    """Stands in for the `time` module in Airflow's scheduler, which has no way to be woken."""

    def __init__(self, has_a_task_ended: Callable[[], bool]) -> None:
        self._has_news = threading.Event()
        self._has_a_task_ended = has_a_task_ended
        self._next_look = 0.0

    def install(self) -> None:
        # Only a scheduler has imported it, and other processes read the executor's module too.
        if scheduler := sys.modules.get("airflow.jobs.scheduler_job_runner"):
            vars(scheduler)["time"] = self

    def wake(self) -> None:
        """End the present sleep, or else the next one. Any thread may call this."""
        self._has_news.set()

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (now := time.monotonic()) < end:
            look_at = max(now + _SECONDS_BETWEEN_LOOKS, self._next_look)
            if self._has_news.wait(min(look_at, end) - now) or look_at >= end or self._look():
                break
        self._has_news.clear()

    def __getattr__(self, name: str) -> Any:
        return getattr(time, name)

    def _look(self) -> bool:
        begin = time.monotonic()
        has_ended = self._has_a_task_ended()
        self._next_look = begin + (time.monotonic() - begin) / _LARGEST_BUSY_SHARE
        return has_ended
