"""Copies SQLite's write-ahead log into the database file, while nothing writes.

In SQLite 3.7.0 to 3.51.2, a checkpoint that overlaps another connection's commit can corrupt the
file (the WAL-reset bug). So SQLite's own checkpoints are off, and ours hold its write lock, which
keeps out every thread and process.
"""

import os
import sqlite3
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path

# Writes wait for a checkpoint, so each is kept small. This is some hundreds of decisions.
_CHECKPOINT_BYTES = 2**23
# Whatever its size, a commit writes a page of each table and index that it touches.
_BYTES_PER_COMMIT = 2**14


class Checkpointer:
    def __init__(
        self,
        log: Path,
        connect: Callable[[], sqlite3.Connection],
        hold_write_lock: Callable[[], AbstractContextManager[object]],
    ) -> None:
        self._log = log
        self._connect = connect
        self._hold_write_lock = hold_write_lock
        self._bytes = 0
        self._thread: threading.Thread | None = None

    def count_commit(self, size: int) -> None:
        """Count a commit, and start a checkpoint when enough has been written.

        The caller holds the write lock.
        """
        self._bytes += _BYTES_PER_COMMIT + size
        if self._bytes > _CHECKPOINT_BYTES and not (self._thread and self._thread.is_alive()):
            self._bytes, self._thread = 0, threading.Thread(target=self._checkpoint, daemon=True)
            self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _checkpoint(self) -> None:
        # The log keeps whatever is not copied, and a failing store shows at its next write.
        with suppress(sqlite3.Error, OSError), closing(self._connect()) as db:
            # A checkpoint first flushes the log, and that much can be done while writes go on.
            # SQLite holds no lock on the log, so closing the file here releases none.
            with self._log.open("rb") as log:
                os.fsync(log.fileno())
            # The FULL mode would not do: if it cannot have the write lock, it goes on without.
            with self._hold_write_lock():
                db.execute("PRAGMA wal_checkpoint(PASSIVE)")
