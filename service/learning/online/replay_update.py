"""PPO on a simulated stream, where the actors can explore at no cost to live work."""

from collections.abc import Callable
from copy import deepcopy
from math import isfinite, sqrt

import numpy as np
from torch.optim import Adam

from service.learning import ppo
from service.learning.rollouts import SamplingActors
from service.models.profiles import Profile
from service.policies.ensemble.networks import EnsembleNetworks
from service.simulation.in_process import simulate
from service.simulation.scenario import Scenario

_MAX_LEARNING_RATE = 4e-3
_MAX_TEMPERATURE = 8.0


class ReplayUpdater:
    def __init__(self, networks: EnsembleNetworks, profile: Profile) -> None:
        self._replay = replay = profile.replay
        self.replays = replay.windows
        self._settings = profile.update.model_copy(update={"actor_epochs": replay.actor_epochs})
        self._temperature = 1.0
        # Sampled actions have other values than the votes that the served critics learn from.
        self._critic = deepcopy(networks.adaptive[0])
        self._critic_optimizer = Adam(self._critic.parameters(), replay.critic_learning_rate)
        self._actors = list(networks.actors)
        self._optimizers = [Adam(a.parameters(), replay.actor_learning_rate) for a in self._actors]
        # There is no cap: pre-training's gradients say little about a new kind of work.
        enabled = profile.update.gradient_control
        self._controls = [ppo.GradientControl(enabled=enabled) for _ in self._actors]
        self._architecture = networks.architecture

    def update(
        self, draw_stream: Callable[[int], Scenario], replays_left: int, rng: np.random.Generator
    ) -> tuple[int, dict[str, float]]:
        """Sample actions on a stream, and train every actor on them with importance weights.

        Return the tasks that it simulated, and its statistics.
        """
        critic, settings = self._critic, self._settings
        stream = draw_stream(settings.window + 1)
        policy = SamplingActors(self._architecture, self._actors, rng, self._temperature)
        simulate(stream, policy)
        experience = ppo.Experience([policy.transitions], [critic], settings)
        losses = ppo.update_critic(critic, self._critic_optimizer, experience, settings, rng)
        pi_old, steps = np.array(policy.probabilities[:-1]).T, []
        for i, actor in enumerate(self._actors):
            behaviour = ppo.Behaviour(pi_old[i], pi_old.mean(axis=0), self._temperature)
            optimizer, control = self._optimizers[i], self._controls[i]
            steps += ppo.update_actor(
                actor, optimizer, control, experience, settings, rng, behaviour=behaviour
            )
        statistics = experience.critic_statistics(losses) | ppo.actor_statistics(steps)
        self._adapt(statistics["kl"], statistics["entropy"])
        return stream.task_count, statistics

    def _adapt(self, kl: float, entropy: float) -> None:
        """Steer the learning rate to the target KL, and the temperature to the least entropy.

        An untrained actor needs long steps. A trained one needs short steps, and help to explore.
        """
        for optimizer in self._optimizers:
            rate = optimizer.param_groups[0]["lr"] * _correction(self._replay.target_kl, kl)
            optimizer.param_groups[0]["lr"] = min(rate, _MAX_LEARNING_RATE)
        temperature = self._temperature * _correction(self._replay.least_entropy, entropy)
        self._temperature = min(max(temperature, 1.0), _MAX_TEMPERATURE)


def _correction(target: float, measured: float) -> float:
    """Return a factor that moves the measured value part of the way to the target."""
    if not isfinite(measured):
        return 1.0
    # A divergence of zero can round to just below it.
    return min(max(sqrt(target / max(measured, 1e-12)), 0.5), 1.5)
