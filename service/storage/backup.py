"""Copies a store into a backup file while servers write to it. It only reads the store.

Journals only grow, so their lengths at one instant describe the whole store at that instant. The
backup notes those lengths, and copies up to them. If a snapshot or a deletion has meanwhile taken
away something that it needs, it notes them again, and copies what it still lacks.
"""

from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from service.storage.base import Store, StoreError
from service.storage.formats.backup_file import BackupFile, Summary, creating_backup
from service.storage.model_repository import all_repositories, files_of
from service.storage.opening import open_store

_ATTEMPTS = 10
# A larger read would keep Redis from the servers' writes for milliseconds.
_ROWS_PER_READ = 128


def back_up(path: Path, data_dir: Path, redis_url: str | None) -> Summary:
    """Write a backup. If a pool cannot be copied, keep the others and raise StoreError."""
    with (
        closing(open_store(data_dir, redis_url, may_create=False)) as store,
        creating_backup(path) as backup,
    ):
        for _ in range(_ATTEMPTS):
            # Read these first, so that no transition is newer than the journal that is copied.
            buffers = {pool: store.transition_range(pool) for pool in store.pools()}
            backup.set_meta("created", datetime.now(UTC).isoformat(timespec="seconds"))
            if not (left_out := _copy_journals(store, backup)):
                break
        for pool in backup.pools():
            _copy_transitions(store, backup, pool, buffers.get(pool, range(0)))
        for pool, policy, repository in all_repositories(data_dir, store, backup.pools()):
            backup.add_model_files(pool, policy, files_of(repository))
        backup.set_meta("store_id", store.id)
        backup.set_meta("store_format", str(store.format_version()))
        summary = backup.summary(store.kind)
    if left_out:
        raise StoreError(
            f"the backup {path} lacks the pool {', '.join(map(repr, left_out))}, whose journal has "
            "a gap or was trimmed faster than it could be read; it has every other pool"
        )
    return summary


def _copy_journals(store: Store, backup: BackupFile) -> list[str]:
    """Bring every journal in the backup up to this instant. Return the pools where that failed."""
    heads = store.heads()
    for deleted in {*backup.pools()} - heads.keys():
        backup.drop(deleted)
    failed = []
    for pool, head in heads.items():
        if not (_extend(store, backup, pool, head) or _copy_pool(store, backup, pool, head)):
            backup.drop(pool)
            failed.append(pool)
    return failed


def _extend(store: Store, backup: BackupFile, pool: str, head: int) -> bool:
    """Add the entries that the backup lacks. Return whether the store's journal continues it."""
    last = backup.entry(pool)
    return (
        last is not None
        and last[0] <= head
        and _copy_entries(store, backup, pool, last[0] + 1, head)
        and _is_still_stored(store, pool, last)
    )


def _copy_pool(store: Store, backup: BackupFile, pool: str, head: int) -> bool:
    """Copy the newest snapshot up to `head` and the later entries. Return whether that worked."""
    backup.drop(pool)
    # A start of 0 is the empty pool, which serves for as long as the journal has its first entry.
    *earlier, start = [0, *(base for base in store.snapshots(pool) if base <= head)]
    if not _copy_from(store, backup, pool, start, head):
        return False
    # The previous start is a fallback for a damaged snapshot. It is the first to be trimmed, and
    # the backup can do without it.
    if earlier and not _copy_from(store, backup, pool, earlier[-1], start - 1):
        backup.drop(pool, before=start)
    return _is_still_stored(store, pool, backup.entry(pool))


def _copy_from(store: Store, backup: BackupFile, pool: str, base: int, last: int) -> bool:
    if base:
        backup.add(pool, "snapshot", [(base, store.snapshot(pool, base))])
    first = max(base, 1)
    return (
        _copy_entries(store, backup, pool, first, last)
        # Otherwise what we read may be a part, or belong to a pool that has been made anew.
        and (not base or base in store.snapshots(pool))
        and (last < first or _is_still_stored(store, pool, backup.entry(pool, first)))
    )


def _copy_entries(store: Store, backup: BackupFile, pool: str, first: int, last: int) -> bool:
    """Copy the entries from `first` to `last`, and return whether the store had them all."""
    for start in range(first, last + 1, _ROWS_PER_READ):
        wanted = range(start, min(start + _ROWS_PER_READ, last + 1))
        rows = store.entries(pool, start - 1, len(wanted))
        if [number for number, _ in rows] != [*wanted]:
            return False
        backup.add(pool, "entry", rows)
    return True


def _is_still_stored(store: Store, pool: str, entry: tuple[int, bytes] | None) -> bool:
    return entry is not None and store.entries(pool, entry[0] - 1, 1) == [entry]


def _copy_transitions(store: Store, backup: BackupFile, pool: str, buffer: range) -> None:
    """Copy the transitions in `buffer`, except those that the learner has used up meanwhile."""
    after = buffer.start - 1
    while buffer and (
        rows := [row for row in store.transitions(pool, after, _ROWS_PER_READ) if row[0] in buffer]
    ):
        backup.add(pool, "transition", rows)
        after = rows[-1][0]
