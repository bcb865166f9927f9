"""The pools that this server has in memory, which are those that it holds the lease of."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

from model_store import ModelError
from service.core.errors import SchedulerError
from service.logs import about
from service.models.served import ServedModels
from service.runtime.leases import Leases, PoolElsewhereError
from service.runtime.metrics import Metrics
from service.runtime.store_watch import StoreWatch
from service.storage.base import Store, StoreError, UnreadableError
from service.storage.journaled_pool import JournaledPool

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")

_SECONDS_BETWEEN_READS = 10.0


class OpenPools:
    """What takes up to seconds is done in a thread, and only that pool's requests wait for it."""

    def __init__(
        self,
        store: Store,
        leases: Leases,
        watch: StoreWatch,
        models: ServedModels | None,
        metrics: Metrics,
    ) -> None:
        self._store = store
        self._leases = leases
        self._watch = watch
        self._models = models
        self._metrics = metrics
        self._open: dict[str, JournaledPool] = {}
        self._in_threads: dict[str, asyncio.Future[Any]] = {}
        # Each one's error, and when to try it again.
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

    def at_hand(self) -> list[JournaledPool]:
        """Those that can be looked at without the store, and that no thread has."""
        return [
            journal
            for journal in list(self._open.values())
            if not (journal.may_be_behind or journal.name in self._in_threads)
        ]

    async def admit(self, name: str) -> None:
        """Return once `get` can answer from memory, or raise what the caller should be told."""
        while True:
            self._watch.require_up()
            if self._outages_seen != self._watch.outages:
                # The store may have come back with less than it had.
                self._outages_seen = self._watch.outages
                for each in list(self._open.values()):
                    each.may_be_behind = True
            if name in self._in_threads:
                await self.wait_until_unused(name)
                continue
            lease, journal = self._claim(name), self._open.get(name)
            if lease is None or (journal and journal.lease == lease and not journal.may_be_behind):
                return
            await self._hold(name, self._open_in_thread(name, lease))

    def doubt(self, name: str) -> None:
        """Have its end in the store compared with ours when it is next admitted."""
        if journal := self._open.get(name):
            journal.may_be_behind = True

    async def work_apart(self, name: str, work: Callable[[], _Result]) -> _Result:
        """Admit it, and let a thread have it for that work."""
        await self.admit(name)
        return await self._hold(name, asyncio.to_thread(work))

    async def wait_until_unused(self, name: str) -> None:
        while work := self._in_threads.get(name):
            await asyncio.wait([work])

    def get(self, name: str) -> JournaledPool:
        """After `admit`. An unknown pool reads as an empty one."""
        return self._open.get(name) or self._journal(name, self._leases.first_lease)

    def adopt(self, journal: JournaledPool) -> None:
        """A pool exists from its first entry, so that a refused request leaves nothing behind."""
        if journal.name not in self._open and not journal.is_empty:
            self._open[journal.name] = journal
            self._leases.note_created(journal.name)
            self._metrics.add_pool(journal.name)

    def drop(self, name: str) -> None:
        self.unreadable.pop(name, None)
        if self._open.pop(name, None):
            logger.info("pool %r is no longer served here", name, extra=about("pool_closed", name))
            self._metrics.forget_pool(name)
            if self._models:
                self._models.forget(name)

    async def match_leases(self) -> None:
        """Take over the pools that were given to us, and let go of those that were taken."""
        for name in {*self._open, *self.unreadable, *self._leases.held()}:
            if name not in self._in_threads:
                with suppress(SchedulerError):
                    await self.admit(name)

    async def _hold(self, name: str, work: Awaitable[_Result]) -> _Result:
        """Until the work ends, even if our caller is cancelled first."""

        async def work_and_let_go() -> _Result:
            try:
                return await work
            finally:
                del self._in_threads[name]

        self._in_threads[name] = asyncio.ensure_future(work_and_let_go())
        return cast(_Result, await asyncio.shield(self._in_threads[name]))

    def _claim(self, name: str) -> str | None:
        try:
            lease = self._leases.claim(name)
        except PoolElsewhereError:
            self.drop(name)
            raise
        except StoreError as error:
            self._watch.note(error)
            raise
        if lease is None:
            self.drop(name)
        return lease

    async def _open_in_thread(self, name: str, lease: str) -> None:
        detail, next_try = self.unreadable.get(name, ("", 0.0))
        if time.monotonic() < next_try:
            raise UnreadableError(detail)
        behind = self._open.pop(name, None)
        try:
            self._open[name] = await asyncio.to_thread(self._read, name, lease, behind)
        except StoreError as error:
            self._watch.note(error)
            raise
        self.unreadable.pop(name, None)

    def _read(self, name: str, lease: str, behind: JournaledPool | None) -> JournaledPool:
        started = time.monotonic()
        try:
            if behind and behind.lease == lease:
                behind.current()
                return behind
            journal = self._journal(name, lease)
            if self._models:
                self._models[name]
        except (UnreadableError, ModelError) as error:
            self.unreadable[name] = str(error), time.monotonic() + _SECONDS_BETWEEN_READS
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

    def _journal(self, name: str, lease: str) -> JournaledPool:
        witness = partial(self._metrics.count_event, name)
        return JournaledPool(name, self._store, witness, lease)
