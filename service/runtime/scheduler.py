"""The server's pools, with their store and models.

Once its pool is admitted, a request has the pool to itself until it has its answer.
"""

import logging
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

from service.core import commands
from service.core.errors import NotFoundError
from service.core.limits import MAX_POOLS, require_at_most
from service.core.pool import Pool
from service.logs import about
from service.models.loading import load_policy, warm_up
from service.policies.base import Policy
from service.runtime.background_learning import BackgroundLearning
from service.runtime.compaction import Compaction
from service.runtime.garbage import Freezer
from service.runtime.leases import Leases, SharedLeases
from service.runtime.metrics import Metrics
from service.runtime.open_pools import OpenPools
from service.runtime.store_watch import StoreWatch
from service.scheduling.cycle import Placed
from service.scheduling.transaction import Transaction
from service.settings import DEFAULT_POOL, ENSEMBLE_POLICIES, Settings
from service.storage.backends.redis_store import RedisStore
from service.storage.base import StoreError
from service.storage.journaled_pool import JournaledPool
from service.storage.model_repository import repository_of
from service.storage.opening import open_store, sole_use_of

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_FAILURE_LOGS = 60.0
_SWEEPS_PER_PATIENCE = 24


class Scheduler:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        """Open the store, and resume the pools that are ours."""
        self.settings = settings
        self._metrics = metrics
        self._next_failure_log = 0.0
        self.freezer = Freezer()
        self.compaction = Compaction(settings)
        self.learning: BackgroundLearning | None = None
        with ExitStack() as stack:
            stack.enter_context(sole_use_of(settings.data_dir))
            self.store = stack.enter_context(
                closing(open_store(settings.data_dir, settings.redis_url))
            )
            if settings.policy in ENSEMBLE_POLICIES:
                self.learning = BackgroundLearning(settings, self.store)
                self._first_policy: Policy = self.learning.served.base.ensemble
            else:
                self._first_policy = load_policy(settings.policy, settings.model, settings.changes)
            # Before any lease is ours, since it can take seconds.
            warm_up(self._first_policy)
            self.leases = self._take_leases()
            self.watch = StoreWatch(self.store, self.leases)
            stack.callback(self.watch.stop)
            models = self.learning.served if self.learning else None
            self.pools = OpenPools(self.store, self.leases, self.watch, models, metrics)
            stack.callback(self.compaction.stop)
            if self.learning:
                self.learning.start()
                stack.callback(self.learning.stop)
            self.close = stack.pop_all().close

    def _take_leases(self) -> Leases:
        if not isinstance(self.store, RedisStore):
            return Leases(self.store)
        seat = f"{socket.gethostname()}:{self.settings.data_dir.resolve()}"
        return SharedLeases(self.store, self.settings.public_url, seat)

    def pool(self, name: str) -> Pool:
        """For reading. An unknown pool reads as an empty one."""
        with self._watching():
            journal = self.pools.get(name)
        return journal.current()

    def time_to_show(self, name: str) -> float:
        """Return the time that an answer's forecasts are as of."""
        return self.pools.get(name).time_to_show()

    def require_pool(self, name: str) -> None:
        if name != DEFAULT_POOL and name not in self.pools:
            raise NotFoundError(
                "unknown_pool", f"there is no pool {name!r}; POST /machines makes one"
            )

    def policy(self, name: str) -> Policy:
        # A pool that does not exist has no machines, and must not get a model either.
        if self.learning and name in self.pools:
            return self.learning.served[name].ensemble
        return self._first_policy

    def spare_policy(self, name: str) -> Policy:
        """The pool's policy, for another thread to use."""
        if self.learning:
            served = self.learning.served.loaded(name)
            return served.model.ensemble(overruled=served.overruled)
        return load_policy(self.settings.policy, self.settings.model)

    @contextmanager
    def transaction(self, name: str) -> Iterator[Transaction]:
        if name not in self.pools:
            count = len(self.leases.all_pools) + 1
            require_at_most(count, MAX_POOLS, "pools", "delete one with DELETE /pool")
        with self._watching(name):
            journal = self.pools.get(name)
            with journal.transaction(partial(self._droppable, name)) as transaction:
                transaction.max_unfinished_tasks = self.settings.max_unfinished_tasks
                yield transaction
        self.pools.adopt(journal)
        if transaction.events:
            # It has been journaled, and must be answered whatever happens here.
            with suppress(StoreError), self._watching(name):
                self.policy(name)  # Loads a new pool's model, which the swapper then keeps.
                self._drop_abandoned(journal)

    def delete(self, name: str) -> bool:
        """Say whether there was such a pool."""
        with self._watching(name):
            lease = self.leases.claim(name)
            if lease is not None:
                self.compaction.stop(name)
                self.pools.drop(name)
                self.store.delete(name, lease)
                self.leases.note_deleted(name)
                logger.info("pool %r is deleted", name, extra=about("pool_deleted", name))
            # Last, and on a repeat too, so that a failure costs a standing pool nothing.
            for policy in ENSEMBLE_POLICIES:
                repository_of(self.settings.data_dir, self.store, policy, name).clear()
        return lease is not None

    def note(self, name: str, placed: Sequence[Placed]) -> None:
        """Count what the journal does not hold of decisions."""
        self._metrics.count_decisions(placed)
        for failure in filter(None, (each.decision.failure for each in placed if each.decision)):
            if time.monotonic() >= self._next_failure_log:
                self._next_failure_log = time.monotonic() + _SECONDS_BETWEEN_FAILURE_LOGS
                logger.error(
                    "pool %r: the model failed; eft answers",
                    name,
                    exc_info=failure,
                    extra=about("model_failed", name),
                )

    async def tend(self) -> None:
        """What no request brings about: takeovers, snapshots, and letting go of old work."""
        await self.pools.match_leases()
        self.compaction.poll(self.pools.at_hand() if self.watch.is_up else ())
        for journal in self.pools.at_hand():
            with suppress(StoreError), self._watching(journal.name):
                self.watch.require_up()
                self._drop_abandoned(journal)

    @contextmanager
    def _watching(self, written_pool: str | None = None) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            self.watch.note(error)
            if written_pool:
                self.leases.doubt(written_pool)
            raise

    def _drop_abandoned(self, journal: JournaledPool) -> None:
        now, patience = journal.time_now(), self.settings.abandon_after
        if now >= journal.next_sweep:
            with journal.transaction() as transaction:
                for event in commands.end_abandoned(transaction.pool, now, patience):
                    transaction.stage(event)
            journal.next_sweep = now + patience / _SWEEPS_PER_PATIENCE

    def _droppable(self, name: str, newest: int) -> int:
        return self.learning.droppable_through(name, newest) if self.learning else 0
