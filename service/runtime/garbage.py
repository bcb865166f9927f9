"""Keeps Python's garbage collector from holding up requests.

A full collection stops every thread while it walks every object, and a pool can have millions. So
whatever survives one is frozen, and never walked again. Counting references still frees what is
frozen, unless it is in a cycle, and so the server breaks the cycles of what it lets go.
"""

import asyncio
import gc
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

from service.core.archive import Archive
from service.core.fleet import Fleet
from service.core.pool import Pool
from service.core.workflow import Workflow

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


class Scrap:
    """The workflows that pools have let go of, until they are taken apart."""

    def __init__(self) -> None:
        self._workflows: deque[Workflow] = deque()

    def add(self, workflow: Workflow | None) -> None:
        if workflow:
            self._workflows.append(workflow)

    def watch(self, pool: Pool) -> None:
        pool.finished.discarded = []
        weakref.finalize(
            pool, self._add_all, pool.running, pool.finished, pool.fleet
        ).atexit = False

    async def take_apart(self, idle_pools: Iterable[Pool]) -> None:
        """A request in a thread may still be reading what its own pool has discarded."""
        for pool in idle_pools:
            self._add_discarded(pool.finished)
        steps = self._steps()
        while list(islice(steps, _STEPS_AT_ONCE)):
            await asyncio.sleep(0)

    def _steps(self) -> Iterator[None]:
        while self._workflows:
            yield from self._workflows.popleft().take_apart()

    def _add_discarded(self, archive: Archive) -> None:
        self._workflows += archive.discarded or ()
        archive.discarded = []

    def _add_all(self, running: dict[str, Workflow], archive: Archive, fleet: Fleet) -> None:
        self._add_discarded(archive)
        self._workflows += running.values()
        self._workflows += [each for each in archive.entries.values() if isinstance(each, Workflow)]
        fleet.take_apart()
