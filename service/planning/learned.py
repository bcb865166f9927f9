"""Planning with a trained network: roll-outs across the preferences trace the front."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from model_store import SHIPPED_MODELS, ModelError, StoredModel, read_model
from service.planning.agents import Agents
from service.planning.features import FEATURE_VERSION
from service.planning.orders import jittered_orders
from service.planning.preferences import Spectrum
from service.planning.request import NetworkName
from service.planning.rollouts import Rollouts
from service.planning.search import Search
from service.planning.settings import PlannerProfile, Screening

_FEWEST_ROLLOUTS, _MOST_ROLLOUTS = 4, 96
# A cautious guess at one decision's time, to size a batch that will end in time.
_SECONDS_PER_DECISION = 1.5e-4


@dataclass(frozen=True)
class Network:
    agents: Agents
    screening: Screening

    @classmethod
    def load(cls, name: NetworkName, folder: Path | None = None) -> "Network":
        """From a version's or a store's folder. By default, the shipped model."""
        return cls.checked(read_model(folder or SHIPPED_MODELS / name), name)

    @classmethod
    def checked(cls, stored: StoredModel, name: NetworkName) -> "Network":
        manifest, weights = stored
        if (manifest.kind, manifest.feature_version) != (name, FEATURE_VERSION):
            raise ModelError(
                f"the model is {manifest.kind!r} with features of version "
                f"{manifest.feature_version}, and the method needs {name!r} with {FEATURE_VERSION}"
            )
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise ModelError(f"the {name} model has weights that are not finite")
        try:
            profile = PlannerProfile.model_validate(manifest.settings)
            return cls(Agents(profile.architecture, weights), profile.screening)
        except (KeyError, ValidationError) as error:
            raise ModelError(f"the {name} model does not fit its settings: {error}") from error

    def __call__(self, search: Search) -> None:
        problem, rng, spectrum = search.problem, search.rng, Spectrum(search.problem)
        seconds_each = _SECONDS_PER_DECISION * problem.task_count
        while not search.is_over:
            in_time = max(_FEWEST_ROLLOUTS, search.seconds_left / seconds_each)
            count = int(min(_MOST_ROLLOUTS, search.evaluations_left, in_time))
            preferences = spectrum.at((np.arange(count) + rng.random()) / count)
            queues = jittered_orders(problem, count, rng)
            rollouts = Rollouts(problem, preferences, self.screening, queues)
            for _ in rollouts.play(self.agents, rng, explore=False):
                if search.seconds_left <= 0:
                    return
            search.submit(rollouts.drafts.order, rollouts.drafts.machines)
