"""The online learner: it takes the pools in turn, within its share of a core."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch

from model_store import ModelError
from service.learning.online.buffer import unlearned
from service.learning.online.pool_learner import PoolLearner
from service.models.pool_models import PoolModels
from service.models.records import Progress
from service.settings import DEFAULT_LEARNER_TIMEOUT
from service.storage.base import Store, StoreError, UnreadableError

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 0.25
_SECONDS_AFTER_FAILURE = 5.0
# One learner holds a pool's lease at a time. Another may take it if it is not renewed.
_LEASE_SECONDS = 8.0
# The state of a pool that has had no work for this long is freed.
_SECONDS_A_POOL_IS_KEPT = 2 * 86_400.0


class Learner:
    """Writes only models and their records. Each server polls for new versions."""

    def __init__(
        self, store: Store, models: PoolModels, heartbeat: Callable[[], None] = lambda: None
    ) -> None:
        torch.set_num_threads(1)
        self._store = store
        self._models = models
        self._send_heartbeat, self._last_heartbeat = heartbeat, time.monotonic()
        # The end of each pool's transition buffer, which falls only if the pool is deleted.
        self._newest: dict[str, int] = {}
        self._pools: dict[str, PoolLearner] = {}
        self._last_steps: dict[str, float] = {}
        self._not_before: dict[str, float] = {}

    def run(self, stop: threading.Event, cpu_share: float) -> None:
        """Learn until `stop`, resting after each step to use at most that share of one core."""
        has_ended = threading.Event()
        threading.Thread(target=self._renew_leases, args=(stop, has_ended), daemon=True).start()
        try:
            while not stop.is_set():
                started = time.thread_time()
                try:
                    pause = 0.0 if self.step(stop) else _IDLE_SECONDS
                except StoreError as error:
                    logger.warning("the learner waits: %s", error)
                    pause = _SECONDS_AFTER_FAILURE
                self._rest(stop, max(pause, (time.thread_time() - started) * (1 / cpu_share - 1)))
        finally:
            has_ended.set()

    def step(self, stop: threading.Event | None = None) -> int:
        """Take one step for each pool that has one to take. Return the number taken."""
        pools = self._store.pools()
        for deleted in self._pools.keys() - pools:
            self._release(deleted)
        return sum(self._try_step(pool) for pool in pools if not (stop and stop.is_set()))

    def _try_step(self, pool: str) -> bool:
        """Take a step, or back off from a pool that fails, so that it holds up no other."""
        if time.monotonic() < self._not_before.get(pool, 0.0):
            return False
        self._not_before.pop(pool, None)
        try:
            return self._step(pool)
        except (UnreadableError, ModelError, OSError) as error:
            logger.warning("pool %r: the learner waits: %s", pool, error)
            self._not_before[pool] = time.monotonic() + _SECONDS_AFTER_FAILURE
            return False

    def _rest(self, stop: threading.Event, seconds: float) -> None:
        while seconds > 0 and not stop.wait(min(seconds, 1.0)):
            self._heartbeat()
            seconds -= 1.0

    def _step(self, pool: str) -> bool:
        self._heartbeat()
        if pool not in self._pools:
            cursor = self._models.read(pool, Progress).cursor_in(self._store.id)
            window = self._models.base.profile.update.window
            if unlearned(self._store, pool, cursor) <= window or not self._take_lease(pool):
                return False
            is_ours = partial(self._is_ours, pool)
            self._pools[pool] = PoolLearner(self._store, self._models, pool, is_ours)
            self._last_steps[pool] = time.monotonic()
        if self._pools[pool].step():
            self._last_steps[pool] = time.monotonic()
            return True
        is_quiet = time.monotonic() > self._last_steps[pool] + _SECONDS_A_POOL_IS_KEPT
        if is_quiet or not self._is_ours(pool):
            self._release(pool)
        return False

    def _release(self, pool: str) -> None:
        del self._pools[pool], self._last_steps[pool]
        self._newest.pop(pool, None)

    def _take_lease(self, pool: str) -> bool:
        return self._store.reserve(f"learn:{pool}", _LEASE_SECONDS)

    def _is_ours(self, pool: str) -> bool:
        """Return False if the pool has been deleted, or another learner has its lease."""
        newest = self._store.transition_range(pool).stop
        if newest < self._newest.get(pool, 0):
            return False
        self._newest[pool] = newest
        return self._take_lease(pool)

    def _renew_leases(self, stop: threading.Event, has_ended: threading.Event) -> None:
        """Renew the leases from a thread, since a step can take minutes. Stop if a step hangs."""
        while not (has_ended.wait(_LEASE_SECONDS / 4) or stop.is_set()):
            if time.monotonic() < self._last_heartbeat + DEFAULT_LEARNER_TIMEOUT:
                with suppress(StoreError):
                    for pool in list(self._pools):
                        self._take_lease(pool)

    def _heartbeat(self) -> None:
        self._last_heartbeat = time.monotonic()
        self._send_heartbeat()
