"""Opens the store that the settings name, and locks a data folder."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from service.storage.backends.redis_store import RedisStore
from service.storage.backends.sqlite_store import SqliteStore
from service.storage.base import Store, StoreError

# This metadata key is set from the start of a restore to its end.
RESTORING = "restoring"


def open_store(data_dir: Path, redis_url: str | None, may_create: bool = True) -> Store:
    """Open the store, and refuse it if a restore into it is unfinished."""
    with ExitStack() as stack:
        store = stack.enter_context(closing(connect_to_store(data_dir, redis_url, may_create)))
        if store.meta(RESTORING):
            raise StoreError(
                "a restore into this store has not finished; wait for it, or run it again"
            )
        stack.pop_all()
    return store


def connect_to_store(data_dir: Path, redis_url: str | None, may_create: bool = True) -> Store:
    """Open the store, even if a restore into it is unfinished."""
    if redis_url:
        return RedisStore(redis_url, may_create)
    return SqliteStore(data_dir / "journal.sqlite3", may_create)


@contextmanager
def sole_use_of(
    data_dir: Path, advice: str = "stop it, or choose another --data-dir"
) -> Iterator[None]:
    """Keep a second server out of the folder. The lock ends with its process."""
    data_dir.mkdir(parents=True, exist_ok=True)
    with (data_dir / "server.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StoreError(f"another server is using {data_dir}; {advice}") from None
        yield
