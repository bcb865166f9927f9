"""The small, cheap policy that the actors first imitate, and the search that trains it.

The teacher charges each candidate for five amounts of time, and takes the cheapest. The rate for
each amount is log-linear in the candidate's features. Evolution strategies find those rates.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from service.core.placement import Choice
from service.policies.arrays import Floats
from service.policies.base import Decision, Policy
from service.policies.candidate_features import NAMES, candidate_features
from service.policies.rules import EFT
from service.policies.situation import Situation
from service.simulation.in_process import simulate
from service.simulation.scenario import Scenario

_CHARGED = [
    NAMES.index(name) for name in ("lookahead_delay", "lateness", "run_time", "wait", "crowding")
]
_SLOWNESS = NAMES.index("slowness")
_PERTURBATION = 0.12
# A difference in log flowtime beyond about this counts no more, so overload cannot dominate.
_DECISIVE_DIFFERENCE = 0.03


@dataclass(frozen=True)
class Teacher(Policy):
    """`rates` has a row for each standardised feature, then a row of constants."""

    rates: Floats
    mean: Floats
    spread: Floats
    name = "teacher"

    @classmethod
    def untrained(cls, scenarios: list[Scenario]) -> "Teacher":
        """Minds delay most, and charges more for time on faster machines."""
        sampler = _FeatureSampler()
        for scenario in scenarios:
            simulate(scenario, sampler)
        rows = np.concatenate(sampler.rows)
        mean, spread = rows.mean(axis=0), rows.std(axis=0) + np.float32(0.05)
        rates = np.zeros((len(NAMES) + 1, len(_CHARGED)), np.float32)
        rates[-1] = np.log([1.0, 0.15, 0.3, 0.05, 0.05])
        rates[_SLOWNESS, 2] = -2 * spread[_SLOWNESS]
        rates[-1, 2] -= 2 * mean[_SLOWNESS]
        return cls(rates, mean, spread)

    def costs(self, features: Floats) -> Floats:
        """Each candidate's cost above the cheapest, in units of delay."""
        log_rates = (features - self.mean) / self.spread @ self.rates[:-1] + self.rates[-1]
        rates = np.exp(np.minimum(log_rates - log_rates[:, 0].mean(), 20))
        costs: Floats = (np.expm1(features[:, _CHARGED]) * rates).sum(axis=1)
        costs -= costs.min()
        return costs

    def decide(self, choice: Choice) -> Decision:
        situation = Situation(choice)
        cheapest = int(self.costs(candidate_features(situation)).argmin())
        return Decision(situation.candidates[cheapest].option, self.name)

    def shifted(self, step: Floats) -> "Teacher":
        return Teacher(self.rates + step, self.mean, self.spread)


def probe(
    teacher: Teacher,
    draw_scenario: Callable[[np.random.Generator, int], Scenario],
    decisions: int,
    rng: np.random.Generator,
) -> Floats:
    """Try both signs of one perturbation on the same stream. Return it, signed by the winner."""
    scenario = draw_scenario(rng, decisions)
    direction = rng.standard_normal(teacher.rates.shape, np.float32)
    plus, minus = (
        simulate(scenario, teacher.shifted(sign * _PERTURBATION * direction)).mean_flowtime
        for sign in (1, -1)
    )
    gain = 2 * (minus - plus) / (minus + plus) if minus != plus else 0.0
    return direction * float(np.tanh(gain / _DECISIVE_DIFFERENCE))


class _FeatureSampler(Policy):
    name = "eft"

    def __init__(self) -> None:
        self.rows: list[Floats] = []

    def decide(self, choice: Choice) -> Decision:
        self.rows.append(candidate_features(Situation(choice)))
        return EFT.decide(choice)
