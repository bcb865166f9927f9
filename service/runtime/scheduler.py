"""The running service: its store, leases, open pools and models.

A route awaits `pools.ensure_open`, and then has the pool to itself until its next `await`. It reads
the pool through `pool`, and changes it inside `transaction`. Work that can grow with the pool goes
through `pools.run_routine`, `run_in_thread` or `read`, so that other pools do not wait for it.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

from service.core import commands
from service.core.errors import NotFoundError, SchedulerError
from service.core.limits import MAX_POOLS, require_at_most
from service.core.pool import Pool
from service.logs import about
from service.models.loading import load_policy, warm_up
from service.policies.base import Policy
from service.runtime.background_learning import BackgroundLearning
from service.runtime.compaction import Compaction
from service.runtime.forecaster import Forecaster
from service.runtime.leases import Leases, SharedLeases
from service.runtime.line_waker import LineWaker
from service.runtime.metrics import Metrics
from service.runtime.open_pools import OpenPools
from service.runtime.store_monitor import StoreMonitor
from service.scheduling.cycle import Placed
from service.scheduling.transaction import Transaction
from service.settings import DEFAULT_POOL, ENSEMBLE_POLICIES, Settings
from service.storage.backends.redis_store import RedisStore
from service.storage.base import StoreError
from service.storage.model_repository import repository_of
from service.storage.opening import open_store, sole_use_of

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_JOBS = 0.5
_SECONDS_BETWEEN_FAILURE_LOGS = 60.0
# How often in each `--abandon-after` a pool is searched for abandoned workflows.
_SWEEPS = 24


class Scheduler:
    """Everything that the routes share. The decisions are made in `service.scheduling`."""

    def __init__(self, settings: Settings) -> None:
        """Open the store, and resume the pools that are ours."""
        self.settings = settings
        self.metrics = Metrics(settings.policy)
        self._next_failure_log = 0.0
        self._queued_jobs: dict[str, asyncio.Task[None]] = {}
        self.compaction = Compaction(settings)
        self.learning: BackgroundLearning | None = None
        with ExitStack() as stack:
            stack.enter_context(sole_use_of(settings.data_dir))
            self.store = stack.enter_context(
                closing(open_store(settings.data_dir, settings.redis_url))
            )
            if settings.policy in ENSEMBLE_POLICIES:
                self.learning = BackgroundLearning(settings, self.store)
                self._base_policy: Policy = self.learning.served.base.ensemble
            else:
                self._base_policy = load_policy(settings.policy, settings.model, settings.changes)
            # This can take seconds, so it comes before any lease is ours.
            warm_up(self._base_policy)
            self.leases = self._take_leases()
            self.monitor = StoreMonitor(self.store, self.leases)
            stack.callback(self.monitor.stop)
            models = self.learning.served if self.learning else None
            self.pools = OpenPools(
                self.store, self.leases, self.monitor, models, self.metrics, settings
            )
            self.line_waker = LineWaker(self.pools, self.policy)
            stack.callback(self.compaction.stop)
            self.forecaster = Forecaster(settings, models)
            stack.callback(self.forecaster.stop)
            if self.learning:
                self.learning.start()
                stack.callback(self.learning.stop)
            self.close = stack.pop_all().close

    def _take_leases(self) -> Leases:
        if not isinstance(self.store, RedisStore):
            return Leases(self.store)
        location = f"{socket.gethostname()}:{self.settings.data_dir.resolve()}"
        return SharedLeases(self.store, self.settings.public_url, location)

    def pool(self, name: str) -> Pool:
        """Return a pool, for reading. An unknown pool reads as an empty one."""
        with self.monitor:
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
        return self._base_policy

    def copy_policy(self, name: str) -> Policy:
        """Return a copy of the pool's policy, for another thread to use."""
        if self.learning:
            served = self.learning.served.loaded(name)
            return served.model.ensemble(overruled=served.overruled)
        return load_policy(self.settings.policy, self.settings.model)

    @contextmanager
    def transaction(self, name: str, team: str | None = None) -> Iterator[Transaction]:
        """Collect a request's events, and journal them as one entry when the block ends.

        `team` is the owner that the request's key is limited to.
        """
        if is_new := name not in self.pools:
            count = len(self.leases.all_pools) + 1
            require_at_most(count, MAX_POOLS, "pools", "delete one with DELETE /pool")
        with self._writing(name):
            journal = self.pools.get(name)
            with journal.transaction(partial(self._droppable, name)) as transaction:
                cursor = transaction.pool.notices.count
                transaction.max_unfinished_tasks = self.settings.max_unfinished_tasks
                transaction.team_clock = None if team is None else journal.team_clocks[team]
                yield transaction
        self.pools.add_if_created(journal)
        if transaction.events:
            self._wake_long_polls(name, transaction.pool, cursor)
        if transaction.events and is_new:
            # The request is in the journal, so it must be answered even if the store fails now.
            with suppress(StoreError), self._writing(name):
                self.policy(name)  # Loads the pool's model.

    async def sweep_if_due(self, name: str) -> None:
        """End the pool's abandoned workflows, if it is time to look for them and it is idle."""
        journal = self.pools.if_idle(name)
        if journal is None or not self.monitor.is_up:
            return
        now, abandon_after = journal.time_now(), self.settings.abandon_after
        if now < journal.next_sweep:
            return
        # A request that is in the journal must be answered even if the store fails now.
        with suppress(SchedulerError):
            if commands.end_abandoned(journal.current(), now, abandon_after):
                await self.pools.run_in_thread(name, partial(self._end_abandoned, name))
            journal.next_sweep = now + abandon_after / _SWEEPS

    async def delete(self, name: str) -> bool:
        """Delete a pool and its models, and return whether there was such a pool."""
        await self.pools.wait_until_idle(name)
        with self._writing(name):
            lease = self.leases.claim(name)
        if lease is not None:
            self.compaction.stop(name)
        await self.pools.hold(name, partial(self._delete, name, lease))
        return lease is not None

    def _delete(self, name: str, lease: str | None) -> None:
        with self._writing(name):
            if lease is not None:
                self.pools.close(name)
                self.store.delete(name, lease)
                self.leases.record_deleted(name)
                logger.info("pool %r is deleted", name, extra=about("pool_deleted", name))
            # The models go last, so that a failed deletion leaves the pool with its models.
            for policy in ENSEMBLE_POLICIES:
                repository_of(self.settings.data_dir, self.store, policy, name).clear()

    def record_decisions(self, name: str, placed: Sequence[Placed]) -> None:
        """Count decisions in the metrics, and log a model's failure at most once a minute."""
        self.metrics.count_decisions(placed)
        for failure in filter(None, (each.decision.failure for each in placed if each.decision)):
            if time.monotonic() >= self._next_failure_log:
                self._next_failure_log = time.monotonic() + _SECONDS_BETWEEN_FAILURE_LOGS
                logger.error(
                    "pool %r: the model failed; a rule answers",
                    name,
                    exc_info=failure,
                    extra=about("model_failed", name),
                )

    async def run_background_jobs(self) -> None:
        """Keep doing what no request asks for: takeovers, snapshots, forecasts and clean-ups."""
        try:
            while True:
                await asyncio.sleep(_SECONDS_BETWEEN_JOBS)
                with _logging_failures():
                    await self._run_jobs_once()
        finally:
            for job in self._queued_jobs.values():
                job.cancel()

    async def _run_jobs_once(self) -> None:
        await self.pools.follow_leases()
        if self.monitor.is_up:
            self.forecaster.poll(self.pools.idle())
        self.compaction.poll(self.pools.idle() if self.monitor.is_up else ())
        for name in self.pools.names:
            if not (self.pools.if_idle(name) or name in self._queued_jobs):
                self._queued_jobs[name] = asyncio.create_task(self._run_jobs_in_turn(name))
            await self.sweep_if_due(name)

    async def _run_jobs_in_turn(self, name: str) -> None:
        """Queue behind a busy pool's requests, since it may never be idle when it is looked at."""
        with _logging_failures():
            await self.pools.wait_until_idle(name)
            if self.monitor.is_up and (journal := self.pools.if_idle(name)):
                self.forecaster.poll([journal])
                self.compaction.poll([journal])
                await self.sweep_if_due(name)
        del self._queued_jobs[name]

    @contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        """Surround a write. If it fails, the store may be down, or the pool another replica's."""
        try:
            with self.monitor:
                yield
        except StoreError:
            self.leases.mark_stale(name)
            raise

    def _end_abandoned(self, name: str) -> None:
        with self.transaction(name) as transaction:
            now, patience = self.pools.get(name).time_now(), self.settings.abandon_after
            for event in commands.end_abandoned(transaction.pool, now, patience):
                transaction.stage(event)

    def _wake_long_polls(self, name: str, pool: Pool, cursor: int) -> None:
        """Wake the engines that have a notice from after the cursor, or that could get a task."""
        if self.pools.long_polls.engines(name):
            self.pools.long_polls.wake(name, pool.notices.engines_since(cursor))
            self.line_waker.note_change(name, pool)

    def _droppable(self, name: str, newest: int) -> int:
        return self.learning.droppable_through(name, newest) if self.learning else 0


@contextmanager
def _logging_failures() -> Iterator[None]:
    try:
        yield
    except Exception:
        logger.exception("a background job failed, and will be tried again")
