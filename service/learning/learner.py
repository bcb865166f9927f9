"""The online learner: it turns each pool's buffered windows into new versions of its model."""

import logging
import threading
import time
from dataclasses import dataclass
from math import isfinite

import numpy as np
import torch
from safetensors import SafetensorError

from model_store import LearnerProgress
from service.learning.buffer import has_full_window, resumed_cursor, window_size
from service.learning.models import Model, PoolModels
from service.learning.window_update import WindowUpdater
from service.policies.feature_sets import FEATURE_SETS
from service.policies.networks import EnsembleNetworks, load_weights, weights_of
from service.policies.transition import Transition
from service.storage.base import Store, StoreError

logger = logging.getLogger(__name__)

VERSIONS_KEPT = 20
_IDLE_SECONDS = 0.25
_SECONDS_AFTER_FAILURE = 5.0
# A pool that has gone quiet, as a replay's does, gives back its memory.
_SECONDS_NETWORKS_ARE_KEPT = 2 * 86_400.0
# One read of a whole window would keep Redis from the server's writes for milliseconds.
_TRANSITIONS_PER_READ = 128


@dataclass
class _PoolLearner:
    model: Model
    # Ahead of the model's own cursor when a window gave nothing to publish.
    cursor: int
    updater: WindowUpdater | None = None
    last_update: float = 0.0


class Learner:
    """Only reads the store. The server finds new versions in the model folders."""

    def __init__(self, store: Store, models: PoolModels, window: int | None = None) -> None:
        torch.set_num_threads(1)
        self._store = store
        self._models = models
        self._window = window
        self._pools: dict[str, _PoolLearner] = {}

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            try:
                if not self.learn_pending(stop):
                    stop.wait(_IDLE_SECONDS)
            except (StoreError, OSError) as error:
                logger.warning("the learner waits: %s", error)
                stop.wait(_SECONDS_AFTER_FAILURE)

    def learn_pending(self, stop: threading.Event | None = None) -> int:
        """Take one window from each pool that has one. Say how many that was."""
        return sum(
            self._learn_window(pool) for pool in self._store.pools() if not (stop and stop.is_set())
        )

    def _learn_window(self, pool: str) -> bool:
        state = self._state_of(pool)
        size = window_size(state.model, self._window)
        state.cursor = resumed_cursor(self._store, pool, state.cursor)
        if not has_full_window(self._store, pool, state.cursor, size):
            if time.monotonic() > state.last_update + _SECONDS_NETWORKS_ARE_KEPT:
                state.updater = None
            return False
        rows = self._read(pool, state.cursor, size + 1)
        if len(rows) < 2:
            return False
        cursor = rows[-2][0]
        window = [step for _, data in rows if (step := _usable(data, state.model))]
        if len(window) < len(rows):
            logger.warning("pool %r: passed over %d transitions", pool, len(rows) - len(window))
        if len(window) >= 2:
            try:
                self._update(pool, state, window, cursor)
            except OSError:
                raise
            except Exception:
                # Trying it again would only keep the other pools waiting.
                logger.exception("pool %r: a window could not be learned, and is skipped", pool)
        state.cursor, state.last_update = cursor, time.monotonic()
        return True

    def _state_of(self, pool: str) -> _PoolLearner:
        state = self._pools.get(pool)
        model = self._models.newest(pool, state.model if state else None)
        if state is None or model is not state.model:
            state = self._pools[pool] = _PoolLearner(model, model.cursor_in(self._store.id))
        return state

    def _read(self, pool: str, after: int, count: int) -> list[tuple[int, bytes]]:
        rows: list[tuple[int, bytes]] = []
        while len(rows) < count:
            limit = min(_TRANSITIONS_PER_READ, count - len(rows))
            more = self._store.transitions(pool, rows[-1][0] if rows else after, limit)
            if not more:
                break
            rows += more
        return rows

    def _update(
        self, pool: str, state: _PoolLearner, window: list[Transition], cursor: int
    ) -> None:
        model = state.model
        # Until the result is published, a failure must leave no half-trained networks behind.
        updater, state.updater = state.updater or _updater_for(model), None
        rng = np.random.default_rng([model.manifest.seed, model.windows])
        statistics = updater.update(window, model.windows, rng)
        weights = weights_of(updater.networks)
        if not all(np.isfinite(array).all() for array in weights.values()):
            logger.error("pool %r: an update gave weights that are not finite; discarded", pool)
            return
        progress = LearnerProgress(
            store_id=self._store.id, cursor=cursor, windows=model.windows + 1
        )
        scores = {name: value for name, value in statistics.items() if isfinite(value)}
        manifest = model.manifest.model_copy(update={"learner": progress, "scores": scores})
        store = self._models.store(pool)
        manifest = store.publish(manifest, weights, after=model.manifest.version)
        state.model, state.updater = Model(manifest, model.profile, weights), updater
        store.prune(VERSIONS_KEPT)
        summary = ", ".join(f"{name} {value:.3g}" for name, value in statistics.items())
        logger.info("pool %r: learned version %d (%s)", pool, manifest.version, summary)


def _usable(data: bytes, model: Model) -> Transition | None:
    """None if it is damaged, or was recorded by a model of another shape before a restart."""
    try:
        transition = Transition.decode(data)
    except (SafetensorError, KeyError, ValueError):
        return None
    architecture = model.profile.architecture
    fits = (
        transition.feature_set == FEATURE_SETS[architecture.features].stored_name
        and len(transition.votes) == architecture.members
    )
    return transition if fits else None


def _updater_for(model: Model) -> WindowUpdater:
    networks = EnsembleNetworks(model.profile.architecture)
    load_weights(networks, model.weights)
    return WindowUpdater(networks, model.profile.update)
