"""The networks for inference: every member at once, without torch.

They compute what `networks` defines, and a test compares the two. The first axis of every array
is the member.
"""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from service.policies.architecture import ATTENTION_HEADS, Architecture, head_widths
from service.policies.arrays import Floats, softmax
from service.policies.ensemble.kernels import actor_scores, gat
from service.policies.features.graphs import SystemGraph, TaskField
from service.policies.features.layouts import LAYOUTS


class Members:
    """Stacks one layer of every member, from weights that are named as in `EnsembleNetworks`."""

    def __init__(self, weights: Mapping[str, Floats], group: str, count: int) -> None:
        self._weights = weights
        self._prefixes = [f"{group}.{member}." for member in range(count)]

    def linear(self, name: str, inputs: int, outputs: int, bias: str = "") -> Floats:
        """Return [member, input, output], with the bias as the last row. Check the shape."""
        weight, biases = self._stack(f"{name}weight"), self._stack(bias or f"{name}bias")
        if weight.shape[1:] != (outputs, inputs):
            raise ValueError(f"{name}weight is not {outputs} by {inputs}")
        layer = np.concatenate([weight.swapaxes(1, 2), biases[:, None]], axis=1)
        return np.ascontiguousarray(layer, np.float32)

    def gat(self, name: str, inputs: int, outputs: int) -> tuple[Floats, Floats]:
        """Return a GAT layer's attention and its linear layer."""
        linear = self.linear(f"{name}.lin.", inputs, outputs, bias=f"{name}.bias")
        ends = np.stack([self._stack(f"{name}.att_{end}") for end in ("src", "dst")], axis=1)
        attention = ends.reshape(len(ends), 2, outputs) @ self._stack(f"{name}.lin.weight")
        return np.ascontiguousarray(attention, np.float32), linear

    def head(self, name: str, inputs: int, hidden: int) -> list[Floats]:
        shapes = pairwise(head_widths(inputs, hidden))
        return [self.linear(f"{name}.{layer}.", *shape) for layer, shape in enumerate(shapes)]

    def _stack(self, name: str) -> Floats:
        return np.stack([self._weights[prefix + name] for prefix in self._prefixes])


class StackedActors:
    def __init__(self, architecture: Architecture, weights: Mapping[str, Floats]) -> None:
        members = Members(weights, "actors", architecture.members)
        features, hidden = LAYOUTS[architecture.features], architecture.actor_hidden
        gat1 = members.gat("gat1", features.node_width, hidden)
        gat2 = members.gat("gat2", hidden, hidden)
        head = members.head("head", hidden + features.candidate_width, hidden)
        self._weights, self._prior_weight = (*gat1, *gat2, *head), float(architecture.prior_weight)

    def scores(self, field: TaskField) -> Floats:
        """Return the scores as [actor, candidate]."""
        return actor_scores(self._weights, self._prior_weight, *field)


class StackedCritics:
    def __init__(
        self, architecture: Architecture, weights: Mapping[str, Floats], group: str
    ) -> None:
        members = Members(weights, group, architecture.members)
        features, hidden = LAYOUTS[architecture.features], architecture.critic_hidden
        self._gat1 = members.gat("gat1", features.node_width, hidden)
        self._gat2 = members.gat("gat2", hidden, hidden)
        self._attention_in = members.linear("attention.in_proj_", hidden, 3 * hidden)
        self._attention_out = members.linear("attention.out_proj.", hidden, hidden)
        inputs = hidden + features.candidate_width
        self._value_head = members.head("value_head", inputs, hidden)
        self._action_head = members.head("action_head", inputs + features.node_width, hidden)

    def action_values(self, system: SystemGraph, field: TaskField) -> Floats:
        """Return Q as [critic, candidate]."""
        critics, count = len(self._attention_in), len(system.nodes)
        nodes = np.stack([self._embed(member, system) for member in range(critics)])
        by_head = _linear(nodes, self._attention_in).reshape(critics, count, 3, ATTENTION_HEADS, -1)
        queries, keys, values = by_head.transpose(2, 0, 3, 1, 4)
        attention = softmax(queries @ keys.swapaxes(2, 3) * keys.shape[-1] ** -0.5)
        # The output projection is linear, so it can follow the pooling.
        pooled = (attention @ values).mean(axis=2).reshape(critics, 1, -1)
        pooled = _linear(pooled, self._attention_out)
        value = _mlp(self._value_head, pooled, field.candidates.mean(axis=0, keepdims=True))
        actions = np.concatenate([field.focus_rows, field.candidates], axis=1)
        return value + _mlp(self._action_head, pooled, actions)

    def _embed(self, member: int, system: SystemGraph) -> Floats:
        nodes, every_node = system.nodes, np.arange(len(system.nodes))
        for attention, linear in (self._gat1, self._gat2):
            nodes = gat(attention[member], linear[member], nodes, system.links, every_node)
        return nodes


def _linear(x: Floats, layer: Floats) -> Floats:
    return x @ layer[:, :-1] + layer[:, -1:]


def _mlp(layers: list[Floats], pooled: Floats, rows: Floats) -> Floats:
    """Return [member, row]: the output for each member's pooled state joined to each row."""
    split = pooled.shape[-1]
    x = pooled @ layers[0][:, :split] + _linear(rows, layers[0][:, split:])
    for layer in layers[1:]:
        x = _linear(np.maximum(x, 0), layer)
    return x[..., 0]
