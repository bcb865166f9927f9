"""The embedded store: one SQLite file in WAL mode."""

import sqlite3
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from service.storage.base import (
    FORMAT_VERSION,
    NO_TRANSITIONS,
    Store,
    StoreError,
    Transitions,
    check_format,
    out_of_sequence,
)

_BUSY_SECONDS = 2.0
# Dropping a whole window at once would hold up one request.
_DROPPED_PER_TRANSITION = 4

_SCHEMA = (
    "CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
    """CREATE TABLE journal (
        pool TEXT NOT NULL, sequence INTEGER NOT NULL, entry BLOB NOT NULL,
        PRIMARY KEY (pool, sequence)) WITHOUT ROWID""",
    """CREATE TABLE transitions (
        pool TEXT NOT NULL, number INTEGER NOT NULL, data BLOB NOT NULL,
        PRIMARY KEY (pool, number))""",
)


class SqliteStore(Store):
    """Has one connection that writes and one that reads, so that reading holds up no request."""

    kind = "sqlite"

    def __init__(self, path: Path) -> None:
        self._path = path
        self._write_lock, self._read_lock = threading.Lock(), threading.Lock()
        with self._translated_errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._writer, self._reader = self._connect(), self._connect()
        try:
            self.id = self._prepare()
        except StoreError:
            self.close()
            raise

    def pools(self) -> list[str]:
        return [pool for (pool,) in self._read("SELECT pool FROM journal WHERE sequence = 1")]

    def append(
        self, pool: str, sequence: int, entry: bytes, transitions: Transitions = NO_TRANSITIONS
    ) -> None:
        with self._transaction() as db:
            (last,) = db.execute(
                "SELECT max(sequence) FROM journal WHERE pool = ?", (pool,)
            ).fetchone()
            if (last or 0) != sequence - 1:
                raise out_of_sequence(pool, sequence, last or 0)
            db.execute("INSERT INTO journal VALUES (?, ?, ?)", (pool, sequence, entry))
            for number, data in transitions.numbered:
                db.execute("INSERT INTO transitions VALUES (?, ?, ?)", (pool, number, data))
                db.execute(
                    """DELETE FROM transitions WHERE rowid IN (SELECT rowid FROM transitions
                    WHERE pool = ? AND number <= ? ORDER BY number LIMIT ?)""",
                    (pool, transitions.drop_through, _DROPPED_PER_TRANSITION),
                )

    def entries(self, pool: str, after: int, limit: int) -> list[tuple[int, bytes]]:
        return self._read(
            """SELECT sequence, entry FROM journal
            WHERE pool = ? AND sequence > ? ORDER BY sequence LIMIT ?""",
            pool,
            after,
            limit,
        )

    def transitions(self, pool: str, after: int, limit: int) -> list[tuple[int, bytes]]:
        return self._read(
            """SELECT number, data FROM transitions
            WHERE pool = ? AND number > ? ORDER BY number LIMIT ?""",
            pool,
            after,
            limit,
        )

    def transition_range(self, pool: str) -> range:
        [(oldest, newest)] = self._read(
            """SELECT (SELECT min(number) FROM transitions WHERE pool = ?),
            (SELECT max(number) FROM transitions WHERE pool = ?)""",
            pool,
            pool,
        )
        return range(0) if oldest is None else range(oldest, newest + 1)

    def ping(self) -> None:
        with self._transaction():
            pass

    def close(self) -> None:
        with self._write_lock, self._read_lock:
            self._reader.close()
            self._writer.close()

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(
            self._path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )

    def _prepare(self) -> str:
        [(version,)] = self._read("PRAGMA user_version")
        check_format(version, str(self._path))
        with self._translated_errors():
            self._writer.execute("PRAGMA journal_mode = WAL")
            # A commit then survives the process's death, and the file survives a power loss.
            self._writer.execute("PRAGMA synchronous = NORMAL")
        if version == 0:
            with self._transaction() as db:
                # Another process may have got here first.
                if db.execute("PRAGMA user_version").fetchone() == (0,):
                    for statement in _SCHEMA:
                        db.execute(statement)
                    db.execute("INSERT INTO meta VALUES ('id', ?)", (uuid.uuid4().hex,))
                    db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        [(store_id,)] = self._read("SELECT value FROM meta WHERE key = 'id'")
        return str(store_id)

    def _read(self, query: str, *parameters: object) -> list[Any]:
        with self._read_lock, self._translated_errors():
            return self._reader.execute(query, parameters).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._write_lock, self._translated_errors(), self._writer:
            self._writer.execute("BEGIN IMMEDIATE")
            yield self._writer

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"cannot use the journal {self._path}: {error}") from error
