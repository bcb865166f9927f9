"""One stream through the service's own journal, learner, gate and swap, in one process.

The learner works between workflows and never falls behind, so that a run repeats exactly.
"""

import tempfile
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from pathlib import Path

import torch

from service.learning.online.learner import Learner
from service.models.loading import Model, Part
from service.models.parts import StoredPart
from service.models.pool_models import PoolModels
from service.models.served import ServedModels
from service.policies.ensemble.networks import EnsembleNetworks, weights_of
from service.policies.rules import EFT
from service.scheduling.transaction import Transaction
from service.simulation import engine
from service.simulation.in_process import InProcessScheduler, simulate
from service.simulation.scenario import Scenario
from service.storage.base import Store
from service.storage.journaled_pool import JournaledPool
from service.storage.opening import open_store
from simulator_client.bench.flowtime.summaries import compared, summary
from simulator_client.bench.frame import Result

_POOL = "bench"


class _LearningScheduler(InProcessScheduler):
    """A scheduler that learns until its budget of decisions is spent, and is then frozen."""

    def __init__(self, store: Store, models: PoolModels, budget: int) -> None:
        self._journal = JournaledPool(_POOL, store)
        self._learner = Learner(store, models)
        self._all_served = ServedModels(models, is_learning=True)
        self._budget = budget
        self.served = self._all_served[_POOL]
        super().__init__(self.served.ensemble)
        self.pool = self._journal.current()
        self.is_frozen = False
        self.workflows_while_learning = 0
        self.curve: list[Result] = []

    @property
    def decisions(self) -> int:
        return self.served.progress.live_decisions + self.served.progress.replayed_decisions

    def transaction(self) -> AbstractContextManager[Transaction]:
        return super().transaction() if self.is_frozen else self._journal.transaction()

    def learn(self) -> None:
        """Let the learner catch up. The engine calls this as each workflow ends."""
        self.workflows_while_learning += not self.is_frozen
        while not self.is_frozen and self._learner.step():
            self._all_served.refresh(_POOL)
            before, self.served = self.served, self._all_served[_POOL]
            self.policy, progress = self.served.ensemble, self.served.progress
            was_judged = progress.verdict_counts != before.progress.verdict_counts
            if was_judged:
                verdict = progress.verdicts[-1].model_dump(exclude={"time"})
                self.curve.append({**verdict, "decisions_learned": self.decisions})
            round_is_over = was_judged or self.served.model is not before.model
            if round_is_over and self.decisions >= self._budget:
                self.is_frozen = True
                self.policy = self.served.model.ensemble(overruled=self.served.overruled)


def learn_on(scenario: Scenario, model: Model, budget: int, untrained_seed: int | None) -> Result:
    if untrained_seed is not None:
        model = _untrained(model, untrained_seed)
    with tempfile.TemporaryDirectory(prefix="raise-bench-") as folder:
        data_dir = Path(folder)
        with closing(open_store(data_dir, None)) as store:
            scheduler = _LearningScheduler(store, PoolModels(data_dir, model), budget)
            ours = engine.run(scenario, scheduler, scheduler.learn).flowtimes
    eft = simulate(scenario, EFT).flowtimes
    frozen = simulate(scenario, model.ensemble()).flowtimes
    result: Result = {
        "decisions_learned": scheduler.decisions,
        "workflows_while_learning": scheduler.workflows_while_learning,
        "workflows": len(ours),
        "promotions": scheduler.served.model.version - model.version,
        "verdicts": scheduler.curve,
    }
    for part, first in (("whole", 0), ("afterwards", scheduler.workflows_while_learning)):
        if first < len(ours):
            learned, by_eft, by_frozen = (summary(each[first:]) for each in (ours, eft, frozen))
            result[part] = {
                "over_eft": compared(learned, by_eft),
                "over_frozen": compared(learned, by_frozen),
            }
    return result


def _untrained(model: Model, seed: int) -> Model:
    torch.manual_seed(seed)
    weights = weights_of(EnsembleNetworks(model.profile.architecture))
    # Nothing of pre-training may remain, not even the cap that it set on gradients.
    update = model.profile.update.model_copy(update={"max_gradient_norm": None})
    profile = model.profile.model_copy(update={"update": update})
    manifest = model.manifest.model_copy(update={"settings": profile.model_dump(), "seed": seed})
    untrained = Part(profile, StoredPart(manifest.settings, weights))
    return replace(model, manifest=manifest, parts={**model.parts, "assign": untrained})
