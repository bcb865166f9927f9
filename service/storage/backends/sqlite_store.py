"""The embedded store: one SQLite file in WAL mode."""

import sqlite3
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from service.storage.backends.checkpointer import Checkpointer
from service.storage.base import (
    FIRST_FORMAT,
    NO_TRANSITIONS,
    Rows,
    Snapshot,
    Store,
    StoreError,
    Transitions,
    check_format,
    out_of_sequence,
)

_BUSY_SECONDS, _SECONDS_BETWEEN_TRIES = 2.0, 0.0005
# Dropping a whole window at once would hold up one request.
_DROPPED_PER_TRANSITION = 4
# Bulk work goes in small steps, with a pause for the server's writes to get in.
_ROWS_PER_STEP, _PARTS_PER_STEP, _PAUSE_SECONDS = 1000, 4, 0.005
_TRANSITIONS_PER_STEP = 200
_MAX_IDLE_LOG_BYTES = 2**26

_SCHEMA = (
    "CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "CREATE TABLE pools (pool TEXT PRIMARY KEY)",
    """CREATE TABLE snapshots (
        pool TEXT NOT NULL, sequence INTEGER NOT NULL, id TEXT NOT NULL,
        PRIMARY KEY (pool, sequence))""",
    """CREATE TABLE snapshot_parts (
        pool TEXT NOT NULL, id TEXT NOT NULL, part INTEGER NOT NULL, data BLOB NOT NULL,
        PRIMARY KEY (pool, id, part))""",
    """CREATE TABLE journal (
        pool TEXT NOT NULL, sequence INTEGER NOT NULL, entry BLOB NOT NULL,
        PRIMARY KEY (pool, sequence)) WITHOUT ROWID""",
    """CREATE TABLE transitions (
        pool TEXT NOT NULL, number INTEGER NOT NULL, data BLOB NOT NULL,
        PRIMARY KEY (pool, number))""",
)


