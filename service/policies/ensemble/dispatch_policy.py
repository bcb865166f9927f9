"""RAISE where tasks can wait: the ensemble orders the tasks, and chooses machines, busy or not."""

from collections.abc import Mapping
from copy import copy

from service.core.placement import PlacementContext
from service.core.pool import Pool
from service.core.task import Task
from service.core.workflow import Workflow
from service.policies.architecture import ENSEMBLE_NAME, Architecture, Voting
from service.policies.arrays import Floats
from service.policies.base import Decision, Policy
from service.policies.ensemble.dispatch_actors import DispatchActors
from service.policies.ensemble.dispatch_scores import CycleScores
from service.policies.ensemble.tally import Tally
from service.policies.guarded import GuardedPolicy
from service.policies.rules import EFT

_RAISE_VOTING = Voting()


class DispatchEnsemble(Policy):
    """An immutable ensemble. Alone, it leaves tasks that cannot wait to `eft`.

    With `record`, a decision that starts its task carries its transition. An `overruled` ensemble
    answers as the rule, but still votes, so that the learner has transitions.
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
        self.actors = DispatchActors.of(architecture, weights)
        self.tally = Tally(architecture, weights, voting)
        self.records = record
        self.is_overruled = overruled

    def decide(self, context: PlacementContext) -> Decision:
        return EFT.decide(context)

    def for_waiting(self, rule: Policy, pool: Pool, now: float) -> Policy:
        return _OneCycle(self, rule, CycleScores(self.actors, pool, now))

    def for_warm_up(self) -> Policy:
        tying = copy(self)
        tying.tally = self.tally.always_tying()
        return tying


class _OneCycle(GuardedPolicy):
    """Once the order has failed, the rule answers for the rest of the cycle."""

    def __init__(self, ensemble: DispatchEnsemble, rule: Policy, scores: CycleScores) -> None:
        self.name = ensemble.name
        self.fallback = rule
        self._ensemble = ensemble
        self._scores = scores
        self._failure: Exception | None = None

    def sort_key(self, pool: Pool, workflow: Workflow, task: Task, now: float) -> float:
        if not (self._failure or self._ensemble.is_overruled):
            try:
                return self._scores.sort_key(workflow, task)
            except Exception as error:
                self._failure = error
        return self.fallback.sort_key(pool, workflow, task, now)

    def ask_model(self, context: PlacementContext) -> Decision:
        if self._failure:
            return self.fallback.decide(context)._replace(failure=self._failure)
        ensemble, ballot = self._ensemble, self._scores.ballot(context)
        votes, tie_break = ballot.costs.argmin(axis=1).tolist(), None
        leaders = [0] if ensemble.is_overruled else ensemble.tally.leaders(votes, ballot.scores)
        action = leaders[0]
        if len(leaders) > 1:
            number = context.pool.assignment_count
            action, tie_break = ensemble.tally.settle(
                leaders, ballot.options, ballot.system, ballot.field, number
            )
        is_recorded = ensemble.records and ballot.starts_now(action)
        transition = ballot.transition(action, votes) if is_recorded else None
        option = context.option(ballot.rows[action])
        if ensemble.is_overruled:
            return Decision(option, self.fallback.name, transition=transition)
        options = ballot.options
        picks = tuple([options[vote] for vote in votes])
        return Decision(option, self.name, ensemble.version, options, picks, tie_break, transition)
