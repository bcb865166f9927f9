"""Lines 14 to 23 of the RAISE paper's Algorithm 1: one window's update of a whole ensemble."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
from torch.optim import Adam

from service.learning import ppo
from service.learning.gradient_control import GradientControl
from service.models.profiles import UpdateSettings
from service.policies.ensemble.batches import ActorGraphs
from service.policies.ensemble.networks import EnsembleNetworks
from service.policies.features.transition import Transition


def aligned_steps(transitions: Sequence[Transition], actor: int) -> list[int]:
    """The steps at which this actor voted for the action that was taken."""
    return [i for i, step in enumerate(transitions) if step.votes[actor] == step.action]


class WindowUpdater:
    def __init__(self, networks: EnsembleNetworks, settings: UpdateSettings) -> None:
        self.networks = networks
        self.settings = settings
        self._actor_optimizers = [
            Adam(actor.parameters(), settings.actor_learning_rate) for actor in networks.actors
        ]
        self._critic_optimizers = [
            Adam(critic.parameters(), settings.critic_learning_rate) for critic in networks.adaptive
        ]
        self._controls = [
            GradientControl(settings.max_gradient_norm, settings.gradient_control)
            for _ in networks.actors
        ]

    def update(
        self, window: Sequence[Transition], windows_before: int, rng: np.random.Generator
    ) -> dict[str, float]:
        """Learn from all but the last transition, which starts the next window. Give statistics."""
        networks, settings = self.networks, self.settings
        adaptive = list(networks.adaptive)
        experience = ppo.Experience.of([window], adaptive, settings)
        ppo.polyak_update(networks.conservative, networks.adaptive, settings.polyak)
        losses = []
        for critic, optimizer in zip(adaptive, self._critic_optimizers, strict=True):
            losses += ppo.update_critic(critic, optimizer, experience, settings, rng)
        statistics = {
            "critic_loss": fmean(losses),
            "explained_variance": experience.explained_variance,
            "actors_updated": 0.0,
        }
        if windows_before >= settings.critic_warmup_windows:
            statistics |= self._update_actors(ppo.Experience.of([window], adaptive, settings), rng)
        return statistics

    def _update_actors(
        self, experience: ppo.Experience, rng: np.random.Generator
    ) -> dict[str, float]:
        transitions = experience.transitions
        graphs = [ActorGraphs.of(step.field) for step in transitions]
        actions = np.array([step.action for step in transitions])
        report, updated = ppo.ActorReport(), 0
        for number, actor in enumerate(self.networks.actors):
            is_aligned = self.settings.decision_aligned
            own = aligned_steps(transitions, number) if is_aligned else list(range(len(graphs)))
            if len(own) <= self.settings.update_threshold * len(transitions):
                continue
            ppo.update_actor(
                actor,
                self._actor_optimizers[number],
                ppo.Steps([graphs[step] for step in own], actions[own], experience.advantages[own]),
                self.settings,
                self._controls[number].admits,
                rng,
                report,
            )
            self._controls[number].finish_update()
            updated += 1
        return {"actors_updated": updated, **report.statistics()} if updated else {}
