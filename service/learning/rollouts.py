"""Policies that run actors without their critics, to gather training data or to be scored."""

from collections.abc import Sequence

import numpy as np
from torch import nn

from service.core.placement import PlacementContext
from service.core.pool import Pool
from service.core.task import Task
from service.core.workflow import Workflow
from service.policies.architecture import Architecture
from service.policies.arrays import Floats, softmax
from service.policies.base import Decision, Policy
from service.policies.baselines.teacher import TeacherWeights, teacher_costs
from service.policies.ensemble.dispatch_actors import DispatchActors
from service.policies.ensemble.dispatch_scores import CycleScores
from service.policies.ensemble.networks import weights_of
from service.policies.ensemble.policy import transition_of
from service.policies.ensemble.stacked import StackedActors
from service.policies.features.feature_sets import FEATURE_SETS
from service.policies.features.graphs import TaskField, system_graph, task_field
from service.policies.features.situation import Situation
from service.policies.features.transition import Transition


class GreedyActors(Policy):
    """Takes the candidate with the best summed score."""

    name = "actor"

    def __init__(self, architecture: Architecture, actors: Sequence[nn.Module]) -> None:
        self.features = FEATURE_SETS[architecture.features]
        self._actors = StackedActors(
            architecture.model_copy(update={"members": len(actors)}),
            weights_of(nn.ModuleDict({"actors": nn.ModuleList(actors)})),
        )

    def decide(self, context: PlacementContext) -> Decision:
        situation = Situation(context)
        field = task_field(situation, self.features)
        action = self.choose(situation, field, self._actors.scores(field))
        return Decision(situation.candidates[action], self.name)

    def choose(self, situation: Situation, field: TaskField, scores: Floats) -> int:
        return int(scores.sum(axis=0).argmax())


class SamplingActors(GreedyActors):
    """Samples from the mean of the actors' policies, and keeps the transitions."""

    def __init__(
        self,
        architecture: Architecture,
        actors: Sequence[nn.Module],
        rng: np.random.Generator,
        temperature: float = 1.0,
    ) -> None:
        super().__init__(architecture, actors)
        self._rng = rng
        self._temperature = temperature
        self.transitions: list[Transition] = []
        # For each transition, each actor's probability of its action.
        self.probabilities: list[Floats] = []

    def choose(self, situation: Situation, field: TaskField, scores: Floats) -> int:
        pi = softmax(scores / self._temperature)
        action = _sampled(pi, self._rng)
        self.probabilities.append(pi[:, action])
        system = system_graph(situation, self.features)
        self.transitions.append(
            transition_of(situation, self.features, field, system, action, [action])
        )
        return action


class StudentActor(GreedyActors):
    """Decides for itself, and records the teacher's costs in the states that it reaches."""

    def __init__(
        self, architecture: Architecture, actor: nn.Module, teacher: TeacherWeights | None
    ) -> None:
        super().__init__(architecture, [actor])
        self._teacher = teacher
        self.fields: list[TaskField] = []
        self.costs: list[Floats] = []
        # How much each decision can matter: its unit of time over the pool's.
        self.stakes: list[float] = []

    def choose(self, situation: Situation, field: TaskField, scores: Floats) -> int:
        if self._teacher is None:
            # `eft` counts only lateness. The constant keeps near-ties from looking decisive.
            costs = np.expm1(-field.prior) + np.float32(0.5)
        else:
            costs = teacher_costs(self._teacher, situation.candidate_features())
        self.fields.append(field)
        self.costs.append(costs)
        self.stakes.append(situation.unit / situation.pool.typical_span)
        return super().choose(situation, field, scores)


class SamplingDispatcher(Policy):
    """Samples machines from one dispatching actor, and keeps every transition, waits included."""

    name = "actor"

    def __init__(
        self, architecture: Architecture, actor: nn.Module, rng: np.random.Generator
    ) -> None:
        self._actor = DispatchActors.of_one(architecture, weights_of(actor))
        self._rng = rng
        self.transitions: list[Transition] = []

    def for_waiting(self, rule: Policy, pool: Pool, now: float) -> Policy:
        self._scores = CycleScores(self._actor, pool, now)
        return self

    def sort_key(self, pool: Pool, workflow: Workflow, task: Task, now: float) -> float:
        return self._scores.sort_key(workflow, task)

    def decide(self, context: PlacementContext) -> Decision:
        ballot = self._scores.ballot(context)
        action = _sampled(softmax(ballot.scores()), self._rng)
        self.transitions.append(ballot.transition(action, [action]))
        return Decision(ballot.options[action], self.name)


def _sampled(pi: Floats, rng: np.random.Generator) -> int:
    """Draw an action from the mean of the actors' policies."""
    running_total = pi.sum(axis=0).cumsum(dtype=float)
    return int(running_total.searchsorted(rng.random() * running_total[-1], "right"))
