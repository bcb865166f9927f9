"""The networks that serve: all members at once, without torch.

They compute what `service.policies.ensemble.networks` defines, and a test holds them to it. Every array
has the member as its first axis.
"""

from collections.abc import Mapping

import numpy as np

from service.policies.architecture import ATTENTION_HEADS, LEAKY_SLOPE, MLP_LAYERS, Architecture
from service.policies.arrays import Bools, Floats
from service.policies.ensemble.actor_kernel import ActorWeights, actor_scores
from service.policies.features.feature_sets import FEATURE_SETS
from service.policies.features.graphs import SystemGraph, TaskField

_UNLINKED = np.float32(-1e30)


class _Members:
    """Reads one parameter of every member from weights named as in `EnsembleNetworks`."""

    def __init__(self, weights: Mapping[str, Floats], group: str, count: int) -> None:
        self._weights = weights
        self._prefixes = [f"{group}.{member}." for member in range(count)]

    def matrices(self, name: str) -> Floats:
        """Transposed, to multiply rows from the right."""
        return np.ascontiguousarray(self._stack(name).swapaxes(1, 2))

    def rows(self, name: str) -> Floats:
        return self._stack(name).reshape(len(self._prefixes), 1, -1)

    def layer(self, weight: str, bias: str, inputs: int, outputs: int) -> Floats:
        """The bias is the last row. Compiled code checks no bounds, so the shape is checked."""
        layer = np.concatenate([self.matrices(weight), self.rows(bias)], axis=1)
        if layer.shape[1:] != (inputs + 1, outputs):
            raise ValueError(f"{weight} is not {outputs} by {inputs}")
        return np.ascontiguousarray(layer, np.float32)

    def attention(self, gat: str) -> Floats:
        """[member, source or target, input]. It is linear, so it can come before the weights."""
        ends = np.concatenate([self.rows(f"{gat}.att_{end}") for end in ("src", "dst")], axis=1)
        return np.ascontiguousarray(ends @ self._stack(f"{gat}.lin.weight"), np.float32)

    def _stack(self, name: str) -> Floats:
        return np.stack([self._weights[prefix + name] for prefix in self._prefixes])


def softmax(logits: Floats) -> Floats:
    weights: Floats = np.exp(logits - logits.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


class _Gat:
    def __init__(self, members: _Members, name: str, inputs: int, outputs: int) -> None:
        layer = members.layer(f"{name}.lin.weight", f"{name}.bias", inputs, outputs)
        self._weight, self._bias = layer[:, :-1].copy(), layer[:, -1:].copy()
        self._attention = members.attention(name).swapaxes(1, 2)

    def __call__(self, nodes: Floats, links: Bools) -> Floats:
        """Both `nodes` and the result are [member, node, feature]."""
        ends = nodes @ self._attention
        logits = ends[:, None, :, 0] + ends[:, :, None, 1]
        logits = np.where(links, np.maximum(logits, LEAKY_SLOPE * logits), _UNLINKED)
        output: Floats = np.maximum(softmax(logits) @ nodes @ self._weight + self._bias, 0)
        return output


class _Head:
    def __init__(self, members: _Members, name: str) -> None:
        self._layers = [
            (members.matrices(f"{name}.{layer}.weight"), members.rows(f"{name}.{layer}.bias"))
            for layer in range(MLP_LAYERS)
        ]

    def __call__(self, embedding: Floats, features: Floats) -> Floats:
        """Score [member, row or 1, width] joined to [row, width]. Return [member, row]."""
        (weight, bias), split = self._layers[0], embedding.shape[-1]
        x: Floats = features @ weight[:, split:] + (embedding @ weight[:, :split] + bias)
        for weight, bias in self._layers[1:]:
            x = np.maximum(x, 0) @ weight + bias
        return x[..., 0]


class StackedActors:
    def __init__(self, architecture: Architecture, weights: Mapping[str, Floats]) -> None:
        members = _Members(weights, "actors", architecture.members)
        features, hidden = FEATURE_SETS[architecture.features], architecture.actor_hidden

        def head(layer: int, inputs: int, outputs: int) -> Floats:
            return members.layer(f"head.{layer}.weight", f"head.{layer}.bias", inputs, outputs)

        self._weights = ActorWeights(
            members.attention("gat1"),
            members.layer("gat1.lin.weight", "gat1.bias", features.node_width, hidden),
            members.attention("gat2"),
            members.layer("gat2.lin.weight", "gat2.bias", hidden, hidden),
            head(0, hidden + features.candidate_width, hidden),
            np.stack([head(layer, hidden, hidden) for layer in range(1, MLP_LAYERS - 1)], axis=1),
            head(MLP_LAYERS - 1, hidden, 1),
            np.float32(architecture.prior_weight),
        )

    def scores(self, field: TaskField) -> Floats:
        """[actor, candidate]"""
        return actor_scores(self._weights, *field)


class StackedCritics:
    def __init__(
        self, architecture: Architecture, weights: Mapping[str, Floats], group: str
    ) -> None:
        members = _Members(weights, group, architecture.members)
        features, hidden = FEATURE_SETS[architecture.features], architecture.critic_hidden
        self._gat1 = _Gat(members, "gat1", features.node_width, hidden)
        self._gat2 = _Gat(members, "gat2", hidden, hidden)
        self._in_weight = members.matrices("attention.in_proj_weight")
        self._in_bias = members.rows("attention.in_proj_bias")
        self._out_weight = members.matrices("attention.out_proj.weight")
        self._out_bias = members.rows("attention.out_proj.bias")
        self._value_head = _Head(members, "value_head")
        self._action_head = _Head(members, "action_head")

    def action_values(self, system: SystemGraph, field: TaskField) -> Floats:
        """Q as [critic, candidate]."""
        nodes = self._gat2(self._gat1(system.nodes, system.links), system.links)
        critics, count, _ = nodes.shape
        projected = nodes @ self._in_weight + self._in_bias
        by_head = projected.reshape(critics, count, 3, ATTENTION_HEADS, -1)
        queries, keys, values = by_head.transpose(2, 0, 3, 1, 4)
        attention = softmax(queries @ keys.swapaxes(2, 3) * keys.shape[-1] ** -0.5)
        # The output projection is linear, so it can follow the pooling.
        pooled = (attention @ values).mean(axis=2).reshape(critics, 1, -1)
        pooled = pooled @ self._out_weight + self._out_bias
        value = self._value_head(pooled, field.candidates.mean(axis=0, keepdims=True))
        actions = np.concatenate([field.focus_rows, field.candidates], axis=1)
        return value + self._action_head(pooled, actions)
