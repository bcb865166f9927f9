"""What the service asks of a store."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from service.core.errors import UnavailableError

FORMAT_VERSION = 1


class StoreError(UnavailableError):
    """The store did not do as asked. After a failed append, the entry may or may not be there."""

    def __init__(self, detail: str) -> None:
        super().__init__("store_unavailable", detail)


class SequenceError(StoreError):
    """The journal does not end where the writer believed. Nothing was written."""


class Transitions(NamedTuple):
    """To append with a journal entry, each under its decision's number in the pool."""

    numbered: Sequence[tuple[int, bytes]]
    # The buffer may drop the transitions up to this number.
    drop_through: int


NO_TRANSITIONS = Transitions((), 0)


class Store(ABC):
    """For each pool, a journal numbered from 1 without gaps, and a buffer of transitions.

    Safe to share between threads.
    """

    kind: str
    # Set when the store is first used. It tells a wiped store from the one that was there before.
    id: str

    @abstractmethod
    def pools(self) -> list[str]:
        """The names of the pools that have a journal."""

    @abstractmethod
    def append(
        self, pool: str, sequence: int, entry: bytes, transitions: Transitions = NO_TRANSITIONS
    ) -> None:
        """Write both or neither, and only if `sequence` is the journal's next number."""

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
    def ping(self) -> None:
        """Raise StoreError unless the store answers."""

    @abstractmethod
    def close(self) -> None: ...


def check_format(found: int, place: str) -> None:
    if found > FORMAT_VERSION:
        raise StoreError(
            f"{place} has format {found}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade raise-scheduler"
        )


def out_of_sequence(pool: str, sequence: int, last: int) -> SequenceError:
    return SequenceError(
        f"the journal of pool {pool!r} ends at entry {last}, not {sequence - 1}: another server "
        "writes to this store, or the store lost entries; send the request again"
    )
