"""RAISE where every task joins a queue at once, as in `/assign`."""

from collections.abc import Mapping
from copy import copy

from service.core.placement import PlacementContext
from service.core.pool import Pool
from service.policies.architecture import ENSEMBLE_NAME, Architecture, Voting
from service.policies.arrays import Floats
from service.policies.base import Decision, Policy
from service.policies.ensemble.stacked import StackedActors
from service.policies.ensemble.tally import Tally
from service.policies.features.feature_sets import FEATURE_SETS, FeatureSet
from service.policies.features.graphs import SystemGraph, TaskField, system_graph, task_field
from service.policies.features.situation import Situation
from service.policies.features.transition import Transition
from service.policies.guarded import GuardedPolicy, finite
from service.policies.rules import EFT

_RAISE_VOTING = Voting()


class Ensemble(GuardedPolicy):
    """An immutable ensemble, so that swapping one reference swaps every weight at once.

    With `record`, each decision carries its transition. An `overruled` ensemble answers as `eft`,
    but still votes, so that the learner has transitions. Tasks that can wait go to `dispatcher`.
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
        dispatcher: Policy | None = None,
    ) -> None:
        self.name = name
        self.version = version
        self.features = FEATURE_SETS[architecture.features]
        self.actors = StackedActors(architecture, weights)
        self.tally = Tally(architecture, weights, voting)
        self._record = record
        self._overruled = overruled
        self._dispatcher = dispatcher

    def for_waiting(self, rule: Policy, pool: Pool, now: float) -> Policy:
        return self._dispatcher.for_waiting(rule, pool, now) if self._dispatcher else rule

    def for_warm_up(self) -> Policy:
        tying = copy(self)
        tying.tally = self.tally.always_tying()
        tying._dispatcher = self._dispatcher and self._dispatcher.for_warm_up()
        return tying

    def ask_model(self, context: PlacementContext) -> Decision:
        situation = Situation(context)
        options = tuple(situation.candidates)
        field = task_field(situation, self.features)
        scores = finite(self.actors.scores(field))
        votes = scores.argmax(axis=1).tolist()
        if self._overruled:
            leaders = [options.index(EFT.best(context))]
        else:
            leaders = self.tally.leaders(votes, lambda: scores)
        action, tie_break, transition = leaders[0], None, None
        if len(leaders) > 1 or self._record:
            system = system_graph(situation, self.features)
            if len(leaders) > 1:
                number = context.pool.assignment_count
                action, tie_break = self.tally.settle(leaders, options, system, field, number)
            if self._record:
                transition = transition_of(situation, self.features, field, system, action, votes)
        if self._overruled:
            return Decision(options[action], EFT.name, transition=transition)
        picks = tuple([options[vote] for vote in votes])
        return Decision(
            options[action], self.name, self.version, options, picks, tie_break, transition
        )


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
