"""Turns the actors' scores into one answer: they vote, and one set of critics settles a tie."""

import random
from collections.abc import Callable, Mapping, Sequence
from copy import copy

from service.core.placement import Option
from service.policies.architecture import Architecture, Voting
from service.policies.arrays import Floats, softmax
from service.policies.base import TieBreak
from service.policies.ensemble.stacked import StackedCritics
from service.policies.ensemble.voting import best_ranked, mean_ranks, most_voted
from service.policies.features.graphs import SystemGraph, TaskField
from service.policies.guarded import finite

CRITIC_SETS = ("adaptive", "conservative")


class Tally:
    def __init__(
        self, architecture: Architecture, weights: Mapping[str, Floats], voting: Voting
    ) -> None:
        self.critics = {name: StackedCritics(architecture, weights, name) for name in CRITIC_SETS}
        self._voting = voting
        self._always_ties = False

    def always_tying(self) -> "Tally":
        """Return a copy that sends every vote to the critics."""
        tally = copy(self)
        tally._always_ties = True
        return tally

    def leaders(self, votes: list[int], scores: Callable[[], Floats]) -> list[int]:
        """Return the winning action, or those that tie."""
        if self._always_ties:
            return [votes[0], votes[-1]]
        if self._voting.aggregation == "probability":
            return [int(softmax(scores()).mean(axis=0).argmax())]
        return most_voted(votes)

    def settle(
        self,
        tied: list[int],
        options: Sequence[Option],
        system: SystemGraph,
        field: TaskField,
        decision_number: int,
    ) -> tuple[int, TieBreak | None]:
        """Return the tied action that the critics rank best, and how they ranked them."""
        if self._voting.aggregation == "prior":
            return best_ranked(tied, [0.0] * len(tied), field.prior), None
        has_both = self._voting.critic_sets == "both"
        critics = critic_set_for(decision_number) if has_both else "adaptive"
        values = finite(self.critics[critics].action_values(system, field))[:, tied]
        if self._voting.aggregation == "value":
            values = values.mean(axis=0, keepdims=True)
        ranks = mean_ranks(values).tolist()
        by_option = {options[action]: rank for action, rank in zip(tied, ranks, strict=True)}
        return best_ranked(tied, ranks, field.prior), TieBreak(critics, by_option)


def critic_set_for(decision_number: int) -> str:
    """Pick a set of critics at random, seeded so that a replay or a restart picks the same."""
    return CRITIC_SETS[random.Random(decision_number).random() < 0.5]
