"""Preferences between time and cost, which aim a roll-out at one part of the front."""

from typing import NamedTuple

import numpy as np

from service.planning.evaluator import evaluate_all
from service.planning.list_scheduling import fastest_and_cheapest
from service.planning.problem import Problem
from service.policies.arrays import Doubles

# The log-odds of time's weight at the cheap end and at the fast end.
_CHEAP_ODDS, _FAST_ODDS = -3.5, 3.5
_TINY = 1e-30


class Preferences(NamedTuple):
    """A roll-out minimises `weight * makespan / seconds + (1 - weight) * cost / money`.

    `seconds` and `money` are a guess at the result, so that the sum is near 1 whatever the units.
    """

    weight: Doubles
    seconds: Doubles
    money: Doubles

    @property
    def weights(self) -> Doubles:
        """The weights of time and of cost, in the first axis."""
        return np.stack([self.weight, 1 - self.weight])

    @property
    def scales(self) -> Doubles:
        return np.stack([self.seconds, self.money])


class PreferenceRange:
    def __init__(self, problem: Problem) -> None:
        fast, cheap = evaluate_all(problem, *fastest_and_cheapest(problem))
        # A free machine would otherwise make every price look infinite.
        floor = np.maximum(fast, cheap) * 1e-3 + _TINY
        self._fast, self._cheap = np.maximum(fast, floor), np.maximum(cheap, floor)

    def at(self, positions: Doubles) -> Preferences:
        """Return a preference for each position, from 0 (cheapest) to 1 (fastest)."""
        odds = _CHEAP_ODDS + positions * (_FAST_ODDS - _CHEAP_ODDS)
        seconds, money = self._cheap[:, None] * (self._fast / self._cheap)[:, None] ** positions
        return Preferences(1 / (1 + np.exp(-odds)), seconds, money)
