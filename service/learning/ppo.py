"""PPO as pre-training and the online learner share it, from the rewards to the actor's step.

Symbols and equation numbers are the RAISE paper's. `online.window_update` runs these steps in the
order of its Algorithm 1.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from math import inf, isfinite
from statistics import fmean, pstdev
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.optim import Optimizer

from service.models.profiles import UpdateSettings
from service.policies.arrays import Floats, Ints
from service.policies.ensemble.batches import ActorBatch, ActorGraphs, CriticBatch, CriticGraph
from service.policies.features.transition import Transition

# In typical spans. One absurd workload must not wreck the critics.
_WORST_REWARD = -100.0
_EVALUATION_BATCH = 512
_MAX_CRITIC_GRADIENT_NORM = 5.0


def rewards(trajectory: Sequence[Transition], settings: UpdateSettings) -> list[float]:
    """Return r for all but the last transition, in the pool's typical spans.

    The dense reward is minus the decision's delay to its workflow. The paper's sparse reward is
    minus the flowtime of the workflows that finish before the next decision.

    Where tasks can wait, the delay is the growth of the workflow's projected finish since its last
    decision. So waiting counts, and a workflow's rewards still sum to minus its added flowtime.
    """
    r, projected = [], dict[float, float]()
    for step, following in pairwise(trajectory):
        finished_flowtime = following.total_flowtime - step.total_flowtime
        delay = step.delay
        if timing := step.timing:
            if timing.workflow in projected:
                delay = timing.projected_finish - projected[timing.workflow]
            projected[timing.workflow] = timing.projected_finish
        seconds = delay if settings.reward == "dense" else finished_flowtime
        r.append(float(np.clip(-seconds / step.typical_span, _WORST_REWARD, -_WORST_REWARD)))
    return r


def discounts(trajectory: Sequence[Transition], settings: UpdateSettings) -> Floats:
    """Return gamma for each step: the setting, or where tasks can wait its power of the time.

    That time is in hundredths of the pool's typical span.
    """
    steps = [
        100 * max(0.0, following.timing.time - step.timing.time) / step.typical_span
        if step.timing and following.timing
        else 1.0
        for step, following in pairwise(trajectory)
    ]
    return np.power(settings.discount, steps).astype(np.float32)


def advantages(
    r: Sequence[float], v: Floats, settings: UpdateSettings, gamma: Floats | None = None
) -> Floats:
    """Return A = R - V(s), by generalised advantage estimation. `v` is one longer than `r`."""
    gamma = np.full(len(r), settings.discount, np.float32) if gamma is None else gamma
    a = (r + gamma * v[1:] - v[:-1]).astype(np.float32)
    for t in reversed(range(len(a) - 1)):
        a[t] += gamma[t] * settings.gae_lambda * a[t + 1]
    return a


class Experience:
    """Transitions, with their returns and their advantages over the critics' mean V(s).

    The last transition of a trajectory is left out: its value only bootstraps the returns.
    """

    def __init__(
        self,
        trajectories: Sequence[Sequence[Transition]],
        critics: Sequence[nn.Module],
        settings: UpdateSettings,
    ) -> None:
        self.transitions: list[Transition] = []
        self.critic_graphs: list[CriticGraph] = []
        all_values, all_advantages = [], []
        for trajectory in trajectories:
            graphs = [CriticGraph.of(step.system, step.field, step.action) for step in trajectory]
            v = _mean_values(critics, graphs)
            self.transitions += trajectory[:-1]
            self.critic_graphs += graphs[:-1]
            all_values.append(v[:-1])
            r, gamma = rewards(trajectory, settings), discounts(trajectory, settings)
            all_advantages.append(advantages(r, v, settings, gamma))
        self.advantages: Floats = np.concatenate(all_advantages)
        self.returns: Floats = self.advantages + np.concatenate(all_values)

    @cached_property
    def actor_graphs(self) -> list[ActorGraphs]:
        return [ActorGraphs.of(step.field) for step in self.transitions]

    def critic_statistics(self, losses: Sequence[float]) -> dict[str, float]:
        unexplained = float(self.advantages.var() / (self.returns.var() + 1e-12))
        return {"critic_loss": fmean(losses), "explained_variance": 1 - unexplained}


def update_critic(
    critic: nn.Module,
    optimizer: Optimizer,
    experience: Experience,
    settings: UpdateSettings,
    rng: np.random.Generator,
) -> list[float]:
    """Regress V and the taken action's Q on the returns (equation 6). Return each step's loss."""
    losses = []
    count = len(experience.returns)
    for batch in minibatches(count, settings.minibatch, settings.critic_epochs, rng):
        v, q = critic(CriticBatch.of([experience.critic_graphs[t] for t in batch]))
        returns = torch.from_numpy(experience.returns[batch])
        loss = 0.5 * ((v - returns).square() + (q - returns).square()).mean()
        optimizer.zero_grad()
        loss.backward()
        if isfinite(nn.utils.clip_grad_norm_(critic.parameters(), _MAX_CRITIC_GRADIENT_NORM)):
            optimizer.step()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def polyak_update(conservative: nn.Module, adaptive: nn.Module, tau: float) -> None:
    """Move the conservative critics a share tau of the way to the adaptive ones (equation 7)."""
    for psi, phi in zip(conservative.parameters(), adaptive.parameters(), strict=True):
        psi.lerp_(phi, tau)


def clipped_objective(ratio: Tensor, advantage: Tensor, epsilon: float) -> Tensor:
    """Return PPO's clipped surrogate objective (equation 8)."""
    return torch.min(ratio * advantage, ratio.clamp(1 - epsilon, 1 + epsilon) * advantage).mean()


