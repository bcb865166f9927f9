"""Online learning for one pool, a short step at a time.

a live window -> replays of recent work -> nominate the weights as they stand -> next window
                                                |
           once enough newer work has come, the gate judges the nominee on that work

A round trains the part of the model that has most decisions yet to learn from.
"""

import logging
from collections.abc import Callable
from functools import partial
from math import isfinite

import numpy as np

from service.learning.online import buffer, gate
from service.learning.online.candidate import Candidate, Nominee
from service.learning.online.recent_work import RecentWork, Sample
from service.logs import about
from service.models.pool_models import PoolModels
from service.models.records import Orders, Progress, Verdict
from service.policies.architecture import PartName
from service.policies.arrays import Weights
from service.policies.ensemble.networks import weights_of
from service.policies.features.transition import Transition
from service.storage.base import Store, StoreError

logger = logging.getLogger(__name__)

_VERDICTS_KEPT = 50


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
        self._candidates: dict[PartName, Candidate] = {}
        self._unlearned: dict[PartName, list[Transition]] = {}
        # The round that is under way: its candidate, its sample, and how many replays it has left.
        self._round: Candidate | None = None
        self._replayed_sample: Sample | None = None
        self._replays_left = 0
        self._may_have_new_work = True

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
            self._start_from_incumbent()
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
            self._start_from_incumbent()
        return True

    def _start_from_incumbent(self) -> None:
        self._candidates = {part: Candidate(self._incumbent, part) for part in self._candidates}
        self._round, self._replays_left, self._unlearned = None, 0, {}

    def _rng(self, purpose: int) -> np.random.Generator:
        counts = (self._progress.windows, self._progress.replayed_decisions)
        return np.random.default_rng([self._incumbent.manifest.seed, purpose, *counts])

    def _learn_window(self) -> bool:
        progress = self._progress
        cursor = buffer.resumed_cursor(self._store, self._pool, progress.cursor)
        if cursor != progress.cursor:
            progress.cursor, self._recent = cursor, RecentWork(self._store, self._pool)
            for each in self._candidates.values():
                each.nominee = None
        window = buffer.read_window(self._store, self._pool, cursor, self._incumbent)
        if window is None:
            return False
        progress.cursor = window.cursor
        part, transitions = self._next_to_learn(window)
        if len(transitions) < 2:
            return True
        if part not in self._candidates:
            repository = self._models.store(self._pool)
            self._candidates[part] = Candidate.resumed(repository, self._incumbent, part)
        candidate = self._candidates[part]
        profile, updater = candidate.profile, candidate.window_updater
        statistics = updater.update(transitions, progress.windows, self._rng(0))
        progress.windows += 1
        progress.live_decisions += len(transitions) - 1
        progress.last_window = self._count_dropped(statistics)
        self._round, self._replayed_sample = candidate, None
        if profile.replay.windows:
            self._recent.catch_up()
            sample = self._recent.before(progress.cursor, profile.gate.fewest_workflows)
            self._replayed_sample = sample.for_part(part)
        self._replays_left = candidate.replay_updater.replays if self._replayed_sample else 0
        return True

    def _next_to_learn(self, window: buffer.Window) -> tuple[PartName, list[Transition]]:
        """Take the transitions of the part that has most. So one that is seldom asked has turns."""
        for name, transitions in window.transitions.items():
            self._unlearned.setdefault(name, []).extend(transitions)
        part = max(window.transitions, key=lambda name: len(self._unlearned[name]))
        latest = self._unlearned.pop(part)[-self._incumbent.profile.update.window :]
        return part, latest + window.following[part]

    def _replay(self) -> bool:
        if not (self._round and self._replays_left and self._replayed_sample):
            return False
        rng, left = self._rng(1), self._replays_left
        self._replays_left -= 1
        draw_stream = partial(self._replayed_sample.stream, rng=rng)
        tasks, statistics = self._round.replay_updater.update(draw_stream, left, rng)
        self._progress.last_replay = self._count_dropped(statistics)
        self._progress.replayed_decisions += tasks
        return True

    def _count_dropped(self, statistics: dict[str, float]) -> dict[str, float]:
        """Add up the dropped gradients, and return the other statistics that are finite."""
        self._progress.dropped_gradients += int(statistics.pop("dropped_gradients", 0))
        return {name: value for name, value in statistics.items() if isfinite(value)}

    def _nominate(self) -> bool:
        if (candidate := self._round) is None:
            return False
        self._round, weights = None, weights_of(candidate.networks)
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise FloatingPointError("an update gave weights that are not finite")
        if not candidate.profile.gate.enabled:
            self._promote(candidate.part, weights, {})
        elif candidate.nominee is None:
            candidate.nominee, self._may_have_new_work = (
                Nominee(weights, self._progress.cursor),
                True,
            )
        self._save_candidates()
        return True

    def _judge(self) -> bool:
        nominees = [(each, each.nominee) for each in self._candidates.values() if each.nominee]
        if not (nominees and (self._recent.catch_up() or self._may_have_new_work)):
            return False
        candidate, (weights, cursor) = min(nominees, key=lambda pair: pair[1].cursor)
        incumbent, part, settings = self._incumbent, candidate.part, candidate.profile.gate
        unseen = self._recent.after(cursor, settings.fewest_workflows).for_part(part)
        self._may_have_new_work = len(unseen) >= settings.fewest_workflows
        if not self._may_have_new_work:
            return False
        candidate.nominee = None
        verdict = gate.judge(
            incumbent.with_weights(part, weights).ensemble(),
            incumbent.ensemble(),
            incumbent.version,
            partial(unseen.stream, settings.stream_decisions, self._rng(2)),
            settings,
            part,
        )
        if self._may_learn() and self._incumbent is incumbent:
            self._apply_verdict(verdict, weights)
        return True

    def _apply_verdict(self, verdict: Verdict, weights: Weights) -> None:
        progress, part = self._progress, verdict.part
        names = {"candidate_over_incumbent", "candidate_over_eft", "candidate_over_rule"}
        ratios = ", ".join(f"{name} {ratio:.4f}" for name, ratio in verdict.ratios().items())
        message, extra = "pool %r: a candidate for %s is %s: %s", about("gate_verdict", self._pool)
        logger.info(message, self._pool, part, verdict.outcome, ratios, extra=extra)
        if verdict.outcome == "promoted":
            self._promote(part, weights, verdict.model_dump(include=names, exclude_none=True))
        elif verdict.outcome == "discarded":
            self._candidates[part] = Candidate(self._incumbent, part)
        self._save_candidates()
        standing, loses = verdict.incumbent_over_eft, verdict.incumbent_loses_to_eft
        if verdict.incumbent_over_rule is not None:
            standing, loses = verdict.incumbent_over_rule, verdict.incumbent_loses_to_rule
        if verdict.outcome == "promoted" or standing < 1:
            progress.set_overruled(part, None)
        elif loses:
            progress.set_overruled(part, self._incumbent.parts[part].checksum)
        progress.verdicts = [*progress.verdicts, verdict][-_VERDICTS_KEPT:]
        counts = progress.verdict_counts
        counts[verdict.outcome] = counts.get(verdict.outcome, 0) + 1

    def _promote(self, part: PartName, weights: Weights, scores: dict[str, float]) -> None:
        self._incumbent = self._models.publish(self._pool, self._incumbent, weights, scores, part)

    def _save_candidates(self) -> None:
        for candidate in self._candidates.values():
            candidate.save(self._models.store(self._pool), self._incumbent)
