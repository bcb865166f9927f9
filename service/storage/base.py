"""What the service asks of a store."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from service.core.errors import UnavailableError

# A store has the first format until it takes an entry that only a later one has. Up to then, the
# release before can still open it.
FIRST_FORMAT, FORMAT_VERSION = 1, 2

_PART_BYTES = 2**18


# Entries or transitions, each with its number, oldest first.
Rows = Sequence[tuple[int, bytes]]


class StoreError(UnavailableError):
    """The store did not do as asked. After a failed append, the entry may or may not be there."""

    def __init__(self, detail: str) -> None:
        super().__init__("store_unavailable", detail)


class SequenceError(StoreError):
    """The journal does not end where the writer believed. Nothing was written."""


class FencedError(StoreError):
    """Another replica owns the pool now. Nothing was written."""


class UnreadableError(StoreError):
    """The store works, but what it holds is damaged, or newer than this release."""


class Transitions(NamedTuple):
    """To append with a journal entry, each under its decision's number in the pool."""

    numbered: Rows
    # The buffer may drop the transitions up to this number.
    drop_through: int


NO_TRANSITIONS = Transitions((), 0)


class Snapshot(NamedTuple):
    data: bytes
    sequence: int
    last_entry: bytes
    # The earlier snapshot that it was built on, or 0. That stays, in case this one is damaged.
    base: int

    def parts(self) -> list[bytes]:
        """Each is written alone, so that no request waits behind a large write."""
        return [self.data[at : at + _PART_BYTES] for at in range(0, len(self.data), _PART_BYTES)]


class Store(ABC):
    """For each pool: a journal numbered without gaps, its snapshots, and a buffer of transitions.

    Safe to share between threads.
    """

    kind: str
    # Set when the store is first used. It tells a wiped store from the one that was there before.
    id: str

    @abstractmethod
    def heads(self) -> dict[str, int]:
        """The number of each pool's last journal entry, all at one instant."""

    def pools(self) -> list[str]:
        """The names of the pools that have a journal."""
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
        """Write both or neither, and only if `sequence` is next and `lease` is still the pool's."""

    @abstractmethod
    def load_entries(self, pool: str, rows: Rows) -> None:
        """Add a backup's entries. Unlike appended ones, they may start at any number."""

    @abstractmethod
    def load_transitions(self, pool: str, rows: Rows) -> None:
        """Add a backup's transitions."""

    @abstractmethod
    def entries(self, pool: str, after: int, limit: int) -> list[tuple[int, bytes]]:
        """Journal entries with their numbers, oldest first."""

    @abstractmethod
    def transitions(self, pool: str, after: int, limit: int) -> list[tuple[int, bytes]]:
        """Buffered transitions with their numbers, oldest first."""

    @abstractmethod
    def transition_range(self, pool: str) -> range:
        """From the oldest buffered transition's number to the newest's."""

    @abstractmethod
    def snapshots(self, pool: str) -> list[int]:
        """The entries up to which there is a snapshot, in order."""

    @abstractmethod
    def snapshot(self, pool: str, sequence: int) -> bytes: ...

    @abstractmethod
    def save_snapshot(self, pool: str, snapshot: Snapshot) -> None:
        """Keep only it and its base, and drop the entries before that base.

        Nothing changes unless the journal still has its last entry.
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
        """A fact about the whole store, or "" if it is not set."""

    @abstractmethod
    def set_meta(self, key: str, value: str) -> None: ...

    def risks(self) -> list[str]:
        """The ways in which the store's own settings could lose data, each with its remedy."""
        return []

    def reserve(self, job: str, seconds: float) -> bool:
        """Take a job for that long, or keep it, unless another user of the store has it."""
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
