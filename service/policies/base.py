"""The one interface that the server, the simulator and the trainer ask for decisions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

from service.core.placement import Option, PlacementContext

if TYPE_CHECKING:
    from service.policies.features.transition import Transition


class TieBreak(NamedTuple):
    critics: str
    mean_ranks: dict[Option, float]


class Decision(NamedTuple):
    option: Option
    policy: str
    model_version: int | None = None
    # The options that the actors scored, and each actor's pick.
    scored: tuple[Option, ...] = ()
    votes: tuple[Option, ...] = ()
    tie_break: TieBreak | None = None
    transition: Transition | None = None
    # What went wrong, when a rule answered in a model's place.
    failure: Exception | None = None


class Policy(ABC):
    name: str
    # Of its model. A rule has none.
    version: int | None = None
    # Whether the simulator hands it the tasks that became ready together most urgent first.
    ranked = False

    @abstractmethod
    def decide(self, context: PlacementContext) -> Decision:
        """Pick one of the options, and leave the pool as it is."""
