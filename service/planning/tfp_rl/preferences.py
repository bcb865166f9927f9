"""What one roll-out aims at: a place between the cheapest plan and the fastest."""

from typing import NamedTuple

import numpy as np

from service.planning.evaluator import evaluate_all
from service.planning.greedy import extremes
from service.planning.problem import Problem
from service.policies.arrays import Doubles

# The log-odds of time's weight at the cheap end and at the fast end.
_CHEAP_ODDS, _FAST_ODDS = -3.5, 3.5
_TINY = 1e-30


class Preferences(NamedTuple):
    """A roll-out minimises `weight * makespan / seconds + (1 - weight) * cost / money`.

    The scales are a guess at its result, so that this is near 1 whatever the units.
    """

    weight: Doubles
    seconds: Doubles
    money: Doubles

    @property
    def weights(self) -> Doubles:
        """Time's and cost's, in the first axis."""
        return np.stack([self.weight, 1 - self.weight])

    @property
    def scales(self) -> Doubles:
        return np.stack([self.seconds, self.money])


class Spectrum:
    def __init__(self, problem: Problem) -> None:
        fast, cheap = evaluate_all(problem, *extremes(problem))
        # A free machine would otherwise make every price look infinite.
        floor = np.maximum(fast, cheap) * 1e-3 + _TINY
        self._fast, self._cheap = np.maximum(fast, floor), np.maximum(cheap, floor)

    def at(self, haste: Doubles) -> Preferences:
        """From 0, the cheapest, to 1, the fastest."""
        odds = _CHEAP_ODDS + haste * (_FAST_ODDS - _CHEAP_ODDS)
        seconds, money = self._cheap[:, None] * (self._fast / self._cheap)[:, None] ** haste
        return Preferences(1 / (1 + np.exp(-odds)), seconds, money)
