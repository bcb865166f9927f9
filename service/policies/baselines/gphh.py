"""GPHH: an evolved arithmetic expression scores each machine, and the least score wins."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from service.core.placement import PlacementContext
from service.policies.arrays import Doubles, Floats
from service.policies.base import Decision
from service.policies.features.machine_features import MACHINE_FEATURES, machine_features
from service.policies.guarded import GuardedPolicy, finite


def _protected_divide(left: Doubles, right: Doubles) -> Doubles:
    quotient: Doubles = np.divide(left, right, out=np.ones_like(left), where=right != 0)
    return quotient


FUNCTIONS: dict[str, Callable[[Doubles, Doubles], Doubles]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": _protected_divide,
    "minimum": np.minimum,
    "maximum": np.maximum,
}
# A stored tree is its symbols' indices in this list, in prefix order. It is never run as code.
SYMBOLS = (*FUNCTIONS, *MACHINE_FEATURES)


def encode_tree(symbols: Sequence[str]) -> Floats:
    return np.array([SYMBOLS.index(symbol) for symbol in symbols], np.float32)


def decode_tree(codes: Floats) -> list[str]:
    if not set(codes.tolist()) <= set(range(len(SYMBOLS))):
        raise ValueError("the tree has an unknown symbol")
    return [SYMBOLS[int(code)] for code in codes]


class Gphh(GuardedPolicy):
    name = "gphh"

    def __init__(self, weights: Mapping[str, Floats], version: int = 0) -> None:
        self.version = version
        self.symbols = decode_tree(weights["tree"])
        try:
            self.scores(np.zeros((1, len(MACHINE_FEATURES))))
        except (IndexError, ValueError):
            raise ValueError("the tree's functions do not each have two arguments") from None

    def scores(self, features: Doubles) -> Doubles:
        columns = dict(zip(MACHINE_FEATURES, features.T, strict=True))
        stack: list[Doubles] = []
        for symbol in reversed(self.symbols):
            function = FUNCTIONS.get(symbol)
            stack.append(function(stack.pop(), stack.pop()) if function else columns[symbol])
        [result] = stack
        return result

    def ask_model(self, context: PlacementContext) -> Decision:
        options, features = machine_features(context)
        return Decision(options[finite(self.scores(features)).argmin()], self.name, self.version)
