"""The gradient steps that pre-training and the online learner share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from math import isfinite
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.optim import Optimizer

from service.learning import returns
from service.models.profiles import UpdateSettings
from service.policies.arrays import Floats, Ints
from service.policies.ensemble.batches import ActorBatch, ActorGraphs, CriticBatch, CriticGraph
from service.policies.features.transition import Transition

_EVALUATION_BATCH = 512
_MAX_CRITIC_GRADIENT_NORM = 5.0


class Experience(NamedTuple):
    """Transitions ready to learn from."""

    transitions: list[Transition]
    critic_graphs: list[CriticGraph]
    returns: Floats
    advantages: Floats

    @classmethod
    def of(
        cls,
        runs: Sequence[Sequence[Transition]],
        critics: Sequence[nn.Module],
        settings: UpdateSettings,
    ) -> "Experience":
        """Judge runs of consecutive transitions against the critics' mean V(s)."""
        transitions: list[Transition] = []
        graphs, run_returns, run_advantages = [], [], []
        for run in runs:
            run_graphs = [CriticGraph.of(step.system, step.field, step.action) for step in run]
            values = _mean_values(critics, run_graphs)
            advantages = returns.advantages(returns.rewards(run, settings), values, settings)
            transitions += run[:-1]
            graphs += run_graphs[:-1]
            run_returns.append(advantages + values[:-1])
            run_advantages.append(advantages)
        return cls(transitions, graphs, np.concatenate(run_returns), np.concatenate(run_advantages))

    @property
    def explained_variance(self) -> float:
        return 1 - float(self.advantages.var() / (self.returns.var() + 1e-12))


@dataclass
class ActorReport:
    """An entry in each list for each minibatch."""

    kl: list[float] = field(default_factory=list)
    clip_fraction: list[float] = field(default_factory=list)
    entropy: list[float] = field(default_factory=list)
    gradient_norm: list[float] = field(default_factory=list)
    dropped_gradients: int = 0

    def statistics(self) -> dict[str, float]:
        return {
            "kl": fmean(self.kl),
            "clip_fraction": fmean(self.clip_fraction),
            "entropy": fmean(self.entropy),
            "dropped_gradients": self.dropped_gradients,
            "dropped_gradient_share": self.dropped_gradients / len(self.gradient_norm),
        }


class Steps(NamedTuple):
    """What one actor learns from."""

    graphs: Sequence[ActorGraphs]
    actions: Ints
    advantages: Floats
    # For sampled actions: each one's probability under this actor, and under what drew it.
    own_chances: Floats | None = None
    drawn_chances: Floats | None = None
    # What the scores were divided by for that.
    temperature: float = 1.0


def minibatches(count: int, size: int, epochs: int, rng: np.random.Generator) -> Iterator[Ints]:
    """Shuffled and of near-equal size, since a small last batch would have a large gradient."""
    for _ in range(epochs if count else 0):
        yield from np.array_split(rng.permutation(count), -(-count // size))


def update_critic(
    critic: nn.Module,
    optimizer: Optimizer,
    experience: Experience,
    settings: UpdateSettings,
    rng: np.random.Generator,
) -> list[float]:
    """Equation 6: regress V and the taken action's Q on the returns. Give each step's loss."""
    losses = []
    count = len(experience.returns)
    for picked in minibatches(count, settings.minibatch, settings.critic_epochs, rng):
        value, action_value = critic(CriticBatch.of([experience.critic_graphs[i] for i in picked]))
        target = torch.from_numpy(experience.returns[picked])
        loss = 0.5 * ((value - target).square() + (action_value - target).square()).mean()
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(critic.parameters(), _MAX_CRITIC_GRADIENT_NORM)
        if isfinite(norm):
            optimizer.step()
        losses.append(loss.item())
    return losses


def polyak_update(conservative: nn.Module, adaptive: nn.Module, tau: float) -> None:
    """Equation 7."""
    with torch.no_grad():
        for psi, phi in zip(conservative.parameters(), adaptive.parameters(), strict=True):
            psi.lerp_(phi, tau)


def clipped_objective(ratio: Tensor, advantage: Tensor, epsilon: float) -> Tensor:
    """Equation 8."""
    return torch.min(ratio * advantage, ratio.clamp(1 - epsilon, 1 + epsilon) * advantage).mean()


def update_actor(
    actor: nn.Module,
    optimizer: Optimizer,
    steps: Steps,
    settings: UpdateSettings,
    admits: Callable[[float], bool],
    rng: np.random.Generator,
    report: ActorReport,
) -> None:
    """Clipped PPO, from the actor as it stands. `admits` judges each gradient by its norm."""
    graphs, actions, advantages, own_chances, drawn_chances, temperature = steps

    def policy(picked: Ints) -> Categorical:
        return Categorical(logits=actor(ActorBatch.of([graphs[i] for i in picked])) / temperature)

    action = torch.from_numpy(actions)
    advantage = torch.from_numpy((advantages - advantages.mean()) / (advantages.std() + 1e-8))
    if own_chances is None or drawn_chances is None:
        with torch.no_grad():
            old_log_prob = torch.cat([policy(c).log_prob(action[c]) for c in _chunks(len(graphs))])
    else:
        old_log_prob = torch.from_numpy(own_chances).clamp(min=1e-30).log()
        advantage *= torch.from_numpy(own_chances / drawn_chances)

    for picked in minibatches(len(graphs), settings.minibatch, settings.actor_epochs, rng):
        pi = policy(picked)
        log_ratio = (pi.log_prob(action[picked]) - old_log_prob[picked]).clamp(min=-20)
        ratio = log_ratio.exp()
        loss = -clipped_objective(ratio, advantage[picked], settings.clip)
        optimizer.zero_grad()
        loss.backward()
        gradients = [p.grad for p in actor.parameters() if p.grad is not None]
        norm = nn.utils.get_total_norm(gradients).item()
        if admits(norm):
            optimizer.step()
        else:
            report.dropped_gradients += 1
        report.gradient_norm.append(norm)
        report.kl.append((ratio - 1 - log_ratio).mean().item())
        report.clip_fraction.append(((ratio - 1).abs() > settings.clip).float().mean().item())
        report.entropy.append(pi.entropy().mean().item())


def _chunks(count: int) -> list[Ints]:
    return np.array_split(np.arange(count), -(-count // _EVALUATION_BATCH))


def _mean_values(critics: Sequence[nn.Module], graphs: Sequence[CriticGraph]) -> Floats:
    values = []
    with torch.no_grad():
        for chunk in _chunks(len(graphs)):
            batch = CriticBatch.of([graphs[i] for i in chunk])
            values.append(torch.stack([critic(batch)[0] for critic in critics]).mean(dim=0))
    return torch.cat(values).numpy()
