"""When to take a pool's snapshot, and the child process that does it."""

import logging
import time
from collections.abc import Iterable

from service.logs import about
from service.runtime import snapshot_process as compactor
from service.runtime.children import Child
from service.settings import Settings
from service.storage.journaled_pool import JournaledPool

logger = logging.getLogger(__name__)

_SECONDS_AFTER_FAILURE = 30.0
_LONGEST_SECONDS = 900.0


class Compaction:
    """One pool at a time, the furthest behind first."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._job: tuple[Child, JournaledPool, int, float] | None = None
        self._not_before: dict[str, float] = {}
        self.outcomes = {"taken": 0, "failed": 0}

    def tend(self, journals: Iterable[JournaledPool]) -> None:
        now = time.monotonic()
        if self._job:
            child, journal, covered, started = self._job
            if child.is_alive() and now < started + _LONGEST_SECONDS:
                return
            self._note_end(journal, covered, has_worked=child.exit_code == 0)
            self.stop()
        due = [
            journal
            for journal in journals
            if journal.state.journal_bytes >= self._settings.snapshot_every
            and now >= self._not_before.get(journal.name, 0.0)
        ]
        if due:
            journal = max(due, key=lambda each: each.state.journal_bytes)
            child = Child(compactor.__name__, self._settings, pool=journal.name)
            self._job = child, journal, journal.state.journal_bytes, now

    def stop(self, pool: str | None = None) -> None:
        """With a `pool`, only if it is that one's turn."""
        if self._job and pool in (None, self._job[1].name):
            self._job[0].stop()
            self._job = None

    def _note_end(self, journal: JournaledPool, covered: int, has_worked: bool) -> None:
        name = journal.name
        self.outcomes["taken" if has_worked else "failed"] += 1
        if has_worked:
            self._not_before.pop(name, None)
            journal.note_snapshot(covered)
        else:
            self._not_before[name] = time.monotonic() + _SECONDS_AFTER_FAILURE
            logger.warning(
                "the snapshot of pool %r failed", name, extra=about("snapshot_failed", name)
            )
