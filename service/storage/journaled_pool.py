"""A pool whose every change is in the journal before anyone is told of it."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from service.core.events import Event
from service.core.pool import Pool
from service.core.skew import SkewMonitor
from service.core.team_clock import TeamClock
from service.core.workflow import Workflow
from service.logs import about
from service.scheduling.presence import Presence
from service.scheduling.transaction import Transaction
from service.storage.base import (
    FIRST_FORMAT,
    NO_TRANSITIONS,
    Store,
    StoreError,
    Transitions,
    UnreadableError,
)
from service.storage.formats.journal import encode_entry
from service.storage.formats.versions import format_needed
from service.storage.recovery import Recovery

logger = logging.getLogger(__name__)

_LONGEST_IDLE = 365 * 86_400.0

# Told once of each event that lands from now on, with the workflow that it finished.
EventListener = Callable[[Event, Workflow | None], None]


class JournaledPool:
    """A pool with its journal. Only one thread at a time may use it."""

    def __init__(
        self,
        name: str,
        store: Store,
        listener: EventListener = lambda *_: None,
        lease: str = "",
        presence: Presence | None = None,
    ) -> None:
        self.name = name
        self.lease = lease
        self._store = store
        self._listener: EventListener = lambda *_: None
        self._announced = 0
        # None when it must be read again from the start.
        self._state: Recovery | None = None
        self.may_be_behind = True
        # The store is known to have at least this format, so that an entry takes only one write.
        self._store_format = FIRST_FORMAT
        self.skew_monitor = SkewMonitor()
        self.team_clocks: defaultdict[str, TeamClock] = defaultdict(TeamClock)
        self.presence = presence or Presence()
        # By the pool's clock, when to look for abandoned workflows next.
        self.next_sweep = 0.0
        self.current()
        self._listener = listener
        self._last_write = time.monotonic()
        self.presence.opened_at = self.time_to_show()

    @property
    def is_empty(self) -> bool:
        return self._announced == 0

    @property
    def state(self) -> Recovery:
        """The state, with whatever the journal has gained since a failed or foreign write."""
        if self._state and self.may_be_behind and not self._state.is_still_stored():
            logger.error(
                "the store has lost the latest entries of pool %r; its engine should /sync",
                self.name,
                extra=about("entries_lost", self.name),
            )
            self._state = None
        if self._state is None:
            self._state = Recovery(self._store, self.name)
        state = self._state
        if self.may_be_behind:
            self._store_format = FIRST_FORMAT
            try:
                state.catch_up(lambda events, finished: self._announce(state, events, finished))
            except UnreadableError:
                self._start_again()
                raise
            self.may_be_behind, self._announced = False, state.sequence
        return state

    def current(self) -> Pool:
        return self.state.pool

    def time_now(self) -> float:
        """Return the pool's latest time, carried forward while this server has had the pool."""
        pool = self.current()
        return pool.now + (0.0 if pool.clock == "virtual" else time.monotonic() - self._last_write)

    def time_to_show(self) -> float:
        """Return the time that reads are as of. Unlike `time_now`, a restart keeps it."""
        pool = self.current()
        now = time.time() + pool.clock_offsets.service
        # An engine may count seconds from a start of its own, even in a pool with a wall clock.
        has_own_epoch = pool.first_arrival is not None and now > pool.now + _LONGEST_IDLE
        if pool.clock == "virtual" or has_own_epoch:
            return self.time_now()
        return max(now, pool.now)

    def note_snapshot(self, journal_bytes: int) -> None:
        if self._state:
            self._state.journal_bytes = max(0, self._state.journal_bytes - journal_bytes)

    @contextmanager
    def transaction(
        self, droppable: Callable[[int], int] = lambda newest: 0
    ) -> Iterator[Transaction]:
        """Journal the transaction's events as one entry, or leave no trace of them.

        `droppable` says, given the newest transition's number, up to which the buffer may drop.
        """
        state = self.state
        transaction = Transaction(state.pool, self.skew_monitor, self.presence)
        try:
            yield transaction
            if not transaction.events:
                return
            transitions = NO_TRANSITIONS
            if transaction.transitions:
                transitions = Transitions(
                    transaction.transitions, droppable(transaction.transitions[-1][0])
                )
            prepared = transaction.prepared
            entry = prepared.entry if prepared else encode_entry(transaction.events)
            self._require_format(format_needed(transaction.events, state.pool.fleet.former))
            self._append(state.sequence + 1, entry, transitions)
            transaction.apply_staged()
        except BaseException:
            if transaction.finished:
                self._start_again()
            raise
        self._last_write = time.monotonic()
        state.note_applied(entry)
        self._announce(state, transaction.events, transaction.finished)

    def _require_format(self, version: int) -> None:
        if version > self._store_format:
            self._store.require_format(version)
            self._store_format = version

    def _append(self, sequence: int, entry: bytes, transitions: Transitions) -> None:
        try:
            self._store.append(self.name, sequence, entry, transitions, self.lease)
        except StoreError:
            # It may yet land. The next request looks, and its sequence number bars a second copy.
            self.may_be_behind = True
            raise

    def _start_again(self) -> None:
        self._state, self.may_be_behind = None, True

    def _announce(
        self, state: Recovery, events: Sequence[Event], finished: Sequence[Workflow | None]
    ) -> None:
        is_news, self._announced = (
            state.sequence > self._announced,
            max(state.sequence, self._announced),
        )
        if is_news:
            for event, workflow in zip(events, finished, strict=True):
                self._listener(event, workflow)
