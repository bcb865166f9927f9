"""One actor alone in the simulator, to gather experience or to be scored."""

from collections.abc import Sequence
from statistics import geometric_mean

import numpy as np

from service.core.placement import Choice
from service.learning.teacher import Teacher
from service.policies.architecture import Architecture
from service.policies.arrays import Floats
from service.policies.base import Decision, Policy
from service.policies.candidate_features import candidate_features
from service.policies.ensemble import transition_of
from service.policies.feature_sets import FEATURE_SETS
from service.policies.graphs import TaskField, system_graph, task_field
from service.policies.rules import EFT
from service.policies.situation import Situation
from service.policies.stacked import StackedActors
from service.policies.transition import Transition
from service.simulation.in_process import simulate
from service.simulation.scenario import Scenario


class SoloActor(Policy):
    """Takes the actor's best-scored candidate."""

    name = "actor"

    def __init__(self, architecture: Architecture, weights: dict[str, Floats]) -> None:
        self.features = FEATURE_SETS[architecture.features]
        self._actor = StackedActors(
            architecture.model_copy(update={"members": 1}),
            {f"actors.0.{name}": array for name, array in weights.items()},
        )

    def decide(self, choice: Choice) -> Decision:
        situation = Situation(choice)
        field = task_field(situation, self.features)
        action = self.choose(situation, field, self._actor.scores(field)[0])
        return Decision(situation.candidates[action].option, self.name)

    def choose(self, situation: Situation, field: TaskField, scores: Floats) -> int:
        return int(scores.argmax())


class Explorer(SoloActor):
    """Samples from the actor, and keeps the transitions."""

    def __init__(
        self, architecture: Architecture, weights: dict[str, Floats], rng: np.random.Generator
    ) -> None:
        super().__init__(architecture, weights)
        self._rng = rng
        self.transitions: list[Transition] = []

    def choose(self, situation: Situation, field: TaskField, scores: Floats) -> int:
        action = int((scores + self._rng.gumbel(size=len(scores))).argmax())
        system = system_graph(situation, self.features)
        self.transitions.append(
            transition_of(situation, self.features, field, system, action, [action])
        )
        return action


class Pupil(SoloActor):
    """Keeps the teacher's costs in the states that the actor itself gets into."""

    def __init__(
        self, architecture: Architecture, weights: dict[str, Floats], teacher: Teacher | None
    ) -> None:
        super().__init__(architecture, weights)
        self._teacher = teacher
        self.fields: list[TaskField] = []
        self.costs: list[Floats] = []
        # How much each decision can matter: its unit of time over the pool's.
        self.stakes: list[float] = []

    def choose(self, situation: Situation, field: TaskField, scores: Floats) -> int:
        if self._teacher is None:
            costs = np.expm1(-field.prior)  # Lateness, which is all that `eft` minds.
        else:
            reusable = self.features.name == "default"
            costs = self._teacher.costs(
                field.candidates if reusable else candidate_features(situation)
            )
        self.fields.append(field)
        self.costs.append(costs)
        self.stakes.append(situation.unit / situation.pool.typical_span)
        return int(scores.argmax())


def flowtime_over_eft(policy: Policy, scenarios: Sequence[Scenario]) -> float:
    """The geometric mean over the scenarios."""
    tiny = 1e-30  # Workflows without any work have no flowtime under any policy.
    return geometric_mean(
        (simulate(scenario, policy).mean_flowtime + tiny)
        / (simulate(scenario, EFT).mean_flowtime + tiny)
        for scenario in scenarios
    )
