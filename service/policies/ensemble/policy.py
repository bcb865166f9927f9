"""The RAISE policy: the actors vote, and one set of critics settles a tie."""

import random
from collections.abc import Mapping

from service.core.placement import PlacementContext
from service.policies.architecture import Architecture, Voting
from service.policies.arrays import Floats, softmax
from service.policies.base import Decision, TieBreak
from service.policies.ensemble.stacked import StackedActors, StackedCritics
from service.policies.ensemble.voting import best_ranked, mean_ranks, most_voted
from service.policies.features.feature_sets import FEATURE_SETS, FeatureSet
from service.policies.features.graphs import SystemGraph, TaskField, system_graph, task_field
from service.policies.features.situation import Situation
from service.policies.features.transition import Transition
from service.policies.guarded import GuardedPolicy, finite
from service.policies.rules import EFT

ENSEMBLE_NAME = "raise"
CRITIC_SETS = ("adaptive", "conservative")
_RAISE_VOTING = Voting()


class Ensemble(GuardedPolicy):
    """An immutable ensemble, so that swapping one reference swaps every weight at once.

    With `record`, each decision carries its transition. An `overruled` ensemble answers as `eft`,
    but still votes, so that the learner has transitions.
    """

    def __init__(
        self,
        architecture: Architecture,
        weights: Mapping[str, Floats],
        version: int,
        record: bool = False,
        voting: Voting = _RAISE_VOTING,
        name: str = ENSEMBLE_NAME,
        overruled: bool = False,
    ) -> None:
        self.name = name
        self.version = version
        self.features = FEATURE_SETS[architecture.features]
        self.actors = StackedActors(architecture, weights)
        self.critics = {name: StackedCritics(architecture, weights, name) for name in CRITIC_SETS}
        self._record = record
        self._voting = voting
        self._overruled = overruled

    def ask_model(self, context: PlacementContext) -> Decision:
        situation = Situation(context)
        options = tuple(situation.candidates)
        field = task_field(situation, self.features)
        scores = finite(self.actors.scores(field))
        votes = scores.argmax(axis=1).tolist()
        if self._overruled:
            leaders = [options.index(EFT.best(context))]
        elif self._voting.aggregation == "probability":
            leaders = [int(softmax(scores).mean(axis=0).argmax())]
        else:
            leaders = most_voted(votes)
        action, tie_break, transition = leaders[0], None, None
        if len(leaders) > 1 or self._record:
            system = system_graph(situation, self.features)
            if len(leaders) > 1:
                critics, ranks = self._rank(leaders, system, field, context.pool.assignment_count)
                action = best_ranked(leaders, ranks, field.prior)
                tie_break = TieBreak(critics, {options[a]: ranks[i] for i, a in enumerate(leaders)})
            if self._record:
                transition = transition_of(situation, self.features, field, system, action, votes)
        if self._overruled:
            return Decision(options[action], EFT.name, transition=transition)
        picks = tuple([options[vote] for vote in votes])
        return Decision(
            options[action], self.name, self.version, options, picks, tie_break, transition
        )

    def _rank(
        self, tied: list[int], system: SystemGraph, field: TaskField, decision_number: int
    ) -> tuple[str, list[float]]:
        """Return the name of the critic set that was asked, and each tied action's mean rank."""
        has_both = self._voting.critic_sets == "both"
        critics = critic_set_for(decision_number) if has_both else "adaptive"
        values = finite(self.critics[critics].action_values(system, field))[:, tied]
        if self._voting.aggregation == "value":
            values = values.mean(axis=0, keepdims=True)
        return critics, mean_ranks(values).tolist()


def critic_set_for(decision_number: int) -> str:
    """Pick a set of critics at random, seeded so that a replay or a restart picks the same."""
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
        typical_span=situation.typical_span,
    )
