"""One worker's sample of episodes, and its loss: equations 27 to 29."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from service.planning.evaluator import evaluate_all
from service.planning.problem import Problem
from service.planning.tfp_rl.features import STATE_COLUMNS, by_sub_agent
from service.planning.tfp_rl.networks import Agent
from service.planning.tfp_rl.preferences import PreferenceRange
from service.planning.tfp_rl.rollouts import NetworkMethod
from service.planning.tfp_rl.settings import PlannerProfile, Training

_IMPOSSIBLE = -1e9


class Episodes(NamedTuple):
    """A batch of episodes. Each tensor is by sub-agent, where that applies, step and roll-out."""

    inputs: Tensor
    states: Tensor
    counts: Tensor
    slots: Tensor
    is_real: Tensor
    actions: Tensor
    rewards: Tensor
    weights: Tensor


def play(
    agent: Agent, problem: Problem, profile: PlannerProfile, rng: np.random.Generator
) -> Episodes:
    """Play several exploring roll-outs for each of a few preferences."""
    training = profile.training
    positions = (np.arange(training.preferences) + rng.random()) / training.preferences
    preferences = PreferenceRange(problem).at(positions.repeat(training.rollouts))
    queues = np.tile(problem.heft_order, (len(preferences.weight), 1))
    method = NetworkMethod(profile, agent.weights())
    steps = list(method.roll_out(problem, preferences, queues, rng, explore=True))

    objectives = np.stack([step.objectives for step in steps], 1)
    # The rewards must add up to the evaluator's score.
    finished = steps[-1].batch
    objectives[:, -1] = evaluate_all(problem, finished.order, finished.machines).T
    rewards = -np.diff(objectives, axis=1, prepend=0) / preferences.scales[:, None]

    def padded(arrays: list[np.ndarray]) -> np.ndarray:
        first, width = arrays[0], max(array.shape[1] for array in arrays)
        result = np.zeros((len(arrays), len(first), width, *first.shape[2:]), first.dtype)
        for target, array in zip(result, arrays, strict=True):
            target[:, : array.shape[1]] = array
        return result

    features = padded([step.features for step in steps])
    arrays = (
        by_sub_agent(features),
        features[:, :, 0, STATE_COLUMNS],
        np.stack([step.counts for step in steps]),
        padded([step.shortlist.slots for step in steps]),
        padded([step.shortlist.is_real for step in steps]),
        np.stack([step.action for step in steps]),
        rewards.astype(np.float32),
        preferences.weights.astype(np.float32),
    )
    return Episodes._make(map(torch.from_numpy, arrays))


def final_scores(agent: Agent, episodes: Episodes) -> Tensor:
    """Return the shortlisted pairs' scores, by sub-agent, step, roll-out and place."""
    results = []
    for sub_agent, inputs in zip(agent.sub_agents, episodes.inputs, strict=True):
        scores = sub_agent.point(inputs, episodes.counts).gather(2, episodes.slots)
        if agent.sizes.fusion_hidden:
            pairs = inputs.take_along_dim(episodes.slots[..., None], 2)
            scores = sub_agent.fuse(pairs, scores, episodes.is_real)
        results.append(scores)
    return torch.stack(results)


def loss(agent: Agent, episodes: Episodes, training: Training) -> Tensor:
    values = torch.stack([each.critic(episodes.states)[..., 0] for each in agent.sub_agents])
    advantages = _advantages(episodes.rewards, values.detach(), training.gae_lambda)
    critic_loss = torch.nn.functional.smooth_l1_loss(values, advantages + values.detach(), beta=0.2)

    weights = episodes.weights[:, None]
    parts = final_scores(agent, episodes) * weights[..., None]
    if training.credit == "shared":
        credits = [(parts.sum(0), (advantages * weights).sum(0))]
    else:
        credits = [(parts[own] + parts[1 - own].detach(), advantages[own]) for own in (0, 1)]
    total = critic_loss
    for scores, advantage in credits:
        log_policy = scores.masked_fill(~episodes.is_real, _IMPOSSIBLE).log_softmax(-1)
        taken = log_policy.gather(2, episodes.actions[..., None])[..., 0]
        entropy = -(log_policy.exp() * log_policy).sum(-1)
        gain = taken * _normalised(advantage, training.rollouts)
        total = total - (gain + training.entropy_weight * entropy).mean()
    return total


def _advantages(rewards: Tensor, values: Tensor, gae_lambda: float) -> Tensor:
    """Return GAE's advantages, undiscounted since an episode's rewards add up to its objective."""
    advantages = rewards - values
    advantages[:, :-1] += values[:, 1:]
    for step in reversed(range(rewards.shape[1] - 1)):
        advantages[:, step] += gae_lambda * advantages[:, step + 1]
    return advantages


def _normalised(advantage: Tensor, rollouts: int) -> Tensor:
    """Standardise advantages among one preference's roll-outs, which share the critics' error."""
    groups = advantage.reshape(len(advantage), -1, rollouts)
    groups = groups - groups.mean(2, keepdim=True)
    return (groups / (groups.square().mean((0, 2), keepdim=True).sqrt() + 1e-3)).flatten(1)