class GradientControl:
    """Drops a gradient whose norm is above a threshold, and never rescales one (equation 9).

    The threshold is the mean plus the deviation of the previous update's norms, up to the cap.
    """

    def __init__(self, cap: float | None = None, enabled: bool = True) -> None:
        self._enabled = enabled
        self._cap = self.threshold = inf if cap is None else cap
        self._norms: list[float] = []

    def admits(self, norm: float) -> bool:
        if not isfinite(norm):
            return False
        # Dropped norms count too, or the threshold could only ever fall.
        self._norms.append(norm)
        return norm <= self.threshold or not self._enabled

    def finish_update(self) -> None:
        if self._norms:
            self.threshold = min(fmean(self._norms) + pstdev(self._norms), self._cap)
        self._norms = []


class Behaviour(NamedTuple):
    """How the actions were sampled, when that was not from the actor's own policy."""

    # Each action's probability under the actor, and under the policy that drew it.
    pi_old: Floats
    mu: Floats
    # Both policies' scores were divided by this.
    temperature: float


class ActorStep(NamedTuple):
    """The statistics of one minibatch."""

    kl: float
    clip_fraction: float
    entropy: float
    gradient_norm: float
    dropped: bool


def update_actor(
    actor: nn.Module,
    optimizer: Optimizer,
    control: GradientControl,
    experience: Experience,
    settings: UpdateSettings,
    rng: np.random.Generator,
    subset: Sequence[int] | None = None,
    behaviour: Behaviour | None = None,
) -> list[ActorStep]:
    """Run clipped PPO on the experience, or on a subset of its transitions."""
    used = np.arange(len(experience.transitions)) if subset is None else np.array(subset)
    epsilon, temperature = settings.clip, behaviour.temperature if behaviour else 1.0

    def policy(batch: Ints) -> Categorical:
        graphs = ActorBatch.of([experience.actor_graphs[t] for t in used[batch]])
        return Categorical(logits=actor(graphs) / temperature)

    action = torch.tensor([experience.transitions[t].action for t in used])
    a = experience.advantages[used]
    advantage = torch.from_numpy((a - a.mean()) / (a.std() + 1e-8))
    if behaviour:
        log_pi_old = torch.from_numpy(behaviour.pi_old[used]).clamp(min=1e-30).log()
        advantage *= torch.from_numpy(behaviour.pi_old[used] / behaviour.mu[used])
    else:
        with torch.no_grad():
            log_pi_old = torch.cat([policy(c).log_prob(action[c]) for c in _chunks(len(used))])

    steps = []
    for batch in minibatches(len(used), settings.minibatch, settings.actor_epochs, rng):
        pi = policy(batch)
        log_ratio = (pi.log_prob(action[batch]) - log_pi_old[batch]).clamp(min=-20)
        ratio = log_ratio.exp()
        loss = -clipped_objective(ratio, advantage[batch], epsilon)
        optimizer.zero_grad()
        loss.backward()
        gradients = [theta.grad for theta in actor.parameters() if theta.grad is not None]
        norm = nn.utils.get_total_norm(gradients).item()
        if admitted := control.admits(norm):
            optimizer.step()
        kl = (ratio - 1 - log_ratio).mean().item()
        clip_fraction = ((ratio - 1).abs() > epsilon).float().mean().item()
        steps.append(ActorStep(kl, clip_fraction, pi.entropy().mean().item(), norm, not admitted))
    control.finish_update()
    return steps


def actor_statistics(steps: Sequence[ActorStep]) -> dict[str, float]:
    return {
        "kl": fmean(step.kl for step in steps),
        "clip_fraction": fmean(step.clip_fraction for step in steps),
        "entropy": fmean(step.entropy for step in steps),
        "dropped_gradients": sum(step.dropped for step in steps),
        "dropped_gradient_share": fmean(step.dropped for step in steps),
    }


def minibatches(count: int, size: int, epochs: int, rng: np.random.Generator) -> Iterator[Ints]:
    """Yield shuffled indices in near-equal batches: a small batch would have a large gradient."""
    for _ in range(epochs if count else 0):
        yield from np.array_split(rng.permutation(count), -(-count // size))


def _chunks(count: int) -> list[Ints]:
    return np.array_split(np.arange(count), -(-count // _EVALUATION_BATCH))


@torch.no_grad()
def _mean_values(critics: Sequence[nn.Module], graphs: Sequence[CriticGraph]) -> Floats:
    batches = (CriticBatch.of([graphs[t] for t in chunk]) for chunk in _chunks(len(graphs)))
    values = [torch.stack([critic(batch)[0] for critic in critics]).mean(0) for batch in batches]
    return torch.cat(values).numpy()
