"""Decides when a pool needs a snapshot, and has a child process take it."""

import json
import logging
import time
from collections.abc import Iterable
from typing import NamedTuple

from service.logs import about
from service.runtime.children import Child
from service.settings import Settings
from service.storage.journaled_pool import JournaledPool

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 30.0
_TIMEOUT_SECONDS = 900.0


class _Job(NamedTuple):
    child: Child
    journal: JournaledPool
    covered_bytes: int
    deadline: float


class Compaction:
    """Takes one snapshot at a time, of the pool with the longest journal since its last one."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._job: _Job | None = None
        self._retry_at: dict[str, float] = {}
        self.outcomes = {"taken": 0, "failed": 0}

    def poll(self, journals: Iterable[JournaledPool]) -> None:
        """Record the running snapshot's outcome if it has ended, and start the next that is due."""
        now = time.monotonic()
        if job := self._job:
            if job.child.is_alive() and now < job.deadline:
                return
            self._record_outcome(job)
            self.stop()
        due = [
            journal
            for journal in journals
            if journal.state.journal_bytes >= self._settings.snapshot_every * 1024
            and now >= self._retry_at.get(journal.name, 0.0)
        ]
        if due:
            journal = max(due, key=lambda each: each.state.journal_bytes)
            child = Child("service.runtime.snapshot_process", self._settings)
            child.send(json.dumps(journal.name).encode())
            self._job = _Job(child, journal, journal.state.journal_bytes, now + _TIMEOUT_SECONDS)

    def stop(self, pool: str | None = None) -> None:
        """Stop the running snapshot. With `pool`, stop it only if it is that pool's."""
        if self._job and pool in (None, self._job.journal.name):
            self._job.child.stop()
            self._job = None

    def _record_outcome(self, job: _Job) -> None:
        name = job.journal.name
        if job.child.process.returncode == 0:
            self.outcomes["taken"] += 1
            self._retry_at.pop(name, None)
            job.journal.note_snapshot(job.covered_bytes)
        else:
            self.outcomes["failed"] += 1
            self._retry_at[name] = time.monotonic() + _RETRY_SECONDS
            logger.warning(
                "the snapshot of pool %r failed", name, extra=about("snapshot_failed", name)
            )
