"""Both sub-agents in NumPy, stacked, so that planning never loads torch.

`networks.py` is the definition, and a test checks that both give the same scores.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from service.planning.tfp_rl.settings import Architecture
from service.policies.arrays import Bools, Doubles, Floats, Ints

# The LSTM's hidden state and cell state.
LstmState = tuple[Floats, Floats]


class Shortlist(NamedTuple):
    """The pairs that reach the final choice. A schedule with few pairs has places to spare."""

    slots: Ints
    is_real: Bools
    # By sub-agent, schedule and place, before the softmax.
    scores: Floats


class NumpyAgent:
    def __init__(self, sizes: Architecture, weights: Mapping[str, Floats]) -> None:
        def both(name: str) -> Floats:
            """Stack a weight of both sub-agents, transposed so that rows of inputs multiply it."""
            stacked = [np.atleast_2d(weights[f"{agent}.{name}"].T) for agent in ("time", "cost")]
            return np.ascontiguousarray(stacked)

        self.sizes = sizes
        self._encoder_input = both("encoder.weight_ih_l0")
        self._encoder_hidden = both("encoder.weight_hh_l0")
        self._encoder_bias = both("encoder.bias_ih_l0") + both("encoder.bias_hh_l0")
        self._from_pair, self._pair_bias = both("from_pair.weight"), both("from_pair.bias")
        self._from_encoder = both("from_encoder.weight")
        self._pointer = both("pointer.weight")
        if sizes.fusion_hidden:
            gates = np.hstack([both("fusion.weight_ih_l0"), both("fusion.weight_hh_l0")])
            # sigmoid(x) is (1 + tanh(x / 2)) / 2, so one tanh serves all four gates.
            halves = np.repeat(np.array([0.5, 0.5, 1, 0.5], np.float32), sizes.fusion_hidden)
            self._gates = gates * halves
            self._gate_bias = (both("fusion.bias_ih_l0") + both("fusion.bias_hh_l0")) * halves
            self._from_fusion = both("from_fusion.weight")

    def initial_state(self, count: int) -> LstmState:
        hidden, cell = np.zeros((2, 2, count, self.sizes.fusion_hidden), np.float32)
        return hidden, cell

    def shortlist(
        self, inputs: Floats, counts: Ints, weights: Doubles, state: LstmState
    ) -> Shortlist:
        """Score inputs that are by sub-agent, schedule, pair and feature. Advance `state`."""
        scores = self._point(inputs, counts)
        slots = np.broadcast_to(np.arange(scores.shape[2]), scores.shape[1:])
        is_real = slots < counts[:, None]
        if not self.sizes.fusion_hidden:
            return Shortlist(slots, is_real, scores)

        blended = np.where(is_real, (scores * weights[..., None]).sum(0), -np.inf)
        places = np.arange(self.sizes.top_n)
        slots = np.argsort(-blended, kind="stable")[:, np.minimum(places, scores.shape[2] - 1)]
        is_real = places < counts[:, None]
        rows = np.arange(len(counts))[:, None]
        fused = self._fuse(inputs[:, rows, slots], scores[:, rows, slots], is_real, state)
        return Shortlist(slots, is_real, fused)

    def _point(self, inputs: Floats, counts: Ints) -> Floats:
        # Packed as torch packs them, longest first, so that no work goes into padding.
        longest_first = np.argsort(-counts, kind="stable")
        is_real = np.arange(inputs.shape[2])[:, None] < counts[longest_first]
        slots, ranks = np.nonzero(is_real)
        rows = longest_first[ranks]
        packed = np.ascontiguousarray(inputs[:, rows, slots])

        encoded = packed @ self._encoder_input
        encoded += self._encoder_bias
        previous = begin = 0
        for size in is_real.sum(1).tolist():
            hidden = encoded[:, begin : begin + size]
            if begin:
                hidden += encoded[:, previous : previous + size] @ self._encoder_hidden
            np.tanh(hidden, out=hidden)
            previous, begin = begin, begin + size
        attention = packed @ self._from_pair + encoded @ self._from_encoder + self._pair_bias
        scores = np.zeros(inputs.shape[:3], np.float32)
        scores[:, rows, slots] = (np.tanh(attention) @ self._pointer)[..., 0]
        return scores

    def _fuse(self, pairs: Floats, scores: Floats, is_real: Bools, state: LstmState) -> Floats:
        hidden, cell = state
        below_first = np.tanh((scores - scores[..., :1]) / 4)
        condition = np.concatenate([pairs, below_first[..., None]], -1) * is_real[..., None]
        gates = np.concatenate([condition.reshape(2, len(is_real), -1), hidden], -1) @ self._gates
        gates += self._gate_bias
        np.tanh(gates, out=gates)
        input_gate, forget_gate, candidate, output_gate = np.split(gates, 4, axis=-1)
        cell[:] = ((1 + forget_gate) * cell + (1 + input_gate) * candidate) / 2
        hidden[:] = (1 + output_gate) * np.tanh(cell) / 2
        fused: Floats = scores + hidden @ self._from_fusion
        return fused