class SqliteStore(Store):
    """A store with separate connections to write and to read, so that reads delay no write."""

    kind = "sqlite"

    def __init__(self, path: Path, may_create: bool = True) -> None:
        if not (may_create or path.is_file()):
            raise _no_store(path)
        self._path = path
        self._write_lock, self._read_lock = threading.Lock(), threading.Lock()
        # SQLite puts the log beside the file that a link points to.
        log = Path(f"{path.resolve()}-wal")
        self._checkpointer = Checkpointer(log, self._connect, self._holding_write_lock)
        with self._translated_errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._writer, self._reader = self._connect(), self._connect()
        try:
            self.id = self._prepare(may_create)
        except StoreError:
            self.close()
            raise

    def heads(self) -> dict[str, int]:
        head = "SELECT coalesce(max(sequence), 0) FROM journal WHERE pool = pools.pool"
        return dict(self._read(f"SELECT pool, ({head}) FROM pools"))

    def append(
        self,
        pool: str,
        sequence: int,
        entry: bytes,
        transitions: Transitions = NO_TRANSITIONS,
        lease: str = "",
    ) -> None:
        with self._transaction(len(entry) + sum(len(t) for _, t in transitions.numbered)) as db:
            (last,) = db.execute(
                "SELECT max(sequence) FROM journal WHERE pool = ?", (pool,)
            ).fetchone()
            if (last or 0) != sequence - 1:
                raise out_of_sequence(pool, sequence, last or 0)
            if sequence == 1:
                db.execute("INSERT INTO pools VALUES (?)", (pool,))
            db.execute("INSERT INTO journal VALUES (?, ?, ?)", (pool, sequence, entry))
            if rows := [(pool, *numbered) for numbered in transitions.numbered]:
                db.executemany("INSERT INTO transitions VALUES (?, ?, ?)", rows)
                db.execute(
                    """DELETE FROM transitions WHERE pool = ?1 AND number <= min(?2,
                    (SELECT min(number) FROM transitions WHERE pool = ?1) + ?3 - 1)""",
                    (pool, transitions.drop_through, _DROPPED_PER_TRANSITION * len(rows)),
                )

    def load_entries(self, pool: str, rows: Rows) -> None:
        with self._transaction(sum(len(entry) for _, entry in rows)) as db:
            db.execute("INSERT OR IGNORE INTO pools VALUES (?)", (pool,))
            db.executemany("INSERT INTO journal VALUES (?, ?, ?)", [(pool, *row) for row in rows])

    def load_transitions(self, pool: str, rows: Rows) -> None:
        with self._transaction(sum(len(data) for _, data in rows)) as db:
            db.executemany("INSERT INTO transitions VALUES (?, ?, ?)", [(pool, *r) for r in rows])

    def entries(self, pool: str, after: int, limit: int) -> list[tuple[int, bytes]]:
        query = """SELECT sequence, entry FROM journal
            WHERE pool = ? AND sequence > ? ORDER BY sequence LIMIT ?"""
        return self._read(query, pool, after, limit)

    def transitions(self, pool: str, after: int, limit: int) -> list[tuple[int, bytes]]:
        query = """SELECT number, data FROM transitions
            WHERE pool = ? AND number > ? ORDER BY number LIMIT ?"""
        return self._read(query, pool, after, limit)

    def transition_range(self, pool: str) -> range:
        query = """SELECT (SELECT min(number) FROM transitions WHERE pool = ?1),
            (SELECT max(number) FROM transitions WHERE pool = ?1)"""
        [(oldest, newest)] = self._read(query, pool)
        return range(0) if oldest is None else range(oldest, newest + 1)

    def snapshots(self, pool: str) -> list[int]:
        rows = self._read("SELECT sequence FROM snapshots WHERE pool = ? ORDER BY sequence", pool)
        return [sequence for (sequence,) in rows]

    def snapshot(self, pool: str, sequence: int) -> bytes:
        query = """SELECT data FROM snapshots JOIN snapshot_parts USING (pool, id)
            WHERE pool = ? AND sequence = ? ORDER BY part"""
        return b"".join(data for (data,) in self._read(query, pool, sequence))

    def save_snapshot(self, pool: str, snapshot: Snapshot) -> None:
        # The parts that a failed attempt leaves may hold the last of the disk.
        self._drop_stray_parts(pool)
        try:
            self._write_snapshot(pool, snapshot)
        finally:
            self._drop_stray_parts(pool)
        # Each step looks up the oldest snapshot again, since the pool may be deleted meanwhile.
        trim = """DELETE FROM journal WHERE pool = ?1 AND sequence < min(
            (SELECT min(sequence) FROM snapshots WHERE pool = ?1),
            (SELECT min(sequence) FROM journal WHERE pool = ?1) + ?2)"""
        while snapshot.base and self._bulk_step(trim, pool, _ROWS_PER_STEP):
            pass

    def delete(self, pool: str, lease: str = "") -> None:
        # Transitions can fill hundreds of megabytes, and a pool is whole without its oldest.
        oldest = """DELETE FROM transitions WHERE pool = ?1
            AND number < (SELECT min(number) FROM transitions WHERE pool = ?1) + ?2"""
        while self._bulk_step(oldest, pool, _TRANSITIONS_PER_STEP):
            pass
        with self._transaction() as db:
            for table in ("pools", "journal", "transitions", "snapshots", "snapshot_parts"):
                db.execute(f"DELETE FROM {table} WHERE pool = ?", (pool,))

    def probe(self, size: int = 0) -> None:
        with self._transaction() as db:
            # Random, since SQLite does not write a row that stays the same.
            db.execute("REPLACE INTO meta VALUES ('probe', randomblob(?))", (size,))

    def format_version(self) -> int:
        return int(self._read("PRAGMA user_version")[0][0])

    def require_format(self, version: int) -> None:
        with self._transaction() as db:
            if db.execute("PRAGMA user_version").fetchone()[0] < version:
                db.execute(f"PRAGMA user_version = {version:d}")

    def meta(self, key: str) -> str:
        rows = self._read("SELECT value FROM meta WHERE key = ?", key)
        return rows[0][0] if rows else ""

    def set_meta(self, key: str, value: str) -> None:
        with self._transaction() as db:
            db.execute("REPLACE INTO meta VALUES (?, ?)", (key, value))

    def close(self) -> None:
        self._checkpointer.wait()
        with self._write_lock, self._read_lock:
            self._reader.close()
            self._writer.close()

    def _write_snapshot(self, pool: str, snapshot: Snapshot) -> None:
        name, parts = uuid.uuid4().hex, snapshot.parts()
        for row in enumerate(parts):
            self._bulk_step("INSERT INTO snapshot_parts VALUES (?, ?, ?, ?)", pool, name, *row)
        with self._transaction() as db:
            is_valid = db.execute(
                """SELECT (SELECT entry FROM journal WHERE pool = ?1 AND sequence = ?2),
                (SELECT count(*) FROM snapshot_parts WHERE pool = ?1 AND id = ?3)""",
                (pool, snapshot.sequence, name),
            ).fetchone() == (snapshot.last_entry, len(parts))
            if is_valid:
                others = "DELETE FROM snapshots WHERE pool = ? AND sequence != ?"
                db.execute(others, (pool, snapshot.base))
                db.execute(
                    "INSERT INTO snapshots VALUES (?, ?, ?)", (pool, snapshot.sequence, name)
                )

    def _drop_stray_parts(self, pool: str) -> None:
        drop = """DELETE FROM snapshot_parts WHERE rowid IN (SELECT rowid FROM snapshot_parts
            WHERE pool = ?1 AND id NOT IN (SELECT id FROM snapshots WHERE pool = ?1) LIMIT ?2)"""
        while self._bulk_step(drop, pool, _PARTS_PER_STEP):
            pass

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(
            self._path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )

    def _prepare(self, may_create: bool) -> str:
        version = self.format_version()
        check_format(version, str(self._path))
        if not (version or may_create):
            raise _no_store(self._path)
        with self._translated_errors():
            self._writer.execute("PRAGMA journal_mode = WAL")
            # A commit then survives the process's death, and the file survives a power loss.
            self._writer.execute("PRAGMA synchronous = NORMAL")
            self._writer.execute(f"PRAGMA journal_size_limit = {_MAX_IDLE_LOG_BYTES}")
            # Some builds would write zeros over every transition that is dropped.
            self._writer.execute("PRAGMA secure_delete = FAST")
            self._writer.execute("PRAGMA busy_timeout = 0")
            # These would run without the write lock; see `Checkpointer`.
            self._writer.execute("PRAGMA wal_autocheckpoint = 0")
        if version == 0:
            with self._transaction() as db:
                # Another process may have got here first.
                if db.execute("PRAGMA user_version").fetchone() == (0,):
                    for statement in _SCHEMA:
                        db.execute(statement)
                    db.execute("INSERT INTO meta VALUES ('id', ?)", (uuid.uuid4().hex,))
                    db.execute(f"PRAGMA user_version = {FIRST_FORMAT}")
        return self.meta("id")

    def _read(self, query: str, *parameters: object) -> list[Any]:
        with self._read_lock, self._translated_errors():
            return self._reader.execute(query, parameters).fetchall()

    def _bulk_step(self, statement: str, *parameters: object) -> int:
        """Commit one statement, pause for other writers, and return the rows changed."""
        with self._transaction(sum(len(p) for p in parameters if isinstance(p, bytes))) as db:
            changed = db.execute(statement, parameters).rowcount
        time.sleep(_PAUSE_SECONDS)
        return changed

    @contextmanager
    def _transaction(self, size: int = 0) -> Iterator[sqlite3.Connection]:
        with self._translated_errors(), self._holding_write_lock():
            self._checkpointer.count_commit(size)
            yield self._writer

    @contextmanager
    def _holding_write_lock(self) -> Iterator[None]:
        """Keep out other threads and processes, and commit at the end."""
        with self._write_lock, self._writer:
            self._begin()
            yield

    def _begin(self) -> None:
        """Poll for the write lock. SQLite's own wait backs off, and misses bulk work's pauses."""
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                self._writer.execute("BEGIN IMMEDIATE")
                return
            except sqlite3.OperationalError as error:
                is_busy = error.sqlite_errorname.startswith("SQLITE_BUSY")
                if not is_busy or time.monotonic() > deadline:
                    raise
            time.sleep(_SECONDS_BETWEEN_TRIES)

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"cannot use the journal {self._path}: {error}") from error


def _no_store(path: Path) -> StoreError:
    return StoreError(f"there is no store in {path.parent}; check --data-dir or --redis-url")
