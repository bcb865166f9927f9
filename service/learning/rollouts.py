"""Actors without their critics in the simulator, to gather experience or to be scored."""

from collections.abc import Mapping, Sequence
from statistics import geometric_mean

import numpy as np

from service.core.placement import PlacementContext
from service.policies.architecture import Architecture
from service.policies.arrays import Floats, softmax
from service.policies.base import Decision, Policy
from service.policies.baselines.teacher import TeacherWeights, teacher_costs
from service.policies.ensemble.policy import transition_of
from service.policies.ensemble.stacked import StackedActors
from service.policies.features.feature_sets import FEATURE_SETS
from service.policies.features.graphs import TaskField, system_graph, task_field
from service.policies.features.situation import Situation
from service.policies.features.transition import Transition
from service.policies.rules import EFT
from service.simulation.in_process import simulate
from service.simulation.scenario import Scenario


class BareActors(Policy):
    """Takes the candidate with the best summed score."""

    name = "actor"

    def __init__(self, architecture: Architecture, actors: Sequence[Mapping[str, Floats]]) -> None:
        self.features = FEATURE_SETS[architecture.features]
        self._actors = StackedActors(
            architecture.model_copy(update={"members": len(actors)}),
            {
                f"actors.{number}.{name}": array
                for number, weights in enumerate(actors)
                for name, array in weights.items()
            },
        )

    def decide(self, context: PlacementContext) -> Decision:
        situation = Situation(context)
        field = task_field(situation, self.features)
        action = self.choose(situation, field, self._actors.scores(field))
        return Decision(situation.candidates[action], self.name)

    def choose(self, situation: Situation, field: TaskField, scores: Floats) -> int:
        return int(scores.sum(axis=0).argmax())


class Explorer(BareActors):
    """Samples from the mean of the actors' policies, and keeps the transitions."""

    def __init__(
        self,
        architecture: Architecture,
        actors: Sequence[Mapping[str, Floats]],
        rng: np.random.Generator,
        temperature: float = 1.0,
    ) -> None:
        super().__init__(architecture, actors)
        self._rng = rng
        self._temperature = temperature
        self.transitions: list[Transition] = []
        # For each transition, each actor's probability of its action.
        self.chances: list[Floats] = []

    def choose(self, situation: Situation, field: TaskField, scores: Floats) -> int:
        chances = softmax(scores / self._temperature)
        running_total = chances.sum(axis=0).cumsum(dtype=float)
        action = int(running_total.searchsorted(self._rng.random() * running_total[-1], "right"))
        self.chances.append(chances[:, action])
        system = system_graph(situation, self.features)
        self.transitions.append(
            transition_of(situation, self.features, field, system, action, [action])
        )
        return action


class Pupil(BareActors):
    """Keeps the teacher's costs in the states that the actor itself gets into."""

    def __init__(
        self,
        architecture: Architecture,
        actors: Sequence[Mapping[str, Floats]],
        teacher: TeacherWeights | None,
    ) -> None:
        super().__init__(architecture, actors)
        self._teacher = teacher
        self.fields: list[TaskField] = []
        self.costs: list[Floats] = []
        # How much each decision can matter: its unit of time over the pool's.
        self.stakes: list[float] = []

    def choose(self, situation: Situation, field: TaskField, scores: Floats) -> int:
        if self._teacher is None:
            # Lateness is all that `eft` minds. The constant leaves near-ties open.
            costs = np.expm1(-field.prior) + np.float32(0.5)
        else:
            costs = teacher_costs(self._teacher, situation.candidate_features())
        self.fields.append(field)
        self.costs.append(costs)
        self.stakes.append(situation.unit / situation.pool.typical_span)
        return super().choose(situation, field, scores)


def flowtime_over_eft(policy: Policy, scenarios: Sequence[Scenario]) -> float:
    """The geometric mean over the scenarios."""
    tiny = 1e-30  # Workflows without any work have no flowtime under any policy.
    return geometric_mean(
        (simulate(scenario, policy).mean_flowtime + tiny)
        / (simulate(scenario, EFT).mean_flowtime + tiny)
        for scenario in scenarios
    )
