"""The RAISE policy: the actors vote, and one set of critics settles a tie."""

import random
from collections.abc import Mapping

import numpy as np

from service.core.pool import Pool
from service.core.workflow import Task
from service.policies.architecture import Architecture
from service.policies.arrays import Floats
from service.policies.base import Decision, Policy
from service.policies.feature_sets import FEATURE_SETS, FeatureSet
from service.policies.graphs import SystemGraph, TaskField, system_graph, task_field
from service.policies.rules import EFT
from service.policies.situation import Situation
from service.policies.stacked import StackedActors, StackedCritics
from service.policies.transition import Transition
from service.policies.voting import best_ranked, most_voted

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

    def decide(self, pool: Pool, task: Task, now: float) -> Decision:
        try:
            # A non-finite score is caught where it counts, so NumPy need not warn of it.
            with np.errstate(all="ignore"):
                return self._vote(Situation(pool, task, now))
        except Exception as error:
            return EFT.decide(pool, task, now)._replace(failure=error)

    def _vote(self, situation: Situation) -> Decision:
        field = task_field(situation, self.features)
        votes = _finite(self.actors.scores(field)).argmax(axis=1).tolist()
        leaders = most_voted(votes)
        action, tied, transition = leaders[0], len(leaders) > 1, None
        if tied or self._record:
            system = system_graph(situation, self.features)
            if tied:
                critics = self.critics[critic_set_for(situation.pool.assignment_count)]
                values = _finite(critics.action_values(system, field))
                action = best_ranked(leaders, values, field.prior)
            if self._record:
                transition = transition_of(situation, self.features, field, system, action, votes)
        machine = situation.candidates[action].machine
        return Decision(machine, self.name, self.version, tied, transition)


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
