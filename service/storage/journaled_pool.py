"""A pool whose every change is in the journal before anyone is told of it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from service.core.errors import SchedulerError
from service.core.events import Event
from service.core.pool import Pool
from service.core.workflow import Workflow
from service.dispatch.ledger import Ledger
from service.storage.base import NO_TRANSITIONS, SequenceError, Store, StoreError, Transitions
from service.storage.codec import decode_entry, encode_entry

logger = logging.getLogger(__name__)

_ENTRIES_PER_READ = 1000

# Told once of each event that lands from now on, with the workflow that it finished.
Witness = Callable[[Event, Workflow | None], None]


class JournaledPool:
    """For one thread. Recovery replays decisions from the journal and never asks a model again."""

    def __init__(self, name: str, store: Store, witness: Witness = lambda *_: None) -> None:
        self.name = name
        self._store = store
        self._witness: Witness = lambda *_: None
        self._pool = Pool()
        self._sequence = self._witnessed = 0
        self._may_be_behind = True
        self.current()
        self._witness = witness

    @property
    def is_empty(self) -> bool:
        return self._sequence == 0

    def current(self) -> Pool:
        """The state, with whatever the journal has gained since a failed or foreign write."""
        if self._may_be_behind:
            while entries := self._store.entries(self.name, self._sequence, _ENTRIES_PER_READ):
                for sequence, entry in entries:
                    self._recover(sequence, entry)
            self._may_be_behind, self._witnessed = False, self._sequence
        return self._pool

    @contextmanager
    def transaction(self, droppable: Callable[[int], int] = lambda newest: 0) -> Iterator[Ledger]:
        """Journal the ledger's events as one entry, or leave no trace of them.

        `droppable` says, given the newest transition's number, up to which the buffer may drop.
        """
        ledger = Ledger(self.current())
        try:
            yield ledger
            if not ledger.events:
                return
            transitions = NO_TRANSITIONS
            if ledger.transitions:
                encoded = [(number, step.encode()) for number, step in ledger.transitions]
                transitions = Transitions(encoded, droppable(encoded[-1][0]))
            self._append(encode_entry(ledger.events), transitions)
            ledger.apply_rest()
        except BaseException:
            if ledger.finished:
                self._start_again()
            raise
        self._advance(ledger.events, ledger.finished)

    def _append(self, entry: bytes, transitions: Transitions) -> None:
        sequence = self._sequence + 1
        try:
            self._store.append(self.name, sequence, entry, transitions)
        except SequenceError as error:
            # The journal may even be shorter than ours, so only a fresh start is sure to match it.
            logger.error("%s", error)
            self._start_again()
            raise
        except StoreError:
            with suppress(StoreError):
                if self._store.entries(self.name, sequence - 1, 1) == [(sequence, entry)]:
                    return
            self._may_be_behind = True
            raise

    def _start_again(self) -> None:
        self._pool, self._sequence, self._may_be_behind = Pool(), 0, True

    def _advance(self, events: Sequence[Event], finished: Sequence[Workflow | None]) -> None:
        self._sequence += 1
        if self._sequence > self._witnessed:
            self._witnessed = self._sequence
            for event, workflow in zip(events, finished, strict=True):
                self._witness(event, workflow)

    def _recover(self, sequence: int, entry: bytes) -> None:
        try:
            if sequence != self._sequence + 1:
                raise ValueError("it is missing")
            events = decode_entry(entry)
            finished = [self._pool.apply(event) for event in events]
        except (ValueError, KeyError, TypeError, SchedulerError) as error:
            number = self._sequence + 1
            self._start_again()
            raise StoreError(
                f"cannot read entry {number} in the journal of pool {self.name!r} "
                f"({error}); restore the store from a backup"
            ) from error
        self._advance(events, finished)
