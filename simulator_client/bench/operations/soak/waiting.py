"""Waits that end when the soak does, and that give up on a hang."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")
_SECONDS_BETWEEN_CHECKS = 0.25


class GaveUpError(Exception):
    """A wait has lasted too long."""


class StoppedError(Exception):
    """The soak has ended."""


class Waiter:
    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._stopped = threading.Event()

    def stop(self) -> None:
        self._stopped.set()

    def sleep(self, seconds: float) -> None:
        if self._stopped.wait(seconds):
            raise StoppedError

    def until(self, condition: Callable[[], _Result], what: str) -> _Result:
        """Return the condition's first true value."""
        deadline = time.monotonic() + self._patience
        while not (result := condition()):
            if time.monotonic() > deadline:
                raise GaveUpError(f"waited {self._patience:g} s for {what}")
            self.sleep(_SECONDS_BETWEEN_CHECKS)
        return result
