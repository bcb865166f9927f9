"""The online learner: it takes the pools in turn, within its share of a core."""

import logging
import threading
import time

import torch

from model_store import ModelError
from service.learning.buffer import has_full_window
from service.learning.pool_learner import PoolLearner
from service.learning.pool_models import PoolModels
from service.learning.records import Progress
from service.storage.base import Store, StoreError

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 0.25
_SECONDS_AFTER_FAILURE = 5.0
# A pool that has gone quiet, as a replay's does, gives back its memory.
_SECONDS_A_POOL_IS_KEPT = 2 * 86_400.0


class Learner:
    """Only reads the store. The server finds new versions in the model folders."""

    def __init__(self, store: Store, models: PoolModels) -> None:
        torch.set_num_threads(1)
        self._store = store
        self._models = models
        self._pools: dict[str, PoolLearner] = {}
        self._last_steps: dict[str, float] = {}

    def run(self, stop: threading.Event, cpu_share: float) -> None:
        """After each step, rest for long enough to keep to that share of one core."""
        while not stop.is_set():
            started = time.thread_time()
            try:
                pause = 0.0 if self.step(stop) else _IDLE_SECONDS
            except (StoreError, ModelError, OSError) as error:
                logger.warning("the learner waits: %s", error)
                pause = _SECONDS_AFTER_FAILURE
            stop.wait(max(pause, (time.thread_time() - started) * (1 / cpu_share - 1)))

    def step(self, stop: threading.Event | None = None) -> int:
        """Take one step for each pool that has one to take. Say how many that was."""
        return sum(self._step(pool) for pool in self._store.pools() if not (stop and stop.is_set()))

    def _step(self, pool: str) -> bool:
        if pool not in self._pools:
            cursor = self._models.read(pool, Progress).cursor_in(self._store.id)
            window = self._models.base.profile.update.window
            if not has_full_window(self._store, pool, cursor, window):
                return False
            self._pools[pool] = PoolLearner(self._store, self._models, pool)
            self._last_steps[pool] = time.monotonic()
        if self._pools[pool].step():
            self._last_steps[pool] = time.monotonic()
            return True
        if time.monotonic() > self._last_steps[pool] + _SECONDS_A_POOL_IS_KEPT:
            del self._pools[pool], self._last_steps[pool]
        return False
