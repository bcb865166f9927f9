"""Keeps Python's garbage collector from holding up requests.

A full collection stops every thread while it walks every object, and a pool can have millions. So
whatever survives one is frozen, and never walked again. Counting references still frees what is
frozen, unless it is in a cycle, and so the server breaks the cycles of what it lets go.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OLDEST_GENERATION = 2
# As Python 3.11 has them. With later defaults, more would pile up before a full collection.
_THRESHOLDS = (700, 10, 10)
_STEPS_AT_ONCE = 1000


class Freezer:
    def __init__(self) -> None:
        self.full_collections = 0
        self._pauses = 0

    def start(self, keep_freezing: bool) -> None:
        """It acts on the whole process, so it is for one that only serves."""
        self._pauses += not keep_freezing
        gc.set_threshold(*_THRESHOLDS)
        gc.collect()
        gc.freeze()
        gc.collect()  # The next full one waits for a share of what the last one walked.
        gc.callbacks.append(self._note)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For work that leaves its cycles to the collector."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def _note(self, phase: str, about: dict[str, int]) -> None:
        if phase == "stop" and about["generation"] == _OLDEST_GENERATION:
            self.full_collections += 1
            if not self._pauses:
                gc.freeze()
