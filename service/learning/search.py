"""Evolution strategies for a dispatching actor, as pre-training and the online learner share them.

Each change to the weights is tried with both signs on the same stream, in the fast simulator. The
measure is mean flowtime itself, so the order, the machine and waiting are all learned at once.
"""

from collections.abc import Sequence
from math import isfinite
from typing import NamedTuple

import numpy as np

from service.learning.fast_simulator.runs import dispatched, mean_flowtime
from service.learning.fast_simulator.world import World
from service.policies.architecture import Architecture
from service.policies.arrays import Floats, Weights
from service.policies.ensemble.dispatch_actors import MACHINE_INPUTS, ORDER_INPUTS, DispatchActors

_PERTURBATION = 0.2
# At 1.5 the search switches all of the graph layers' ReLU units off. The structure suite checks it.
_GRAPH_SCALE = 0.25
_SECOND_LAYER_SCALE = 1.5
# A stream's differences in flowtime are measured against each other, down to about this share. So
# a quiet pool's small and sure ones count, and an overloaded pool's large ones do not dominate.
_SLIGHT_DIFFERENCE = 0.005
_SAMPLES_OF_A_WORLD = 256
# Added to the inputs' second moments, so that an input which hardly varies gets no huge weight.
_RIDGE = 0.2


class Probe(NamedTuple):
    """The sum of some changes, each times its gain over its opposite; and the gains' squares."""

    direction: Weights
    squared_gains: float


def flowtime_under(architecture: Architecture, actor: Weights, world: World) -> float:
    return mean_flowtime(dispatched(world, DispatchActors.of_one(architecture, actor)))


def input_moments(architecture: Architecture, actor: Weights, worlds: Sequence[World]) -> Floats:
    """Return the second moments of the actor's inputs in these worlds, with a last input of 1."""
    samples = []
    for world in worlds:
        sample = np.zeros((len(world.tasks), MACHINE_INPUTS), np.float32)
        dispatched(world, DispatchActors.of_one(architecture, actor), sample)
        sample = sample[sample.any(axis=1)]
        samples.append(sample[:: 1 + len(sample) // _SAMPLES_OF_A_WORLD])
    inputs = np.pad(np.concatenate(samples), ((0, 0), (0, 1)), constant_values=1)
    moments: Floats = inputs.T @ inputs / max(len(inputs), 1)
    return moments


class Search:
    """Draws changes that are whitened by the inputs' moments, since many inputs move together."""

    def __init__(self, architecture: Architecture, moments: Floats) -> None:
        self._architecture = architecture
        of_order = [*range(ORDER_INPUTS), MACHINE_INPUTS]
        self._whitening = {
            "order": _inverse_root(moments[np.ix_(of_order, of_order)]),
            "machine": _inverse_root(moments),
        }

    def probe(self, actor: Weights, world: World, pairs: int, rng: np.random.Generator) -> Probe:
        changes, gains = [self._change(actor, rng) for _ in range(pairs)], np.zeros(pairs)
        for number, change in enumerate(changes):
            plus, minus = (
                flowtime_under(self._architecture, shifted(actor, change, size), world)
                for size in (_PERTURBATION, -_PERTURBATION)
            )
            if isfinite(plus + minus) and plus + minus > 0:
                gains[number] = 2 * (minus - plus) / (minus + plus)
        gains /= np.sqrt(np.mean(gains**2)) + _SLIGHT_DIFFERENCE
        direction = {name: np.zeros_like(array) for name, array in actor.items()}
        for change, gain in zip(changes, gains.tolist(), strict=True):
            direction = shifted(direction, change, gain)
        return Probe(direction, float(gains @ gains))

    def _change(self, actor: Weights, rng: np.random.Generator) -> Weights:
        change = {
            name: rng.standard_normal(actor[name].shape, np.float32) for name in sorted(actor)
        }
        for head, whitening in self._whitening.items():
            weight, bias = f"{head}.first.weight", f"{head}.first.bias"
            whitened = np.column_stack([change[weight], change[bias]]) @ whitening
            change[weight], change[bias] = whitened[:, :-1], whitened[:, -1]
            change[f"{head}.second.weight"] *= _SECOND_LAYER_SCALE
        for name in change:
            if name.startswith("gat"):
                change[name] *= _GRAPH_SCALE * self._architecture.graph_layers
        return change


def stepped(actor: Weights, probes: Sequence[Probe], step: float) -> Weights:
    """Move the actor along the probes' directions, by `step` times one change's length."""
    length = sum(probe.squared_gains for probe in probes) ** 0.5 + 1e-9
    for probe in probes:
        actor = shifted(actor, probe.direction, step / length)
    return actor


def shifted(weights: Weights, change: Weights, size: float) -> Weights:
    return {name: array + np.float32(size) * change[name] for name, array in weights.items()}


def _inverse_root(moments: Floats) -> Floats:
    values, vectors = np.linalg.eigh(moments.astype(float))
    root: Floats = ((vectors / np.sqrt(values + _RIDGE)) @ vectors.T * 0.5).astype(np.float32)
    return root
