"""The small, cheap policy that the actors first imitate. It reads no graph.

It charges each candidate for seven amounts of time, and takes the cheapest. A network with one
hidden layer gives the logarithm of each amount's rate. There is one such network for quiet pools
and one for busy ones: in a single search, the large gains under load hide the small ones.
"""

from collections.abc import Mapping
from math import log1p
from typing import NamedTuple

import numpy as np

from service.core.placement import PlacementContext
from service.policies.arrays import Floats
from service.policies.base import Decision
from service.policies.compiled import compiled
from service.policies.features.candidate_features import NAMES
from service.policies.features.situation import Situation
from service.policies.guarded import GuardedPolicy, finite

# Each amount, and its rate before any search.
_FIRST_RATES = {
    "lookahead_delay": 1.0,
    "lateness": 0.15,
    "run_time": 0.3,
    "wait": 0.05,
    "crowding": 0.05,
    "lead": 0.05,
    "delay": 0.05,
}
_CHARGED = tuple(NAMES.index(name) for name in _FIRST_RATES)
_HIDDEN = 16
# A pool is quiet below this recent load.
QUIET_LOAD = 0.25
_LOAD, _QUIET_FEATURE = NAMES.index("recent_load"), log1p(QUIET_LOAD)


class Rates(NamedTuple):
    """The network that gives each amount's rate."""

    # From the standardised features and a constant, to the hidden units and then the log rates.
    inputs: Floats
    # From the hidden units to the log rates.
    hidden: Floats
    mean: Floats
    spread: Floats

    @classmethod
    def untrained(cls, samples: Floats, rng: np.random.Generator) -> "Rates":
        """Return rates that weigh delay most, and charge more for time on faster machines."""
        mean, spread = samples.mean(axis=0), samples.std(axis=0) + np.float32(0.05)
        inputs = np.zeros((len(NAMES) + 1, _HIDDEN + len(_CHARGED)), np.float32)
        inputs[:-1, :_HIDDEN] = rng.normal(0, len(NAMES) ** -0.5, (len(NAMES), _HIDDEN))
        inputs[-1, _HIDDEN:] = np.log(list(_FIRST_RATES.values()))
        slowness, run_time = NAMES.index("slowness"), _HIDDEN + list(_FIRST_RATES).index("run_time")
        inputs[slowness, run_time] = -2 * spread[slowness]
        inputs[-1, run_time] -= 2 * mean[slowness]
        return cls(inputs, np.zeros((_HIDDEN, len(_CHARGED)), np.float32), mean, spread)

    @classmethod
    def from_weights(cls, weights: Mapping[str, Floats], prefix: str = "") -> "Rates":
        found = cls(*(np.array(weights[prefix + name], np.float32) for name in cls._fields))
        features, charges = len(NAMES), len(_CHARGED)
        shapes = [(features + 1, _HIDDEN + charges), (_HIDDEN, charges), (features,), (features,)]
        if [array.shape for array in found] != shapes:
            raise ValueError("the teacher's weights have the wrong shapes")
        return found

    @property
    def size(self) -> int:
        return self.inputs.size + self.hidden.size

    def shifted(self, step: Floats) -> "Rates":
        first, second = np.split(step.astype(np.float32), [self.inputs.size])
        return self._replace(
            inputs=self.inputs + first.reshape(self.inputs.shape),
            hidden=self.hidden + second.reshape(self.hidden.shape),
        )


class TeacherWeights(NamedTuple):
    quiet: Rates
    busy: Rates

    @classmethod
    def from_weights(cls, weights: Mapping[str, Floats]) -> "TeacherWeights":
        """Read the teacher from the weights of an ensemble, which include it."""
        return cls(*(Rates.from_weights(weights, f"teacher.{regime}.") for regime in cls._fields))

    def named(self) -> dict[str, Floats]:
        return {
            f"teacher.{regime}.{name}": array
            for regime, rates in self._asdict().items()
            for name, array in rates._asdict().items()
        }


@compiled
def teacher_costs(teacher: TeacherWeights, features: Floats) -> Floats:
    """Return each candidate's cost, from the features of one decision."""
    weights = teacher.quiet if features[0, _LOAD] < _QUIET_FEATURE else teacher.busy
    inputs, hidden = weights.inputs, weights.hidden
    costs = np.zeros(len(features), np.float32)
    sums = np.empty(inputs.shape[1], np.float32)
    # Most features are the same as the previous candidate's, so only the changes are added.
    previous, log_rates = weights.mean.copy(), np.empty(len(_CHARGED), np.float32)
    for unit in range(len(sums)):
        sums[unit] = inputs[-1, unit]
    for candidate in range(len(features)):
        for feature in range(len(previous)):
            if features[candidate, feature] != previous[feature]:
                step = (features[candidate, feature] - previous[feature]) / weights.spread[feature]
                previous[feature] = features[candidate, feature]
                for unit in range(len(sums)):
                    sums[unit] += step * inputs[feature, unit]
        for charge in range(len(_CHARGED)):
            log_rates[charge] = sums[_HIDDEN + charge]
        for unit in range(_HIDDEN):
            active = max(sums[unit], np.float32(0))
            for charge in range(len(_CHARGED)):
                log_rates[charge] += active * hidden[unit, charge]
        for charge, feature in enumerate(_CHARGED):
            if features[candidate, feature] > 0:
                rate = np.exp(min(log_rates[charge], np.float32(60)))
                costs[candidate] += rate * np.expm1(features[candidate, feature])
    return costs


class Teacher(GuardedPolicy):
    name = "teacher"

    def __init__(self, weights: TeacherWeights, version: int = 0) -> None:
        self.weights = weights
        self.version = version

    def ask_model(self, context: PlacementContext) -> Decision:
        situation = Situation(context)
        cheapest = finite(teacher_costs(self.weights, situation.candidate_features())).argmin()
        return Decision(situation.candidates[cheapest], self.name, self.version)
