"""Imitation learning: an actor learns to rank candidates as the teacher does."""

from math import cos, inf, pi
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from service.core.forecast.table import MAX_SPEED_BANDS
from service.learning import ppo
from service.learning.offline.teacher_search import features_under
from service.learning.offline.training_run import TrainingRun
from service.learning.rollouts import StudentActor
from service.policies.baselines.teacher import TeacherWeights, teacher_costs
from service.policies.ensemble.batches import ActorBatch, ActorGraphs
from service.policies.ensemble.networks import Actor
from service.policies.features.candidate_features import NAMES

# A candidate whose cost is this share above another's is e times less likely.
_TEMPERATURE = 0.1
_EPOCHS = 2
_MINIBATCH = 128
_PRIMING_MINIBATCH = 256
_PRIMING_LEARNING_RATE = 4e-3
_PRIMING_DECISIONS_PER_STREAM = 1000
_LATENESS, _SMALLNESS = NAMES.index("lateness"), NAMES.index("task_smallness")


def cosine_decay(share_done: float) -> float:
    return (1 + cos(pi * share_done)) / 2


def prime(
    actor: Actor, teacher: TeacherWeights, run: TrainingRun, rng: np.random.Generator
) -> None:
    """Fit the MLP alone, on the fast simulator's states. A step costs far less without graphs."""
    settings = run.profile.training
    features, costs = _demonstrations(teacher, run, rng)
    targets, stakes = _targets(costs), _weights(1 / features[:, 0, _SMALLNESS].expm1())
    prior = torch.where(costs.isfinite(), -actor.prior_weight * features[..., _LATENESS], -1e9)
    mean, spread = torch.tensor(teacher.busy.mean), torch.tensor(teacher.busy.spread)
    standardised = (features - mean) / spread

    first, *others = cast(list[nn.Linear], actor.head)
    stand_in = nn.Linear(len(NAMES), first.out_features)
    layers = nn.Sequential(stand_in, *(part for layer in others for part in (nn.ReLU(), layer)))
    optimizer = Adam(layers.parameters(), fused=True)
    for step in range(settings.priming_steps):
        decay = cosine_decay(step / settings.priming_steps)
        optimizer.param_groups[0]["lr"] = _PRIMING_LEARNING_RATE * decay
        batch = rng.integers(len(features), size=_PRIMING_MINIBATCH)
        logits = prior[batch] + layers(standardised[batch]).squeeze(-1)
        _step(layers, optimizer, logits, targets[batch], stakes[batch])
    # The graph's inputs start at zero, and the standardising moves into the weights.
    with torch.no_grad():
        first.weight.zero_()
        first.weight[:, -len(NAMES) :] = stand_in.weight / spread
        first.bias.copy_(stand_in.bias - stand_in.weight @ (mean / spread))


def imitate(
    actor: Actor, optimizer: Optimizer, student: StudentActor, rng: np.random.Generator
) -> None:
    """Fit the whole actor, on the states that it reached by its own decisions."""
    graphs = [ActorGraphs.of(field) for field in student.fields]
    rows = [torch.from_numpy(row) for row in student.costs]
    costs = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=inf)
    targets, stakes = _targets(costs), _weights(torch.tensor(student.stakes))
    for batch in ppo.minibatches(len(graphs), _MINIBATCH, _EPOCHS, rng):
        logits = actor(ActorBatch.of([graphs[i] for i in batch]))
        _step(actor, optimizer, logits, targets[batch, : logits.shape[1]], stakes[batch])


def _demonstrations(
    teacher: TeacherWeights, run: TrainingRun, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Return features and costs, padded to the most candidates that there can be."""
    settings, features, costs = run.profile.training, [], []
    for _ in range(settings.priming_streams):
        seen = features_under(teacher, run.draw_scenario(rng, settings.teacher_decisions))
        seen = seen[rng.permutation(len(seen))[:_PRIMING_DECISIONS_PER_STREAM]]
        padding = ((0, 0), (0, MAX_SPEED_BANDS - seen.shape[1]))
        each = np.array([teacher_costs(teacher, decision) for decision in seen])
        features.append(np.pad(seen, (*padding, (0, 0))))
        costs.append(np.pad(each, padding, constant_values=inf))
    return torch.from_numpy(np.concatenate(features)), torch.from_numpy(np.concatenate(costs))


def _targets(costs: Tensor) -> Tensor:
    return (-(costs + 1e-30).log() / _TEMPERATURE).softmax(dim=1)


def _weights(stakes: Tensor) -> Tensor:
    """Return each decision's weight in the loss, from its unit of time over the pool's."""
    weights = stakes.clamp(max=1).sqrt()
    return weights / weights.mean()


def _step(
    module: nn.Module, optimizer: Optimizer, logits: Tensor, targets: Tensor, weights: Tensor
) -> None:
    cross_entropy = -(targets * logits.log_softmax(dim=1)).sum(dim=1)
    optimizer.zero_grad()
    (weights * cross_entropy).mean().backward()
    nn.utils.clip_grad_norm_(module.parameters(), 1.0)
    optimizer.step()
