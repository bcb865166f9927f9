"""Reading a pool back: a snapshot, and then the journal's later entries."""

import logging
from collections.abc import Callable, Sequence

from service.core.errors import SchedulerError
from service.core.events import Event
from service.core.workflow import Workflow
from service.storage.base import Snapshot, Store, UnreadableError
from service.storage.formats.journal import decode_entry, plain_size
from service.storage.formats.snapshots import (
    DamagedSnapshotError,
    decode_snapshot,
    empty_pool,
    encode_snapshot,
)

logger = logging.getLogger(__name__)

_ENTRIES_PER_READ = 256

# Told of an entry's events once they are applied, with the workflow that each one finished.
OnEntry = Callable[[Sequence[Event], Sequence[Workflow | None]], None]


class Recovery:
    """A pool as read from the store. It replays decisions, and never asks a model again."""

    def __init__(self, store: Store, name: str, from_oldest: bool = False) -> None:
        """Load the newest sound snapshot, or with `from_oldest` the earliest state still stored."""
        self._store = store
        self._name = name
        self.pool = empty_pool()
        # The snapshot that it started from, and the last entry applied.
        self.base = self.sequence = 0
        self.journal_bytes = 0
        self.last_entry = b""
        bases = store.snapshots(name)
        if from_oldest and len(bases) == 1 and store.entries(name, 0, 1)[0][0] == 1:
            return
        for base in bases if from_oldest else reversed(bases):
            data = store.snapshot(name, base)
            try:
                self.pool = decode_snapshot(data)
            except DamagedSnapshotError as error:
                logger.warning(
                    "pool %r passes over its snapshot at entry %d: %s", name, base, error
                )
                continue
            self.base = self.sequence = base
            break

    def catch_up(self, on_entry: OnEntry = lambda *_: None) -> bool:
        """Apply the later entries, and say if there were any. After UnreadableError, start anew."""
        before = self.sequence
        while entries := self._store.entries(self._name, self.sequence, _ENTRIES_PER_READ):
            for sequence, entry in entries:
                on_entry(*self._apply(sequence, entry))
            # A busy journal never stops growing.
            if len(entries) < _ENTRIES_PER_READ:
                break
        return self.sequence > before

    def is_still_stored(self) -> bool:
        """Say whether the store still has what was read. Redis can lose it in a power cut."""
        if not self.sequence:
            return True
        rows = self._store.entries(self._name, self.sequence - 1, 1)
        # Straight after a snapshot, only the entry's number is known.
        return any(n == self.sequence and self.last_entry in (entry, b"") for n, entry in rows)

    def note_applied(self, entry: bytes) -> None:
        self.sequence += 1
        self.journal_bytes += plain_size(entry)
        self.last_entry = entry

    def _apply(self, sequence: int, entry: bytes) -> tuple[list[Event], list[Workflow | None]]:
        try:
            if sequence != self.sequence + 1:
                raise ValueError("it is missing")
            events = decode_entry(entry)
            finished = [self.pool.apply(event) for event in events]
        except (ValueError, KeyError, TypeError, SchedulerError) as error:
            raise UnreadableError(
                f"cannot read entry {self.sequence + 1} in the journal of pool {self._name!r} "
                f"({error}); restore the store from a backup"
            ) from error
        self.note_applied(entry)
        return events, finished


def compact(store: Store, name: str) -> None:
    """Take a snapshot. It needs nothing from the server, and so never holds up a request."""
    state = Recovery(store, name)
    if state.catch_up():
        data = encode_snapshot(state.pool)
        decode_snapshot(data)  # The journal is trimmed on the strength of it.
        store.save_snapshot(name, Snapshot(data, state.sequence, state.last_entry, state.base))
