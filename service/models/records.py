"""The records beside a pool's models: the learner's progress, and the operator's orders."""

from datetime import UTC, datetime
from typing import ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from service.policies.architecture import PartName

RECORD_FORMAT = 1

# A candidate that is discarded was clearly worse, so learning starts again from the incumbent.
Outcome = Literal["promoted", "refused", "discarded"]


class Verdict(BaseModel):
    """Each ratio is of mean flowtimes on the same streams."""

    model_config = ConfigDict(frozen=True)

    time: datetime = Field(default_factory=lambda: datetime.now(UTC))
    outcome: Outcome
    incumbent: int = Field(description="The version that the candidate was judged against.")
    candidate_over_incumbent: float
    candidate_over_eft: float
    incumbent_over_eft: float
    incumbent_loses_to_eft: bool
    streams: int
    decisions: int = Field(description="In the streams, for each policy.")
    part: PartName = Field("assign", description="Which of the model's two ensembles was judged.")
    candidate_over_rule: float | None = Field(None, description="Only for the part `dispatch`.")
    incumbent_over_rule: float | None = None
    incumbent_loses_to_rule: bool = False
    candidate_tail: float | None = Field(
        None, description="The slowest tenth's flowtime, over the worse of incumbent and fallback."
    )

    def ratios(self) -> dict[str, float]:
        return {name: value for name, value in self if isinstance(value, float)}


class Record(BaseModel):
    file_name: ClassVar[str]
    format_version: int = RECORD_FORMAT


class Progress(Record):
    """How far the learner has got."""

    file_name = "learner.json"

    # `cursor` is the number of the last transition learned from, in the store with this id.
    store_id: str = ""
    cursor: int = 0
    windows: int = 0
    live_decisions: int = 0
    replayed_decisions: int = 0
    dropped_gradients: int = 0
    # Steps that raised, or gave weights that are not finite.
    failures: int = 0
    last_window: dict[str, float] = {}
    last_replay: dict[str, float] = {}
    verdict_counts: dict[Outcome, int] = {}
    # The latest ones, oldest first.
    verdicts: list[Verdict] = []
    # The checksum of the `assign` weights that lost to `eft`, and have not beaten it since. And the
    # same for the `dispatch` weights and the rule.
    overruled_weights: str | None = None
    overruled_dispatch_weights: str | None = None

    def overruled(self, part: PartName) -> str | None:
        return self.overruled_dispatch_weights if part == "dispatch" else self.overruled_weights

    def set_overruled(self, part: PartName, checksum: str | None) -> None:
        if part == "dispatch":
            self.overruled_dispatch_weights = checksum
        else:
            self.overruled_weights = checksum

    def cursor_in(self, store_id: str) -> int:
        return self.cursor if store_id == self.store_id else 0


class Orders(Record):
    """An operator's pin and rollbacks."""

    file_name = "orders.json"

    pinned: int | None = None
    withdrawn: list[int] = []
