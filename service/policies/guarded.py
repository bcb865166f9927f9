"""The base of every learned policy, which falls back to a rule if its model fails."""

from abc import abstractmethod
from math import isfinite
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from service.core.placement import PlacementContext
from service.policies.base import Decision, Policy
from service.policies.rules import EFT

_Array = TypeVar("_Array", bound=NDArray[Any])


class GuardedPolicy(Policy):
    """The fallback answers when the model raises, and the decision carries the failure."""

    fallback: Policy = EFT

    def decide(self, context: PlacementContext) -> Decision:
        try:
            # `finite` checks the final scores, so NumPy need not warn on the way.
            with np.errstate(all="ignore"):
                return self.ask_model(context)
        except Exception as error:
            return self.fallback.decide(context)._replace(failure=error)

    @abstractmethod
    def ask_model(self, context: PlacementContext) -> Decision: ...


def finite(scores: _Array) -> _Array:
    """Return the scores, or raise if any is NaN or infinite."""
    if not isfinite(sum(scores.ravel().tolist())):
        raise FloatingPointError("the model gave a score that is not finite")
    return scores
