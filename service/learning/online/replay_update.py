"""PPO on a simulated stream, where the actors can explore at no cost to live work."""

from copy import deepcopy
from math import isfinite, sqrt
from statistics import fmean

import numpy as np
from torch.optim import Adam

from service.learning import ppo
from service.learning.gradient_control import GradientControl
from service.learning.rollouts import Explorer
from service.models.profiles import Profile
from service.policies.ensemble.batches import ActorGraphs
from service.policies.ensemble.networks import EnsembleNetworks, weights_of
from service.simulation.in_process import simulate
from service.simulation.scenario import Scenario

_MOST_LEARNING_RATE = 4e-3
_MOST_TEMPERATURE = 8.0


class ReplayUpdater:
    def __init__(self, networks: EnsembleNetworks, profile: Profile) -> None:
        self._networks = networks
        self._replay = profile.replay
        self._settings = settings = profile.update.model_copy(
            update={"actor_epochs": profile.replay.actor_epochs}
        )
        self._temperature = 1.0
        # Sampled actions have other values than the votes that the served critics learn from.
        self._critic = deepcopy(networks.adaptive[0])
        self._critic_optimizer = Adam(
            self._critic.parameters(), profile.replay.critic_learning_rate
        )
        self._optimizers = [
            Adam(actor.parameters(), profile.replay.actor_learning_rate)
            for actor in networks.actors
        ]
        # The cap is from pre-training, whose gradients say little about a new kind of work.
        self._controls = [GradientControl(None, settings.gradient_control) for _ in networks.actors]

    def update(self, stream: Scenario, rng: np.random.Generator) -> dict[str, float]:
        """Every actor learns from every step, weighted by how likely it was to take it."""
        actors = self._networks.actors
        weights = [weights_of(actor) for actor in actors]
        explorer = Explorer(self._networks.architecture, weights, rng, self._temperature)
        simulate(stream, explorer)
        experience = ppo.Experience.of([explorer.transitions], [self._critic], self._settings)
        losses = ppo.update_critic(
            self._critic, self._critic_optimizer, experience, self._settings, rng
        )
        graphs = [ActorGraphs.of(step.field) for step in experience.transitions]
        actions = np.array([step.action for step in experience.transitions])
        chances = np.array(explorer.chances[:-1]).T
        report = ppo.ActorReport()
        for number, actor in enumerate(actors):
            steps = ppo.Steps(
                graphs,
                actions,
                experience.advantages,
                chances[number],
                chances.mean(0),
                self._temperature,
            )
            control, optimizer = self._controls[number], self._optimizers[number]
            ppo.update_actor(actor, optimizer, steps, self._settings, control.admits, rng, report)
            control.finish_update()
        statistics = report.statistics()
        self._adapt(statistics["kl"], statistics["entropy"])
        return {
            "critic_loss": fmean(losses),
            "explained_variance": experience.explained_variance,
            **statistics,
        }

    def _adapt(self, kl: float, entropy: float) -> None:
        """An untrained actor needs long steps. A trained one needs short ones, and to be made
        unsure enough to try anything new."""
        for optimizer in self._optimizers:
            rate = optimizer.param_groups[0]["lr"] * _nudge(self._replay.target_kl, kl)
            optimizer.param_groups[0]["lr"] = min(rate, _MOST_LEARNING_RATE)
        temperature = self._temperature * _nudge(self._replay.least_entropy, entropy)
        self._temperature = min(max(temperature, 1.0), _MOST_TEMPERATURE)


def _nudge(target: float, found: float) -> float:
    """A factor that moves what was found part of the way to the target."""
    return min(max(sqrt(target / (found + 1e-12)), 0.5), 1.5) if isfinite(found) else 1.0
