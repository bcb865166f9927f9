"""What is recorded beside each version's weights."""

from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

FORMAT_VERSION = 1


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    kind: str
    feature_version: int
    settings: dict[str, Any]
    seed: int
    command: str
    scores: dict[str, float] = {}
    # The version that the online learner made it from.
    learned_from: int | None = None
    # The store fills in the rest.
    version: int = 0
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))
    weights_sha256: str = ""
