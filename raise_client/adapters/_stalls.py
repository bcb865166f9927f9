"""Tells an engine's user why nothing starts, when all of the engine's tasks wait for long."""

import time
from contextlib import suppress
from typing import Any

from raise_client import Client, RaiseError
from raise_client.adapters._answers import logger
from raise_client.adapters._work import Task

_SECONDS_TO_FIRST_WARNING = 60.0


class StallWarner:
    """Warns after a minute, and again each time that the wait has doubled."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._since: float | None = None
        self._warn_after = 0.0

    def check(self, waiting: Task[Any] | None) -> None:
        """Take the task that has waited longest, or None if none waits or one has a machine."""
        if waiting is None:
            self._since = None
            return
        if self._since is None:
            self._since, self._warn_after = time.monotonic(), _SECONDS_TO_FIRST_WARNING
        seconds = time.monotonic() - self._since
        if seconds >= self._warn_after:
            self._warn_after = 2 * seconds
            if reason := self._reason(waiting):
                logger.warning(
                    "nothing has run for %.0f s. %r waits: %s", seconds, waiting.id, reason
                )

    def _reason(self, task: Task[Any]) -> str | None:
        with suppress(RaiseError):
            for each in self._client.workflow(task.workflow.id, task=task.id, wait=0)["tasks"]:
                if each["waiting_for"]:
                    return each["waiting_for"]["detail"]
        return None
