"""Picks the store from the settings."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from service.storage.base import Store, StoreError
from service.storage.redis_store import RedisStore
from service.storage.sqlite_store import SqliteStore


def open_store(data_dir: Path, redis_url: str | None) -> Store:
    return RedisStore(redis_url) if redis_url else SqliteStore(data_dir / "journal.sqlite3")


@contextmanager
def sole_use_of(data_dir: Path) -> Iterator[None]:
    """Keep a second server out of the folder. The lock ends with its process."""
    data_dir.mkdir(parents=True, exist_ok=True)
    with (data_dir / "server.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StoreError(
                f"another server is using {data_dir}; stop it, or choose another --data-dir"
            ) from None
        yield
