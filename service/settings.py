"""The service's settings. The command line fills them from flags and `RAISE_` variables."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

PolicyName = Literal["raise", "eft", "eft-ranked", "heft", "peft", "est"]
LearnerMode = Literal["process", "thread", "external", "off"]

DEFAULT_DATA_DIR = Path("raise-data")
DEFAULT_ABANDON_AFTER = 86_400
MIN_WINDOW = 2
LOG_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    data_dir: Path = DEFAULT_DATA_DIR
    redis_url: str | None = Field(None, repr=False)
    policy: PolicyName = "raise"
    # Where a pool starts from. None is the shipped model.
    model: Path | None = None
    learner: LearnerMode = "process"
    # None is the model's own window.
    window: int | None = Field(None, ge=MIN_WINDOW)
    # Seconds of silence, beyond its expected finishes, after which a workflow is dropped.
    abandon_after: float = Field(DEFAULT_ABANDON_AFTER, gt=0)
    api_key: str | None = Field(None, min_length=1, repr=False)
