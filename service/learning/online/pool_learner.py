"""Online learning for one pool, a short step at a time.

a live window -> replays of recent work -> nominate the weights as they stand -> next window
                                                |
           once enough newer work has come, the gate judges the nominee on that work
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from math import isfinite
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from service.learning.online import buffer, gate
from service.learning.online.recent_work import RecentWork, Sample
from service.learning.online.replay_update import ReplayUpdater
from service.learning.online.window_update import WindowUpdater
from service.logs import about
from service.models.pool_models import PoolModels
from service.models.records import Orders, Progress, Verdict
from service.policies.arrays import Weights
from service.policies.ensemble.networks import EnsembleNetworks, load_weights, weights_of
from service.storage.base import Store, StoreError

logger = logging.getLogger(__name__)

_VERDICTS_KEPT = 50
_CANDIDATE_FILE = "candidate.safetensors"
_LINEAGE = "lineage"


class _Nominee(NamedTuple):
    """A copy of the candidate's weights that waits for the gate."""

    weights: Weights
    # The last decision that they have learned from.
    cursor: int


class PoolLearner:
    def __init__(
        self, store: Store, models: PoolModels, pool: str, is_ours: Callable[[], bool]
    ) -> None:
        """`is_ours` turns false if the pool is deleted, or another learner takes it, in a step."""
        self._is_ours = is_ours
        self._store = store
        self._models = models
        self._pool = pool
        self._recent = RecentWork(store, pool)
        self._incumbent = models.incumbent(pool)
        self._progress = progress = models.read(pool, Progress)
        progress.cursor, progress.store_id = progress.cursor_in(store.id), store.id
        self._start_from(self._saved_candidate() or self._incumbent.weights)

    def step(self) -> bool:
        """Do the next piece of work. Return whether there was one."""
        if not self._may_learn():
            return False
        try:
            worked = self._replay() or self._nominate() or self._judge() or self._learn_window()
        except (OSError, StoreError):
            raise
        except Exception:
            # Trying it again would only keep the other pools waiting.
            logger.exception(
                "pool %r: learning failed, and starts from the incumbent",
                self._pool,
                extra=about("learning_failed", self._pool),
            )
            self._progress.failures += 1
            self._recent, worked = RecentWork(self._store, self._pool), True
            self._start_from(self._incumbent.weights)
        if worked and self._is_ours():
            self._models.write(self._pool, self._progress)
        return worked

    def _may_learn(self) -> bool:
        """Return False under a pin or without the lease. Restart after a rollback."""
        if not self._is_ours():
            return False
        incumbent = self._models.incumbent(self._pool, self._incumbent)
        if self._models.read(self._pool, Orders).pinned == incumbent.version:
            return False
        if incumbent is not self._incumbent:
            self._incumbent = incumbent
            self._start_from(incumbent.weights)
        return True

    def _start_from(self, weights: Weights) -> None:
        profile = self._incumbent.profile
        self._networks = networks = EnsembleNetworks(profile.architecture)
        load_weights(networks, {name: weights[name] for name in networks.state_dict()})
        self._window_updater = WindowUpdater(networks, profile.update)
        self._replay_updater = ReplayUpdater(networks, profile)
        self._replays_left = 0
        self._replayed_sample: Sample | None = None
        self._round_is_over = False
        self._nominee: _Nominee | None = None
        self._may_have_new_work = True

    def _rng(self, purpose: int) -> np.random.Generator:
        counts = (self._progress.windows, self._progress.replayed_decisions)
        return np.random.default_rng([self._incumbent.manifest.seed, purpose, *counts])

    def _learn_window(self) -> bool:
        progress, profile = self._progress, self._incumbent.profile
        cursor = buffer.resumed_cursor(self._store, self._pool, progress.cursor)
        if cursor != progress.cursor:
            progress.cursor, self._nominee = cursor, None
            self._recent = RecentWork(self._store, self._pool)
        window = buffer.read_window(self._store, self._pool, cursor, profile)
        if window is None:
            return False
        progress.cursor = window.cursor
        if len(window.transitions) < 2:
            return True
        statistics = self._window_updater.update(window.transitions, progress.windows, self._rng(0))
        progress.windows += 1
        progress.live_decisions += len(window.transitions) - 1
        progress.last_window = self._count_dropped(statistics)
        if profile.replay.windows:
            self._recent.catch_up()
            self._replayed_sample = self._recent.before(
                progress.cursor, profile.gate.fewest_workflows
            )
        self._replays_left = profile.replay.windows if self._replayed_sample else 0
        self._round_is_over = True
        return True

    def _replay(self) -> bool:
        if not (self._replays_left and self._replayed_sample):
            return False
        self._replays_left -= 1
        rng = self._rng(1)
        stream = self._replayed_sample.stream(self._incumbent.profile.update.window + 1, rng)
        self._progress.last_replay = self._count_dropped(self._replay_updater.update(stream, rng))
        self._progress.replayed_decisions += stream.task_count
        return True

    def _count_dropped(self, statistics: dict[str, float]) -> dict[str, float]:
        """Add up the dropped gradients, and return the other statistics that are finite."""
        self._progress.dropped_gradients += int(statistics.pop("dropped_gradients", 0))
        return {name: value for name, value in statistics.items() if isfinite(value)}

    def _nominate(self) -> bool:
        if not self._round_is_over:
            return False
        self._round_is_over, weights = False, weights_of(self._networks)
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise FloatingPointError("an update gave weights that are not finite")
        if not self._incumbent.profile.gate.enabled:
            self._promote(weights, {})
        elif self._nominee is None:
            self._nominee, self._may_have_new_work = _Nominee(weights, self._progress.cursor), True
        self._save_candidate()
        return True

    def _judge(self) -> bool:
        if self._nominee is None or not (self._recent.catch_up() or self._may_have_new_work):
            return False
        self._may_have_new_work = False
        incumbent, settings = self._incumbent, self._incumbent.profile.gate
        unseen = self._recent.after(self._nominee.cursor, settings.fewest_workflows)
        if len(unseen) < settings.fewest_workflows:
            return False
        (weights, _), self._nominee, rng = self._nominee, None, self._rng(2)
        verdict = gate.judge(
            replace(incumbent, weights=weights).ensemble(),
            incumbent.ensemble(),
            incumbent.version,
            lambda: unseen.stream(settings.stream_decisions, rng),
            settings,
        )
        if self._may_learn() and self._incumbent is incumbent:
            self._apply_verdict(verdict, weights)
        return True

    def _apply_verdict(self, verdict: Verdict, weights: Weights) -> None:
        progress = self._progress
        ratios = verdict.model_dump(include={"candidate_over_incumbent", "candidate_over_eft"})
        logger.info(
            "pool %r: a candidate is %s, at %.4f of the incumbent's flowtime and %.4f of eft's",
            self._pool,
            verdict.outcome,
            verdict.candidate_over_incumbent,
            verdict.candidate_over_eft,
            extra=about("gate_verdict", self._pool),
        )
        if verdict.outcome == "promoted":
            self._promote(weights, ratios)
        elif verdict.outcome == "discarded":
            self._start_from(self._incumbent.weights)
        self._save_candidate()
        if verdict.outcome == "promoted" or verdict.incumbent_over_eft < 1:
            progress.overruled_weights = None
        elif verdict.incumbent_loses_to_eft:
            progress.overruled_weights = self._incumbent.manifest.weights_sha256
        progress.verdicts = [*progress.verdicts, verdict][-_VERDICTS_KEPT:]
        counts = progress.verdict_counts
        counts[verdict.outcome] = counts.get(verdict.outcome, 0) + 1

    def _promote(self, weights: Weights, scores: dict[str, float]) -> None:
        self._incumbent = self._models.publish(self._pool, self._incumbent, weights, scores)

    def _save_candidate(self) -> None:
        """Store the weights in training, since small gains add up over rounds and restarts."""
        arrays: dict[str, NDArray[Any]] = {**weights_of(self._networks), _LINEAGE: self._lineage()}
        self._models.store(self._pool).write(_CANDIDATE_FILE, safetensors.numpy.save(arrays))

    def _saved_candidate(self) -> Weights | None:
        data = self._models.store(self._pool).read(_CANDIDATE_FILE)
        try:
            arrays = safetensors.numpy.load(data or b"")
        except safetensors.SafetensorError:
            return None
        return arrays if np.array_equal(arrays.pop(_LINEAGE, []), self._lineage()) else None

    def _lineage(self) -> NDArray[np.uint8]:
        """Return what the candidate was trained from, as text in an array."""
        architecture = self._incumbent.profile.architecture.model_dump_json()
        text = self._incumbent.manifest.weights_sha256 + architecture
        return np.frombuffer(text.encode(), np.uint8)
