"""Copies SQLite's log into its file from a thread, since that waits for the disk."""

import sqlite3
import threading
from collections.abc import Callable
from contextlib import closing, suppress

# Each checkpoint slows a few requests, and so comes only once in about a thousand decisions.
_BYTES_BETWEEN = 2**25
# Whatever its size, a commit writes a page of each table and index that it touches.
_BYTES_A_COMMIT = 2**14
# Each pass has only what was written during the one before.
_PASSES = 3
_CHECKPOINT = "PRAGMA wal_checkpoint(PASSIVE)"


class Checkpointer:
    def __init__(
        self, connect: Callable[[], sqlite3.Connection], write_lock: threading.Lock
    ) -> None:
        self._connect = connect
        self._write_lock = write_lock
        self._bytes = 0
        self._thread: threading.Thread | None = None

    def note_commit(self, size: int) -> None:
        """Call it with the write lock."""
        self._bytes += _BYTES_A_COMMIT + size
        if self._bytes > _BYTES_BETWEEN and not (self._thread and self._thread.is_alive()):
            self._bytes, self._thread = 0, threading.Thread(target=self._copy, daemon=True)
            self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _copy(self) -> None:
        # The log keeps whatever is not copied, and a store that is unwell shows at its next write.
        with suppress(sqlite3.Error), closing(self._connect()) as db:
            for _ in range(_PASSES):
                db.execute(_CHECKPOINT)
            # The log starts again only if all of it has been copied when the next write begins.
            with self._write_lock:
                db.execute(_CHECKPOINT)
