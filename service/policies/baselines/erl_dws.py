"""ERL-DWS: a Transformer encoder over the machines, then an MLP that gives each a priority."""

from collections.abc import Mapping

import numpy as np

from service.core.placement import PlacementContext
from service.policies.arrays import Floats, softmax, squash
from service.policies.base import Decision
from service.policies.features.machine_features import MACHINE_FEATURES, machine_features
from service.policies.guarded import GuardedPolicy, finite

_WIDTH, _HEADS = 16, 2
# Each layer's inputs and outputs. Its bias is one more row.
_LAYERS = {
    "embedding": (len(MACHINE_FEATURES), _WIDTH),
    "attention_in": (_WIDTH, 3 * _WIDTH),
    "attention_out": (_WIDTH, _WIDTH),
    "feed_forward_in": (_WIDTH, 2 * _WIDTH),
    "feed_forward_out": (2 * _WIDTH, _WIDTH),
    "priority_hidden": (_WIDTH + len(MACHINE_FEATURES), _WIDTH),
    "priority": (_WIDTH, 1),
}


def untrained_weights(rng: np.random.Generator) -> dict[str, Floats]:
    return {
        name: rng.uniform(-1, 1, (inputs + 1, outputs)).astype(np.float32) * inputs**-0.5
        for name, (inputs, outputs) in _LAYERS.items()
    }


class ErlDws(GuardedPolicy):
    name = "erl-dws"

    def __init__(self, weights: Mapping[str, Floats], version: int = 0) -> None:
        self.version = version
        self._layers = {name: weights[name] for name in _LAYERS}
        for name, (inputs, outputs) in _LAYERS.items():
            if weights[name].shape != (inputs + 1, outputs):
                raise ValueError(f"the layer {name} is not {inputs} by {outputs}")

    def priorities(self, features: Floats) -> Floats:
        machines = self._apply("embedding", features)
        by_head = self._apply("attention_in", machines).reshape(len(machines), 3, _HEADS, -1)
        queries, keys, values = by_head.transpose(1, 2, 0, 3)
        attended = softmax(queries @ keys.swapaxes(1, 2) * keys.shape[-1] ** -0.5) @ values
        attended = attended.swapaxes(0, 1).reshape(machines.shape)
        machines = _layer_norm(machines + self._apply("attention_out", attended))
        widened = np.maximum(self._apply("feed_forward_in", machines), 0)
        machines = _layer_norm(machines + self._apply("feed_forward_out", widened))
        hidden = self._apply("priority_hidden", np.concatenate([machines, features], axis=1))
        return self._apply("priority", np.maximum(hidden, 0))[:, 0]

    def ask_model(self, context: PlacementContext) -> Decision:
        options, features = machine_features(context)
        priorities = finite(self.priorities(squash(features)))
        return Decision(options[priorities.argmax()], self.name, self.version)

    def _apply(self, layer: str, rows: Floats) -> Floats:
        output: Floats = rows @ self._layers[layer][:-1] + self._layers[layer][-1]
        return output


def _layer_norm(rows: Floats) -> Floats:
    centred = rows - rows.sum(axis=1, keepdims=True) / _WIDTH
    spread = np.sqrt((centred * centred).sum(axis=1, keepdims=True) / _WIDTH + 1e-5)
    normalised: Floats = centred / spread
    return normalised
