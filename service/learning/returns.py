"""Rewards and returns for a run of consecutive transitions.

The last transition of a run has no future yet. It only lends its value to the one before it.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from service.models.profiles import UpdateSettings
from service.policies.arrays import Floats
from service.policies.features.transition import Transition

# In typical spans. One absurd workload must not wreck the critics.
_WORST_REWARD = -100.0


def rewards(run: Sequence[Transition], settings: UpdateSettings) -> list[float]:
    """For all but the last transition, in the pool's typical spans.

    The dense reward is minus the decision's delay to its workflow. The paper's sparse one is minus
    the flowtime of the workflows that finish before the next decision.
    """
    dense = settings.reward == "dense"
    seconds = [
        step.delay if dense else following.total_flowtime - step.total_flowtime
        for step, following in pairwise(run)
    ]
    return [max(-lost / step.typical_span, _WORST_REWARD) for lost, step in zip(seconds, run)]  # noqa: B905


def advantages(step_rewards: Sequence[float], values: Floats, settings: UpdateSettings) -> Floats:
    """Return minus V(s), by generalised advantage estimation. `values` has one more entry."""
    gamma, decay = settings.discount, settings.discount * settings.gae_lambda
    result = (step_rewards + gamma * values[1:] - values[:-1]).astype(np.float32)
    for step in reversed(range(len(result) - 1)):
        result[step] += decay * result[step + 1]
    return result
