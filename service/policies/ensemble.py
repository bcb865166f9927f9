"""The RAISE policy: the actors vote, and one set of critics settles a tie."""

import random
from collections.abc import Mapping

import numpy as np

from service.core.placement import Choice
from service.policies.architecture import Architecture
from service.policies.arrays import Floats
from service.policies.base import Decision, Policy, TieBreak
from service.policies.feature_sets import FEATURE_SETS, FeatureSet
from service.policies.graphs import SystemGraph, TaskField, system_graph, task_field
from service.policies.rules import EFT
from service.policies.situation import Situation
from service.policies.stacked import StackedActors, StackedCritics
from service.policies.transition import Transition
from service.policies.voting import best_ranked, mean_ranks, most_voted

ENSEMBLE_NAME = "raise"
CRITIC_SETS = ("adaptive", "conservative")


class Ensemble(Policy):
    """Never changes once built, so that swapping one reference swaps every weight at once."""

    name = ENSEMBLE_NAME

    def __init__(
        self,
        architecture: Architecture,
        weights: Mapping[str, Floats],
        version: int,
        record: bool = False,
    ) -> None:
        self.version = version
        self.features = FEATURE_SETS[architecture.features]
        self.actors = StackedActors(architecture, weights)
        self.critics = {name: StackedCritics(architecture, weights, name) for name in CRITIC_SETS}
        self._record = record

    def decide(self, choice: Choice) -> Decision:
        try:
            # A non-finite score is caught where it counts, so NumPy need not warn of it.
            with np.errstate(all="ignore"):
                return self._vote(Situation(choice))
        except Exception as error:
            return EFT.decide(choice)._replace(failure=error)

    def _vote(self, situation: Situation) -> Decision:
        options = tuple(candidate.option for candidate in situation.candidates)
        field = task_field(situation, self.features)
        votes = _finite(self.actors.scores(field)).argmax(axis=1).tolist()
        leaders = most_voted(votes)
        action, tie_break, transition = leaders[0], None, None
        if len(leaders) > 1 or self._record:
            system = system_graph(situation, self.features)
            if len(leaders) > 1:
                critics = critic_set_for(situation.pool.assignment_count)
                values = _finite(self.critics[critics].action_values(system, field))
                ranks = mean_ranks(values[:, leaders]).tolist()
                action = best_ranked(leaders, ranks, field.prior)
                tie_break = TieBreak(critics, {options[a]: ranks[i] for i, a in enumerate(leaders)})
            if self._record:
                transition = transition_of(situation, self.features, field, system, action, votes)
        picks = tuple(options[vote] for vote in votes)
        return Decision(
            options[action], self.name, self.version, options, picks, tie_break, transition
        )


def critic_set_for(decision_number: int) -> str:
    """A fair coin that a replay, a restart and the simulator all toss alike."""
    return CRITIC_SETS[random.Random(decision_number).random() < 0.5]


def transition_of(
    situation: Situation,
    features: FeatureSet,
    field: TaskField,
    system: SystemGraph,
    action: int,
    votes: list[int],
) -> Transition:
    return Transition(
        feature_set=features.stored_name,
        field=field,
        system=system,
        action=action,
        votes=tuple(votes),
        delay=situation.delay(situation.candidates[action]),
        total_flowtime=situation.pool.total_flowtime,
        typical_span=situation.pool.typical_span,
    )


def _finite(scores: Floats) -> Floats:
    if not np.isfinite(scores).all():
        raise FloatingPointError("the model gave a score that is not finite")
    return scores
