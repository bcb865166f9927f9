"""Lines 14 to 23 of the RAISE paper's Algorithm 1: one window's update of a whole ensemble."""

from collections.abc import Sequence

import numpy as np
from torch.optim import Adam

from service.learning import ppo
from service.models.profiles import UpdateSettings
from service.policies.ensemble.networks import EnsembleNetworks
from service.policies.features.transition import Transition


def aligned_steps(transitions: Sequence[Transition], actor: int) -> list[int]:
    """Return the steps at which this actor voted for the action that was taken."""
    return [t for t, step in enumerate(transitions) if step.votes[actor] == step.action]


class WindowUpdater:
    def __init__(self, networks: EnsembleNetworks, settings: UpdateSettings) -> None:
        self.networks = networks
        self._settings = settings
        self._critics = [
            (critic, Adam(critic.parameters(), settings.critic_learning_rate))
            for critic in networks.adaptive
        ]
        self._actors = [
            (
                actor,
                Adam(actor.parameters(), settings.actor_learning_rate),
                ppo.GradientControl(settings.max_gradient_norm, settings.gradient_control),
            )
            for actor in networks.actors
        ]

    def update(
        self, window: Sequence[Transition], windows_before: int, rng: np.random.Generator
    ) -> dict[str, float]:
        """Learn from all but the window's last transition, and return statistics."""
        networks, settings = self.networks, self._settings
        experience = ppo.Experience([window], list(networks.adaptive), settings)

        ppo.polyak_update(networks.conservative, networks.adaptive, tau=settings.polyak)
        losses = []
        for critic, optimizer in self._critics:
            losses += ppo.update_critic(critic, optimizer, experience, settings, rng)
        statistics = experience.critic_statistics(losses) | {"actors_updated": 0.0}
        if windows_before < settings.critic_warmup_windows:  # T_cw
            return statistics

        # The actors' advantages come from the updated critics.
        experience = ppo.Experience([window], list(networks.adaptive), settings)
        count, steps = len(experience.transitions), []
        for i, (actor, optimizer, control) in enumerate(self._actors):
            aligned = aligned_steps(experience.transitions, i)
            own = aligned if settings.decision_aligned else range(count)
            if len(own) > settings.update_threshold * count:  # U_a
                steps += ppo.update_actor(actor, optimizer, control, experience, settings, rng, own)
                statistics["actors_updated"] += 1
        return statistics | ppo.actor_statistics(steps) if steps else statistics
