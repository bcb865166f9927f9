"""The interface that the SQLite and Redis stores share, and its errors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from service.core.errors import UnavailableError

# A store keeps the first format until it is given an entry that needs a later one. Until then,
# older releases can still open it.
FIRST_FORMAT, FORMAT_VERSION = 1, 3

_PART_BYTES = 2**18

# Entries or transitions, each with its number, oldest first.
Rows = Sequence[tuple[int, bytes]]


class StoreError(UnavailableError):
    """A store operation failed. After a failed append, the entry may or may not be there."""

    def __init__(self, detail: str) -> None:
        super().__init__("store_unavailable", detail)


class SequenceError(StoreError):
    """The journal does not end where the writer believed. Nothing was written."""


class FencedError(StoreError):
    """Another replica owns the pool now. Nothing was written."""


class UnreadableError(StoreError):
    """The store works, but what it holds is damaged, or newer than this release."""


class Transitions(NamedTuple):
    """The transitions to append with a journal entry, numbered as the pool's decisions are."""

    numbered: Rows
    # The buffer may drop the transitions up to this number.
    drop_through: int


NO_TRANSITIONS = Transitions((), 0)


class Snapshot(NamedTuple):
    data: bytes
    sequence: int
    last_entry: bytes
    # The snapshot that this one was built on, or 0. The base is kept in case this one is damaged.
    base: int

    def parts(self) -> list[bytes]:
        """Split the data into small parts, so that no request waits behind one large write."""
        return [self.data[at : at + _PART_BYTES] for at in range(0, len(self.data), _PART_BYTES)]


class Store(ABC):
    """Keeps each pool's journal, numbered without gaps, its snapshots and its transitions.

    A store is safe to share between threads.
    """

    kind: str
    # Set when the store is first used. It tells a wiped store from the one that was there before.
    id: str

    @abstractmethod
    def heads(self) -> dict[str, int]:
        """Return the number of each pool's last journal entry, all at one instant."""

    def pools(self) -> list[str]:
        """Return the names of the pools that have a journal."""
        return sorted(self.heads())

    @abstractmethod
    def append(
        self,
        pool: str,
        sequence: int,
        entry: bytes,
        transitions: Transitions = NO_TRANSITIONS,
        lease: str = "",
    ) -> None:
        """Add an entry with its transitions, if `sequence` is next and `lease` is still valid."""

    @abstractmethod
    def load_entries(self, pool: str, rows: Rows) -> None:
        """Add a backup's entries. Unlike appended ones, they may start at any number."""

    @abstractmethod
    def load_transitions(self, pool: str, rows: Rows) -> None:
        """Add a backup's transitions."""

    @abstractmethod
    def entries(self, pool: str, after: int, limit: int) -> list[tuple[int, bytes]]:
        """Return up to `limit` journal entries with numbers above `after`, oldest first."""

    @abstractmethod
    def transitions(self, pool: str, after: int, limit: int) -> list[tuple[int, bytes]]:
        """Return up to `limit` transitions with numbers above `after`, oldest first."""

    @abstractmethod
    def transition_range(self, pool: str) -> range:
        """Return the numbers of the buffered transitions."""

    @abstractmethod
    def snapshots(self, pool: str) -> list[int]:
        """Return the number of each snapshot's last entry, in order."""

    @abstractmethod
    def snapshot(self, pool: str, sequence: int) -> bytes: ...

    @abstractmethod
    def save_snapshot(self, pool: str, snapshot: Snapshot) -> None:
        """Save a snapshot, drop all others but its base, and trim the journal before the base.

        Nothing changes unless the journal still has the snapshot's last entry.
        """

    @abstractmethod
    def delete(self, pool: str, lease: str = "") -> None: ...

    @abstractmethod
    def probe(self, size: int = 0) -> None:
        """Raise StoreError unless the store takes a write of that many bytes."""

    @abstractmethod
    def format_version(self) -> int: ...

    @abstractmethod
    def require_format(self, version: int) -> None:
        """Raise the format's version to this one, so that older releases refuse the store."""

    @abstractmethod
    def meta(self, key: str) -> str:
        """Return a value of the store's metadata, or "" if it is not set."""

    @abstractmethod
    def set_meta(self, key: str, value: str) -> None: ...

    def risks(self) -> list[str]:
        """Return a warning for each of the store's own settings that could lose data."""
        return []

    def reserve(self, job: str, seconds: float) -> bool:
        """Take or renew a lock on a job. Return False if another user of the store holds it."""
        return True

    @abstractmethod
    def close(self) -> None: ...


def check_format(found: int, place: str, newest: int = FORMAT_VERSION) -> None:
    if found > newest:
        raise UnreadableError(
            f"{place} has format {found}, and this release reads up to {newest}; "
            "upgrade raise-scheduler"
        )


def out_of_sequence(pool: str, sequence: int, last: int) -> SequenceError:
    return SequenceError(
        f"the journal of pool {pool!r} ends at entry {last}, not {sequence - 1}: another server "
        "writes to this store, or the store lost entries; send the request again"
    )
