"""The actor and the critic as PyTorch Geometric modules, which define them and are trained."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.nn import GATConv
from torch_geometric.utils import to_dense_batch

from service.policies.architecture import (
    ATTENTION_HEADS,
    COST_TEMPERATURE,
    LEAKY_SLOPE,
    Architecture,
    head_widths,
)
from service.policies.arrays import Floats
from service.policies.dispatch.features import RULES_TERMS
from service.policies.ensemble.batches import ActorBatch, CriticBatch
from service.policies.ensemble.dispatch_actors import (
    GRAPH_WIDTH,
    LARGEST_OUTPUT,
    LEAST_COST,
    MACHINE_INPUTS,
    ORDER_INPUTS,
    OUTPUTS,
    untrained_actor,
)
from service.policies.features.layouts import LAYOUTS


class _Head(nn.ModuleList):
    """An MLP with one output, which starts at zero."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(nn.Linear(*pair) for pair in pairwise(head_widths(inputs, hidden)))
        for parameter in self[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        *hidden_layers, last = self
        for layer in hidden_layers:
            x = layer(x).relu()
        output: Tensor = last(x).squeeze(-1)
        return output


def _gat(inputs: int, hidden: int) -> GATConv:
    # The graphs hold their own self-loops.
    return GATConv(inputs, hidden, negative_slope=LEAKY_SLOPE, add_self_loops=False)


class Actor(nn.Module):
    """Scores a candidate as the prior plus a learned term, so that untrained it is `eft`."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        features, hidden = LAYOUTS[architecture.features], architecture.actor_hidden
        self.prior_weight = architecture.prior_weight
        self.gat1 = _gat(features.node_width, hidden)
        self.gat2 = _gat(hidden, hidden)
        self.head = _Head(hidden + features.candidate_width, hidden)

    def forward(self, batch: ActorBatch) -> Tensor:
        """Return a row of logits for each decision, padded with a value of probability zero."""
        nodes = self.gat1(batch.nodes, batch.edges).relu()
        # Only the tasks being placed are read, so the second layer leaves out the other targets.
        focus = self.gat2((nodes, nodes[batch.focus]), batch.edges_to_focus).relu()
        learned = self.head(torch.cat([focus, batch.candidates], dim=-1))
        scores = self.prior_weight * batch.prior + learned
        logits: Tensor = to_dense_batch(scores, batch.decision, fill_value=-1e9)[0]
        return logits


class _Rates(nn.Module):
    """Gives the logarithms of a few rates, from its inputs directly and through a hidden layer."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, hidden + OUTPUTS)
        self.second = nn.Linear(hidden, OUTPUTS)

    def forward(self, x: Tensor) -> Tensor:
        hidden, direct = self.first(x).split([self.second.in_features, OUTPUTS], dim=-1)
        outputs: Tensor = direct + self.second(hidden.relu())
        return outputs.clamp(-LARGEST_OUTPUT, LARGEST_OUTPUT)


class DispatchActor(nn.Module):
    """Weighs the terms of the rule's costs, so that untrained it is the rule.

    Only evolution strategies train its order, which PPO leaves as it is.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.reads_graph = architecture.graph_layers
        self.gat1 = _gat(LAYOUTS["dispatch"].node_width, GRAPH_WIDTH)
        self.gat2 = _gat(GRAPH_WIDTH, GRAPH_WIDTH)
        self.order = _Rates(ORDER_INPUTS, architecture.actor_hidden)
        self.machine = _Rates(MACHINE_INPUTS, architecture.actor_hidden)
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        load_weights(self, untrained_actor(architecture, rng))

    def forward(self, batch: ActorBatch) -> Tensor:
        """Return a row of logits for each decision, padded with a value of probability zero."""
        nodes = self.gat1(batch.nodes, batch.edges).relu()
        focus = self.gat2((nodes, nodes[batch.focus]), batch.edges_to_focus).relu()
        # The order reads the graph too, and the machine's gradient must not change that.
        focus = focus.detach() * self.reads_graph
        features, terms = batch.candidates.split([MACHINE_INPUTS - GRAPH_WIDTH, OUTPUTS], dim=-1)
        rates = self.machine(torch.cat([focus, features], dim=-1)).exp()
        rates = torch.cat([rates[:, :RULES_TERMS], (rates[:, RULES_TERMS:] - 1).relu()], dim=-1)
        scores = ((rates * terms.expm1()).sum(dim=-1) + LEAST_COST).log() / -COST_TEMPERATURE
        logits: Tensor = to_dense_batch(scores, batch.decision, fill_value=-1e9)[0]
        return logits


def new_actor(architecture: Architecture) -> Actor | DispatchActor:
    return (DispatchActor if architecture.features == "dispatch" else Actor)(architecture)


class Critic(nn.Module):
    """Gives V(s), the baseline for advantages, and Q(s, a), which ranks tied candidates."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        features, hidden = LAYOUTS[architecture.features], architecture.critic_hidden
        self.gat1 = _gat(features.node_width, hidden)
        self.gat2 = _gat(hidden, hidden)
        self.attention = nn.MultiheadAttention(hidden, ATTENTION_HEADS, batch_first=True)
        self.value_head = _Head(hidden + features.candidate_width, hidden)
        self.action_head = _Head(hidden + features.node_width + features.candidate_width, hidden)

    def forward(self, batch: CriticBatch) -> tuple[Tensor, Tensor]:
        """Return V for each decision's state, and Q for its action."""
        nodes = self.gat2(self.gat1(batch.nodes, batch.edges).relu(), batch.edges).relu()
        nodes, present = to_dense_batch(nodes, batch.decision)
        attended, _ = self.attention(
            nodes, nodes, nodes, key_padding_mask=~present, need_weights=False
        )
        pooled = (attended * present[..., None]).sum(dim=1) / present.sum(dim=1, keepdim=True)
        value = self.value_head(torch.cat([pooled, batch.mean_candidate], dim=-1))
        return value, value.detach() + self.action_head(torch.cat([pooled, batch.action], dim=-1))


class EnsembleNetworks(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        members = range(architecture.members)
        self.architecture = architecture
        self.actors = nn.ModuleList(new_actor(architecture) for _ in members)
        self.adaptive = nn.ModuleList(Critic(architecture) for _ in members)
        self.conservative = nn.ModuleList(Critic(architecture) for _ in members)
        self.conservative.load_state_dict(self.adaptive.state_dict())
        self.conservative.requires_grad_(False)


def weights_of(module: nn.Module) -> dict[str, Floats]:
    """Return copies of the weights, which later training does not change."""
    return {name: tensor.numpy().copy() for name, tensor in module.state_dict().items()}


def load_weights(module: nn.Module, weights: Mapping[str, Floats]) -> None:
    module.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
