"""Paces the engines' reports so that the servers keep to a share of a core."""

import time
from collections.abc import Callable

_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.2, 2.0


class Pacer:
    """Makes the next step wait until the CPU time of the last one is within the share."""

    def __init__(self, cpu_seconds: Callable[[], float], share: float) -> None:
        self._cpu_seconds, self._share = cpu_seconds, share
        self._last_step, self._cpu_at_last_step = time.monotonic(), cpu_seconds()
        self.cpu_used = 0.0

    def takes_step(self) -> bool:
        """Return whether a step is due, and count it as taken if so."""
        now = time.monotonic()
        if now < self._last_step + _SHORTEST_SECONDS:
            return False
        cpu = self._cpu_seconds()
        used = max(0.0, cpu - self._cpu_at_last_step)  # A restart begins its count again.
        if now < self._last_step + min(used / self._share, _LONGEST_SECONDS):
            return False
        self._last_step, self._cpu_at_last_step = now, cpu
        self.cpu_used += used
        return True
