"""GPHH's genetic programming, with DEAP and the rates of the RAISE paper's Table 7."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from deap import gp, tools

from service.policies.arrays import Floats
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


class TreeBreeding:
    def first(self, size: int, rng: np.random.Generator) -> list[dict[str, Floats]]:
        _seed_deap(rng)
        return [_stored(gp.genHalfAndHalf(_PRIMITIVES, *_FIRST_DEPTHS)) for _ in range(size)]

    def next(
        self,
        current: list[dict[str, Floats]],
        size: int,
        judge: Callable[[Sequence[dict[str, Floats]]], list[float]],
        rng: np.random.Generator,
    ) -> list[dict[str, Floats]]:
        trees = [_tree(weights) for weights in current]
        for tree, flowtime in zip(trees, judge(current), strict=True):
            tree.merit = (-flowtime, -len(tree))
        _seed_deap(rng)

        def parent() -> Any:
            return gp.PrimitiveTree(tools.selTournament(trees, 1, _TOURNAMENT, "merit")[0])

        offspring = tools.selBest(trees, min(_MOST_ELITES, -(-size // 16)), "merit")
        while len(offspring) < size:
            draw = random.random()
            if draw < _CROSSOVER_RATE:
                offspring += _cross(parent(), parent())
            else:
                is_mutant = draw < _CROSSOVER_RATE + _MUTATION_RATE
                offspring += _mutate(parent()) if is_mutant else [parent()]
        return [_stored(tree) for tree in offspring[:size]]


def _seed_deap(rng: np.random.Generator) -> None:
    """DEAP draws from Python's shared generator."""
    random.seed(int(rng.integers(2**62)))


def _tree(weights: dict[str, Floats]) -> Any:
    return gp.PrimitiveTree(_PRIMITIVES.mapping[symbol] for symbol in decode_tree(weights["tree"]))


def _stored(tree: Any) -> dict[str, Floats]:
    return {"tree": encode_tree([node.name for node in tree])}
