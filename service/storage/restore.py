"""Fills an empty store from a backup file.

The store is marked as RESTORING until it is complete, so that no server opens a part of it.
"""

import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from service.core.errors import ConflictError
from service.settings import ENSEMBLE_POLICIES
from service.storage.backends.redis_store import RedisStore
from service.storage.backends.redis_url import parse_redis_url
from service.storage.base import Snapshot, Store, StoreError
from service.storage.formats.backup_file import BackupFile, Summary, damaged, reading_backup
from service.storage.model_repository import FILE_NAME, all_repositories, files_of, repository_of
from service.storage.opening import RESTORING, connect_to_store, sole_use_of

# A restore's lock on the store expires after this long, unless it is renewed.
_LOCK_SECONDS = 5.0


def restore(path: Path, data_dir: Path, redis_url: str | None) -> Summary:
    with ExitStack() as stack:
        backup = stack.enter_context(reading_backup(path))
        for _, policy, name, _ in backup.model_files():
            if policy not in ENSEMBLE_POLICIES or not FILE_NAME.fullmatch(name):
                raise damaged(path, f"it has a model file named {policy}/{name}")
        if redis_url:
            parse_redis_url(redis_url, is_strict=True)
        else:
            stack.enter_context(sole_use_of(data_dir, advice="stop it first"))
        store = stack.enter_context(closing(connect_to_store(data_dir, redis_url)))
        _require_empty(store, data_dir, backup)
        _lock(store)
        if store.meta(RESTORING):
            _empty(store, data_dir)
        else:
            _require_empty(store, data_dir, backup)  # Another restore may have had it meanwhile.
        store.set_meta(RESTORING, "yes")
        try:
            _load(store, data_dir, backup)
        except BaseException:
            # If this fails too, the mark stays, and the next restore empties the store.
            with suppress(StoreError):
                if store.reserve("restore", _LOCK_SECONDS):
                    _empty(store, data_dir)
                    store.set_meta(RESTORING, "")
            raise
        store.set_meta(RESTORING, "")
        return backup.summary(store.kind)


def _require_empty(store: Store, data_dir: Path, backup: BackupFile) -> None:
    """Refuse a store that has data or a running server, unless an unfinished restore left it."""
    if store.meta(RESTORING):
        return
    if pools := store.pools():
        raise _not_empty(f"it has {len(pools)} pool(s), such as {pools[0]!r}")
    for *_, repository in all_repositories(data_dir, store, backup.pools()):
        if any(files_of(repository)):
            raise _not_empty(f"it has models in {repository}")
    if isinstance(store, RedisStore) and store.count_running_replicas():
        raise ConflictError("store_in_use", "a server is using this Redis database; stop it first")


def _not_empty(reason: str) -> ConflictError:
    advice = "restore into a new --data-dir or an empty Redis database"
    return ConflictError("store_not_empty", f"the store is not empty: {reason}; {advice}")


def _lock(store: Store) -> None:
    """Take or renew the lock that keeps other restores out."""
    deadline = time.monotonic() + _LOCK_SECONDS + 1
    while not store.reserve("restore", _LOCK_SECONDS):
        if time.monotonic() > deadline:
            raise ConflictError("store_in_use", "another restore is filling this store")
        time.sleep(0.1)


def _empty(store: Store, data_dir: Path) -> None:
    pools = store.pools()
    for *_, repository in all_repositories(data_dir, store, pools):
        repository.clear()
    for pool in pools:
        store.delete(pool)


def _load(store: Store, data_dir: Path, backup: BackupFile) -> None:
    store.require_format(int(backup.meta("store_format")))
    for pool in backup.pools():
        _load_pool(store, backup, pool)
    for pool, policy, name, data in backup.model_files():
        _lock(store)
        repository_of(data_dir, store, policy, pool).write(name, data)
    # The learner's position holds only in the store of this id.
    store.set_meta("id", backup.meta("store_id"))


def _load_pool(store: Store, backup: BackupFile, pool: str) -> None:
    for rows in backup.batches(pool, "entry"):
        _lock(store)
        store.load_entries(pool, rows)
    base = 0
    for rows in backup.batches(pool, "snapshot"):
        for sequence, data in rows:
            _lock(store)
            entry = backup.entry(pool, sequence)
            assert entry
            store.save_snapshot(pool, Snapshot(data, sequence, entry[1], base))
            if sequence not in store.snapshots(pool):
                raise StoreError(f"the store did not keep a snapshot of pool {pool!r}; try again")
            base = sequence
    for rows in backup.batches(pool, "transition"):
        _lock(store)
        store.load_transitions(pool, rows)
