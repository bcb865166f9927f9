"""The pools that this server has in memory, which are those that it holds the lease of."""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial

from model_store import ModelError
from service.api.metrics import Metrics
from service.api.store_watch import StoreWatch
from service.core.errors import SchedulerError
from service.learning.served import ServedModels
from service.logs import about
from service.storage.base import Store, StoreError, UnreadableError
from service.storage.journaled_pool import JournaledPool
from service.storage.leases import Leases, PoolElsewhereError

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_READS = 10.0


class OpenPools:
    """Reading a pool takes up to seconds, and is done off the event loop for the others' sake."""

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
        self._opening: dict[str, asyncio.Future[None]] = {}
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
        """Those that can be looked at without the store."""
        return [journal for journal in self._open.values() if not journal.may_be_behind]

    async def admit(self, name: str) -> None:
        """Return once `get` can answer from memory, or raise what the caller should be told."""
        while True:
            self._watch.require_up()
            if self._outages_seen != self._watch.outages:
                # The store may have come back with less than it had.
                self._outages_seen = self._watch.outages
                for each in self._open.values():
                    each.may_be_behind = True
            if name not in self._opening:
                lease = self._claim(name)
                journal = self._open.get(name)
                if lease is None or (
                    journal and journal.lease == lease and not journal.may_be_behind
                ):
                    return
                self._opening[name] = asyncio.ensure_future(self._open_in_thread(name, lease))
            await asyncio.shield(self._opening[name])

    async def check(self, name: str) -> None:
        """Admit it again, once its end in the store has been compared with ours."""
        if journal := self._open.get(name):
            journal.may_be_behind = True
        await self.admit(name)

    async def wait_until_unused(self, name: str) -> None:
        while opening := self._opening.get(name):
            await asyncio.wait([opening])

    def get(self, name: str) -> JournaledPool:
        """After `admit`. An unknown pool reads as an empty one."""
        return self._open.get(name) or self._journal(name, self._leases.first_lease)

    def adopt(self, journal: JournaledPool) -> None:
        """A pool exists from its first entry, so that a refused request leaves nothing behind."""
        if journal.name not in self._open and not journal.is_empty:
            self._open[journal.name] = journal
            self._leases.note_created(journal.name)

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
            with suppress(SchedulerError):
                await self.admit(name)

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
        try:
            detail, next_try = self.unreadable.get(name, ("", 0.0))
            if time.monotonic() < next_try:
                raise UnreadableError(detail)
            # Nothing else may touch it meanwhile.
            behind = self._open.pop(name, None)
            try:
                self._open[name] = await asyncio.to_thread(self._read, name, lease, behind)
            except StoreError as error:
                self._watch.note(error)
                raise
            self.unreadable.pop(name, None)
        finally:
            del self._opening[name]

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
        logger.info(
            "pool %r is served here, after %.2f s of reading",
            name,
            time.monotonic() - started,
            extra=about("pool_opened", name),
        )
        return journal

    def _journal(self, name: str, lease: str) -> JournaledPool:
        return JournaledPool(name, self._store, partial(self._metrics.count_event, name), lease)
