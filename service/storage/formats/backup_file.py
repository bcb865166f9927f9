"""The backup's format: one SQLite file, whichever store it was made from.

Its `meta` table has the store's id and format, and a SHA-256 of all the rest, since SQLite keeps
no checksums itself.
"""

import hashlib
import os
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from service.core.errors import InvalidInputError
from service.storage.base import Rows, StoreError, check_format

BACKUP_FORMAT = 1
Kind = Literal["entry", "snapshot", "transition"]

_APPLICATION_ID = int.from_bytes(b"RSbk")
_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {BACKUP_FORMAT};
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE items (
    pool TEXT NOT NULL, kind TEXT NOT NULL, number INTEGER NOT NULL, data BLOB NOT NULL,
    PRIMARY KEY (pool, kind, number));
CREATE TABLE model_files (
    pool TEXT NOT NULL, policy TEXT NOT NULL, name TEXT NOT NULL, data BLOB NOT NULL,
    PRIMARY KEY (pool, policy, name));
"""
_CHECKED = (
    "SELECT key, CAST(value AS BLOB) FROM meta WHERE key != 'sha256' ORDER BY key",
    "SELECT pool, kind, number, data FROM items ORDER BY pool, kind, number",
    "SELECT pool, policy, name, data FROM model_files ORDER BY pool, policy, name",
)
_BATCH_BYTES, _BATCH_ROWS = 2**20, 1000


class Summary(NamedTuple):
    store: str
    pools: int
    entries: int
    models: int
    bytes: int


class BackupFile:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def meta(self, key: str) -> str:
        row = self._db.execute("SELECT value FROM meta WHERE key = ?", (key,)).fetchone()
        return row[0] if row else ""

    def set_meta(self, key: str, value: str) -> None:
        self._db.execute("REPLACE INTO meta VALUES (?, ?)", (key, value))

    def pools(self) -> list[str]:
        return [pool for (pool,) in self._db.execute("SELECT DISTINCT pool FROM items")]

    def add(self, pool: str, kind: Kind, rows: Rows) -> None:
        items = [(pool, kind, *row) for row in rows]
        self._db.executemany("INSERT INTO items VALUES (?, ?, ?, ?)", items)

    def drop(self, pool: str, before: int = 2**62) -> None:
        """Remove the pool's items, or those with lower numbers."""
        self._db.execute("DELETE FROM items WHERE pool = ? AND number < ?", (pool, before))

    def entry(self, pool: str, at_most: int = 2**62) -> tuple[int, bytes] | None:
        """Return the pool's last journal entry whose number is at most `at_most`."""
        row: tuple[int, bytes] | None = self._db.execute(
            """SELECT number, data FROM items WHERE pool = ? AND kind = 'entry' AND number <= ?
            ORDER BY number DESC LIMIT 1""",
            (pool, at_most),
        ).fetchone()
        return row

    def batches(self, pool: str, kind: Kind) -> Iterator[Rows]:
        """Yield the pool's items, oldest first, in batches that suit one write to a store."""
        batch, size = [], 0
        query = "SELECT number, data FROM items WHERE pool = ? AND kind = ? ORDER BY number"
        for row in self._db.execute(query, (pool, kind)):
            batch.append(row)
            size += len(row[1])
            if size >= _BATCH_BYTES or len(batch) == _BATCH_ROWS:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def add_model_files(self, pool: str, policy: str, files: Iterable[tuple[str, bytes]]) -> None:
        rows = ((pool, policy, *file) for file in files)
        self._db.executemany("INSERT INTO model_files VALUES (?, ?, ?, ?)", rows)

    def model_files(self) -> Iterator[tuple[str, str, str, bytes]]:
        """Yield each model file's pool, policy, name and contents."""
        return self._db.execute("SELECT pool, policy, name, data FROM model_files")

    def summary(self, store: str) -> Summary:
        counts = self._db.execute(
            """SELECT count(DISTINCT pool), count(*),
            (SELECT count(*) FROM model_files WHERE name LIKE '%/manifest.json'),
            (SELECT page_count * page_size FROM pragma_page_count, pragma_page_size)
            FROM items WHERE kind = 'entry'"""
        ).fetchone()
        return Summary(store, *counts)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for query in _CHECKED:
            for *key, data in self._db.execute(query):
                digest.update(ascii([*key, len(data)]).encode())
                digest.update(data)
        return digest.hexdigest()


@contextmanager
def creating_backup(path: Path) -> Iterator[BackupFile]:
    """Yield a new backup, which appears at `path` whole or not at all, for its owner only."""
    path = path.resolve()  # A link stays, and the file that it points to is replaced.
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        draft = Path(folder) / "unfinished"
        draft.touch(0o600)
        try:
            with closing(sqlite3.connect(draft)) as db, db:
                db.executescript(f"PRAGMA journal_mode = MEMORY; {_SCHEMA}")
                backup = BackupFile(db)
                yield backup
                backup.set_meta("sha256", backup.digest())
        except sqlite3.Error as error:
            raise StoreError(f"cannot write {path}: {error}") from error
        draft.replace(path)
    descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def reading_backup(path: Path) -> Iterator[BackupFile]:
    """Yield a backup for reading, after checking its format and checksum."""
    require_a_backup(path)
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as db:
            check_format(db.execute("PRAGMA user_version").fetchone()[0], str(path), BACKUP_FORMAT)
            backup = BackupFile(db)
            if backup.digest() != backup.meta("sha256"):
                raise damaged(path, "it does not match its checksum")
            check_format(int(backup.meta("store_format")), f"the store in {path}")
            yield backup
    except (sqlite3.Error, TypeError) as error:
        raise damaged(path, str(error)) from error


def require_a_backup(path: Path) -> None:
    if not path.is_file():
        raise InvalidInputError("invalid_backup", f"there is no file {path}")
    with path.open("rb") as file:
        # Where SQLite's header has the application's id.
        if file.read(72)[68:] != _APPLICATION_ID.to_bytes(4):
            raise InvalidInputError(
                "invalid_backup", f"{path} is not a backup that `raise-scheduler backup` made"
            )


def damaged(path: Path, reason: str) -> InvalidInputError:
    return InvalidInputError("invalid_backup", f"the backup {path} is damaged: {reason}")
