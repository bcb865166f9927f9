"""The pools that this server has in memory, which are those whose leases it holds."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

from model_store import ModelError
from service.core.errors import SchedulerError
from service.core.pool import Pool
from service.logs import about
from service.models.served import ServedModels
from service.runtime.leases import Leases, PoolElsewhereError
from service.runtime.long_polls import LongPolls
from service.runtime.metrics import Metrics
from service.runtime.quick_callers import QuickCallers
from service.runtime.store_monitor import StoreMonitor
from service.scheduling.presence import Presence
from service.settings import Settings
from service.storage.base import Store, UnreadableError
from service.storage.journaled_pool import JournaledPool

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")

_RETRY_SECONDS = 10.0


class OpenPools:
    """The open pools. Slow work on a pool runs in a thread, and only that pool's requests wait."""

    def __init__(
        self,
        store: Store,
        leases: Leases,
        monitor: StoreMonitor,
        models: ServedModels | None,
        metrics: Metrics,
        settings: Settings,
    ) -> None:
        self._store = store
        self._leases = leases
        self._monitor = monitor
        self._models = models
        self._metrics = metrics
        self._settings = settings
        self.long_polls = LongPolls()
        self._open: dict[str, JournaledPool] = {}
        self._busy: dict[str, asyncio.Future[Any]] = {}
        self._quick_callers = QuickCallers()
        # For each pool that cannot be read: the error, and when to try again.
        self.unreadable: dict[str, tuple[str, float]] = {}
        self._outages_seen = 0
        for name, lease in leases.held().items():
            with suppress(UnreadableError):
                self._open[name] = self._read(name, lease, None)

    def __contains__(self, name: str) -> bool:
        return name in self._open

    @property
    def names(self) -> list[str]:
        return sorted(self._open)

    def idle(self) -> list[JournaledPool]:
        """Return the pools that are up to date in memory, and that no thread is using."""
        return [journal for name in list(self._open) if (journal := self.if_idle(name))]

    def if_idle(self, name: str) -> JournaledPool | None:
        journal = self._open.get(name)
        return journal if journal and not (journal.may_be_behind or name in self._busy) else None

    async def ensure_open(self, name: str) -> None:
        """Wait until the pool is ours, up to date and idle. It stays so until the next `await`."""
        while True:
            self._monitor.require_up()
            if self._outages_seen != self._monitor.outages:
                # The store may have come back with less than it had.
                self._outages_seen = self._monitor.outages
                for each in list(self._open.values()):
                    each.may_be_behind = True
            if name in self._busy:
                await self.wait_until_idle(name)
                continue
            lease, journal = self._claim(name), self._open.get(name)
            if lease is None or (journal and journal.lease == lease and not journal.may_be_behind):
                return
            await self._run_exclusively(name, self._open_in_thread(name, lease))

    def mark_stale(self, name: str) -> None:
        """Make the next `ensure_open` compare the pool with its journal in the store."""
        if journal := self._open.get(name):
            journal.may_be_behind = True

    async def run_routine(
        self,
        name: str,
        caller: Hashable,
        work: Callable[[], _Result],
        is_small: Callable[[Pool], bool] = lambda _: True,
    ) -> _Result:
        """Open the pool, and run `work`: on the event loop if it is small and its caller quick."""
        await self.ensure_open(name)
        if self._quick_callers.includes(name, caller) and is_small(self.get(name).current()):
            return self._quick_callers.time(name, caller, work)
        return await self.hold(name, partial(self._run_on_trial, name, caller, work))

    async def run_in_thread(self, name: str, work: Callable[[], _Result]) -> _Result:
        """Open the pool, and run work that may change much of it in a thread."""
        await self.ensure_open(name)
        self._quick_callers.forget(name)
        return await self.hold(name, work)

    async def read(self, name: str, work: Callable[[], _Result]) -> _Result:
        """Open the pool, and run work that leaves it as it is in a thread."""
        await self.ensure_open(name)
        return await self.hold(name, work)

    async def hold(self, name: str, work: Callable[[], _Result]) -> _Result:
        """Run `work` in a thread while the pool's other requests wait. The pool is not opened."""
        await self.wait_until_idle(name)
        return await self._run_exclusively(name, asyncio.to_thread(work))

    async def wait_until_idle(self, name: str) -> None:
        while work := self._busy.get(name):
            await asyncio.wait([work])

    def get(self, name: str) -> JournaledPool:
        """Return a pool, after `ensure_open`. An unknown pool reads as an empty one."""
        return self._open.get(name) or self._load(name, self._leases.first_lease)

    def add_if_created(self, journal: JournaledPool) -> None:
        """Keep a new pool once it has a journal entry. A refused request leaves no pool behind."""
        if journal.name not in self._open and not journal.is_empty:
            self._open[journal.name] = journal
            self._leases.record_created(journal.name)
            self._metrics.add_pool(journal.name)
            self.long_polls.wake(journal.name)

    def close(self, name: str) -> None:
        """Drop a pool from memory."""
        self.unreadable.pop(name, None)
        self._quick_callers.forget(name)
        if self._open.pop(name, None):
            logger.info("pool %r is no longer served here", name, extra=about("pool_closed", name))
            self._metrics.forget_pool(name)
            self.long_polls.wake(name)
            if self._models:
                self._models.forget(name)

    async def follow_leases(self) -> None:
        """Open the pools whose leases we have gained, and close those whose leases we have lost."""
        # A long poll may wait for a pool that another replica then creates.
        for name in {*self._open, *self.unreadable, *self._leases.held(), *self.long_polls.pools}:
            if name not in self._busy:
                with suppress(SchedulerError):
                    await self.ensure_open(name)

    def _run_on_trial(self, name: str, caller: Hashable, work: Callable[[], _Result]) -> _Result:
        result = self._quick_callers.time(name, caller, work)
        journal = self._open.get(name)
        if journal is None or journal.may_be_behind:
            self._quick_callers.forget(name)
        elif self._quick_callers.includes(name, caller):
            # The work may have been quick only because it did not read a table that is stale.
            journal.current().forecast.room(journal.time_to_show())
        return result

    async def _run_exclusively(self, name: str, work: Awaitable[_Result]) -> _Result:
        """Mark the pool as busy until the work ends, even if the caller is cancelled first."""

        async def work_and_release() -> _Result:
            try:
                return await work
            finally:
                del self._busy[name]

        self._busy[name] = asyncio.ensure_future(work_and_release())
        return cast(_Result, await asyncio.shield(self._busy[name]))

    def _claim(self, name: str) -> str | None:
        """Return our lease on the pool. Close the pool if it is gone, or another replica's."""
        try:
            with self._monitor:
                lease = self._leases.claim(name)
        except PoolElsewhereError:
            self.close(name)
            self.long_polls.wake(name)
            raise
        if lease is None:
            self.close(name)
        return lease

    async def _open_in_thread(self, name: str, lease: str) -> None:
        detail, next_try = self.unreadable.get(name, ("", 0.0))
        if time.monotonic() < next_try:
            raise UnreadableError(detail)
        behind = self._open.pop(name, None)
        self._quick_callers.forget(name)
        with self._monitor:
            self._open[name] = await asyncio.to_thread(self._read, name, lease, behind)
        self.unreadable.pop(name, None)
        self.long_polls.wake(name)

    def _read(self, name: str, lease: str, behind: JournaledPool | None) -> JournaledPool:
        """Read a pool and its model from the store, or only the entries that `behind` lacks."""
        started = time.monotonic()
        try:
            if behind and behind.lease == lease:
                behind.current()
                return behind
            journal = self._load(name, lease)
            if self._models:
                self._models[name]  # Loads the pool's model.
        except (UnreadableError, ModelError) as error:
            self.unreadable[name] = str(error), time.monotonic() + _RETRY_SECONDS
            logger.error("%s", error, extra=about("pool_unreadable", name))
            raise UnreadableError(str(error)) from error
        self._metrics.add_pool(name)
        logger.info(
            "pool %r is served here, after %.2f s of reading",
            name,
            time.monotonic() - started,
            extra=about("pool_opened", name),
        )
        return journal

    def _load(self, name: str, lease: str) -> JournaledPool:
        witness = partial(self._metrics.count_event, name)
        presence = Presence(self._settings.engine_timeout, self._settings.abandon_after)
        return JournaledPool(name, self._store, witness, lease, presence)
