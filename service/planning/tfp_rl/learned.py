"""Planning with a trained network: roll-outs across the preferences trace the front."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from model_store import SHIPPED_MODELS, checking, read_model
from service.planning.orders import jittered_orders
from service.planning.request import NetworkName
from service.planning.search import Search
from service.planning.tfp_rl.agents import Agents
from service.planning.tfp_rl.features import FEATURE_VERSION
from service.planning.tfp_rl.preferences import Spectrum
from service.planning.tfp_rl.rollouts import Rollouts
from service.planning.tfp_rl.settings import PlannerProfile, Screening

_FIRST_BATCH, _LARGEST_BATCH = 16, 96


@dataclass(frozen=True)
class Network:
    agents: Agents
    screening: Screening

    @classmethod
    def load(cls, name: NetworkName, folder: Path | None = None) -> "Network":
        """From a version's or a store's folder. By default, the shipped model."""
        stored = read_model(folder or SHIPPED_MODELS / name)
        with checking(stored, name, FEATURE_VERSION):
            profile = PlannerProfile.model_validate(stored.manifest.settings)
            return cls(Agents(profile.architecture, stored.weights), profile.screening)

    def __call__(self, search: Search) -> None:
        """Larger batches are cheaper by the roll-out, but one that is cut short yields nothing."""
        spectrum, count = Spectrum(search.problem), _FIRST_BATCH
        while not search.is_over and count >= 1:
            count, started = min(count, search.evaluations_left), time.monotonic()
            if not self._play_batch(search, spectrum, count):
                return
            batches_left = search.seconds_left / max(time.monotonic() - started, 1e-6)
            count = int(min(_LARGEST_BATCH, 0.8 * count * batches_left))

    def _play_batch(self, search: Search, spectrum: Spectrum, count: int) -> bool:
        problem, rng, seconds = search.problem, search.rng, search.seconds_left
        started = time.monotonic()
        preferences = spectrum.at((np.arange(count) + rng.random()) / count)
        rollouts = Rollouts(
            problem, preferences, self.screening, jittered_orders(problem, count, rng)
        )
        for done, _ in enumerate(rollouts.play(self.agents, rng, explore=False), 1):
            # Far behind, it gives up early, which leaves the time to the next method.
            if time.monotonic() > started + seconds * min(1, 0.3 + 1.5 * done / problem.task_count):
                return False
        search.submit(rollouts.drafts.order, rollouts.drafts.machines)
        return True
