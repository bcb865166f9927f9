"""What every learned policy shares: an answer always comes."""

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
    """`eft` answers when the model raises, and the decision carries the failure."""

    def decide(self, context: PlacementContext) -> Decision:
        try:
            # A non-finite score is caught where it counts, so NumPy need not warn of it.
            with np.errstate(all="ignore"):
                return self.ask_model(context)
        except Exception as error:
            return EFT.decide(context)._replace(failure=error)

    @abstractmethod
    def ask_model(self, context: PlacementContext) -> Decision: ...


def finite(scores: _Array) -> _Array:
    if not isfinite(sum(scores.ravel().tolist())):
        raise FloatingPointError("the model gave a score that is not finite")
    return scores
