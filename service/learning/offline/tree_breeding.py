"""GPHH's genetic programming, with DEAP and the rates of the RAISE paper's Table 7."""

import random
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from deap import gp, tools

from service.policies.arrays import Weights
from service.policies.baselines.gphh import FUNCTIONS, decode_tree, encode_tree
from service.policies.features.machine_features import MACHINE_FEATURES

_CROSSOVER_RATE, _MUTATION_RATE = 0.8, 0.15
_TOURNAMENT = 7
_MOST_ELITES = 10
_FIRST_DEPTHS, _MAX_DEPTH = (2, 6), 8

_PRIMITIVES = gp.PrimitiveSet("rule", 0)
for _name, _function in FUNCTIONS.items():
    _PRIMITIVES.addPrimitive(_function, 2, name=_name)
for _name in MACHINE_FEATURES:
    _PRIMITIVES.addTerminal(_name, name=_name)

_within_depth = gp.staticLimit(attrgetter("height"), _MAX_DEPTH)
_cross = _within_depth(gp.cxOnePoint)
_mutate = _within_depth(
    lambda tree: gp.mutUniform(tree, partial(gp.genGrow, min_=0, max_=3), _PRIMITIVES)
)


def first_trees(size: int, rng: np.random.Generator) -> list[Weights]:
    _seed_deap(rng)
    return [_stored(gp.genHalfAndHalf(_PRIMITIVES, *_FIRST_DEPTHS)) for _ in range(size)]


def next_trees(
    current: list[Weights],
    size: int,
    evaluate: Callable[[list[Weights]], list[float]],
    rng: np.random.Generator,
) -> list[Weights]:
    """Return the next generation, with the elites first."""
    trees = [_tree(weights) for weights in current]
    for tree, flowtime in zip(trees, evaluate(current), strict=True):
        tree.fitness = (-flowtime, -len(tree))
    _seed_deap(rng)

    def parent() -> Any:
        return gp.PrimitiveTree(tools.selTournament(trees, 1, _TOURNAMENT)[0])

    offspring = tools.selBest(trees, min(_MOST_ELITES, -(-size // 16)))
    while len(offspring) < size:
        draw = random.random()
        if draw < _CROSSOVER_RATE:
            offspring += _cross(parent(), parent())
        elif draw < _CROSSOVER_RATE + _MUTATION_RATE:
            offspring += _mutate(parent())
        else:
            offspring.append(parent())
    return [_stored(tree) for tree in offspring[:size]]


def _seed_deap(rng: np.random.Generator) -> None:
    """Seed Python's global generator, which DEAP draws from."""
    random.seed(int(rng.integers(2**62)))


def _tree(weights: Weights) -> Any:
    return gp.PrimitiveTree(_PRIMITIVES.mapping[symbol] for symbol in decode_tree(weights["tree"]))


def _stored(tree: Any) -> Weights:
    return {"tree": encode_tree([node.name for node in tree])}
