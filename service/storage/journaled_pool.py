"""A pool whose every change is in the journal before it is in memory."""

from collections.abc import Sequence
from contextlib import suppress

from service.core.errors import SchedulerError
from service.core.events import Event
from service.core.pool import Pool
from service.core.workflow import Workflow
from service.storage.base import BufferedTransition, SequenceError, Store, StoreError
from service.storage.codec import decode_entry, encode_entry

_ENTRIES_PER_READ = 1000


class JournaledPool:
    """For one thread. Recovery replays decisions from the journal and never asks a model again."""

    def __init__(self, name: str, store: Store) -> None:
        self.name = name
        self._store = store
        self._pool = Pool()
        self._sequence = 0
        self._may_be_behind = True

    @property
    def is_empty(self) -> bool:
        return self._sequence == 0

    def current(self) -> Pool:
        """The state, with whatever the journal has gained since a failed or foreign write."""
        if self._may_be_behind:
            while entries := self._store.entries(self.name, self._sequence, _ENTRIES_PER_READ):
                for sequence, entry in entries:
                    self._recover(sequence, entry)
            self._may_be_behind = False
        return self._pool

    def commit(
        self, events: Sequence[Event], transition: BufferedTransition | None = None
    ) -> list[Workflow]:
        """Journal events that were checked against `current()`. Give the workflows they finish."""
        sequence, entry = self._sequence + 1, encode_entry(events)
        try:
            self._store.append(self.name, sequence, entry, transition)
        except SequenceError:
            # The journal may even be shorter than ours, so only a fresh start is sure to match it.
            self._pool, self._sequence, self._may_be_behind = Pool(), 0, True
            raise
        except StoreError:
            if not self._has_landed(sequence, entry):
                self._may_be_behind = True
                raise
        self._sequence = sequence
        return [workflow for event in events if (workflow := self._pool.apply(event))]

    def _has_landed(self, sequence: int, entry: bytes) -> bool:
        with suppress(StoreError):
            return self._store.entries(self.name, sequence - 1, 1) == [(sequence, entry)]
        return False

    def _recover(self, sequence: int, entry: bytes) -> None:
        try:
            if sequence != self._sequence + 1:
                raise ValueError("it is missing")
            for event in decode_entry(entry):
                self._pool.apply(event)
        except (ValueError, KeyError, TypeError, SchedulerError) as error:
            raise StoreError(
                f"cannot read entry {self._sequence + 1} in the journal of pool {self.name!r} "
                f"({error}); restore the store from a backup"
            ) from error
        self._sequence = sequence
