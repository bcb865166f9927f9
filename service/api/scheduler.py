"""The server's pools, with their store and models.

Every request runs from start to end on the event loop's thread, so requests never interleave.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

from service.api.metrics import Metrics
from service.api.requests import DEFAULT_POOL
from service.core import commands
from service.core.errors import NotFoundError
from service.core.pool import Pool
from service.dispatch.assigning import Placed
from service.dispatch.ledger import Ledger
from service.learning.background import BackgroundLearning
from service.learning.models import load_policy, warm_up
from service.policies.base import Policy
from service.settings import ENSEMBLE_POLICIES, Settings
from service.storage.base import StoreError
from service.storage.journaled_pool import JournaledPool
from service.storage.opening import open_store, sole_use_of

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_FAILURE_LOGS = 60.0
_SWEEPS_PER_PATIENCE = 24


class Scheduler:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        """Open the store and resume every pool from its journal."""
        self.settings = settings
        self._metrics = metrics
        self._pools: dict[str, JournaledPool] = {}
        self._last_writes: dict[str, float] = {}
        self._next_sweeps: dict[str, float] = {}
        self._next_failure_log = 0.0
        has_versions = settings.policy in ENSEMBLE_POLICIES
        changes = settings.all_changes if has_versions else settings.changes
        self._first_policy = load_policy(settings.policy, settings.model, changes)
        with ExitStack() as stack:
            stack.enter_context(sole_use_of(settings.data_dir))
            self.store = stack.enter_context(
                closing(open_store(settings.data_dir, settings.redis_url))
            )
            self.learning = BackgroundLearning(settings, self.store) if has_versions else None
            for name in self.store.pools():
                self._journal(name)
            warm_up(self._first_policy)
            if self.learning:
                self.learning.start()
                stack.callback(self.learning.stop)
            self.close = stack.pop_all().close

    @property
    def pool_names(self) -> list[str]:
        return sorted(self._pools)

    @property
    def seconds_between_sweeps(self) -> float:
        return self.settings.abandon_after / _SWEEPS_PER_PATIENCE

    def pool(self, name: str) -> Pool:
        """For reading. An unknown pool reads as an empty one."""
        pool = self._journal(name).current()
        pool.fleet.look_at(self._time_in(name, pool))
        return pool

    def require_pool(self, name: str) -> None:
        if name != DEFAULT_POOL and name not in self._pools:
            raise NotFoundError(
                "unknown_pool", f"there is no pool {name!r}; POST /machines makes one"
            )

    def policy(self, name: str) -> Policy:
        # A pool that does not exist has no machines, and must not get a model either.
        if self.learning and (name in self._pools or name == DEFAULT_POOL):
            return self.learning.served[name].ensemble
        return self._first_policy

    def spare_policy(self, name: str) -> Policy:
        """The pool's policy, for another thread to use."""
        if self.learning:
            served = self.learning.served[name]
            return served.model.ensemble(overruled=served.overruled)
        return load_policy(self.settings.policy, self.settings.model)

    @contextmanager
    def transaction(self, name: str) -> Iterator[Ledger]:
        journal = self._journal(name)
        with journal.transaction(partial(self._droppable, name)) as ledger:
            yield ledger
        self._adopt(journal)
        if ledger.events:
            self._last_writes[name] = time.monotonic()
            self._drop_abandoned(journal)

    def note(self, name: str, placed: Placed) -> None:
        """Count what the journal does not hold of a decision."""
        decision, choice = placed.decision, placed.choice
        if decision and choice:
            self._metrics.count_decision(choice, decision)
            if decision.failure and time.monotonic() >= self._next_failure_log:
                self._next_failure_log = time.monotonic() + _SECONDS_BETWEEN_FAILURE_LOGS
                logger.error(
                    "pool %r: the model failed; eft answers", name, exc_info=decision.failure
                )

    def sweep(self) -> None:
        """For the pools that nobody writes to any more."""
        for journal in self._pools.values():
            self._drop_abandoned(journal)

    def _drop_abandoned(self, journal: JournaledPool) -> None:
        # The request before it has been journaled, and must be answered whatever happens here.
        with suppress(StoreError):
            now = self._time_in(journal.name, journal.current())
            if now >= self._next_sweeps.get(journal.name, 0.0):
                with journal.transaction() as ledger:
                    for event in commands.end_abandoned(
                        ledger.pool, now, self.settings.abandon_after
                    ):
                        ledger.add_last(event)
                if ledger.events:
                    self._last_writes[journal.name] = time.monotonic()
                self._next_sweeps[journal.name] = now + self.seconds_between_sweeps

    def _time_in(self, name: str, pool: Pool) -> float:
        """The engine's time, carried forward. Our own clock need not agree with it."""
        if pool.clock == "virtual" or name not in self._last_writes:
            return pool.now
        return pool.now + time.monotonic() - self._last_writes[name]

    def _droppable(self, name: str, newest: int) -> int:
        return self.learning.droppable_through(name, newest) if self.learning else 0

    def _journal(self, name: str) -> JournaledPool:
        journal = self._pools.get(name)
        if journal is None:
            journal = JournaledPool(name, self.store, partial(self._metrics.count_event, name))
            self._adopt(journal)
        return journal

    def _adopt(self, journal: JournaledPool) -> None:
        """A pool exists from its first entry, so that a refused request leaves nothing behind."""
        if journal.name not in self._pools and not journal.is_empty:
            self._pools[journal.name] = journal
            self._last_writes[journal.name] = time.monotonic()
            self.policy(journal.name)  # Loads its model, which the swapper then keeps up to date.
