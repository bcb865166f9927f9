"""The service's settings. The command line fills them from flags and `RAISE_` variables."""

from pathlib import Path
from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict, Field

EnsemblePolicy = Literal["raise", "raise-paper", "goodrl"]
PolicyName = Literal[
    EnsemblePolicy, "teacher", "gphh", "erl-dws", "eft", "eft-ranked", "heft", "peft", "est"
]
# These have versions for each pool, and can learn online.
ENSEMBLE_POLICIES: tuple[str, ...] = get_args(EnsemblePolicy)
POLICY_NAMES: tuple[str, ...] = get_args(PolicyName)
LearnerMode = Literal["process", "thread", "external", "off"]
LogFormat = Literal["text", "json"]

DEFAULT_POOL = "default"
DEFAULT_DATA_DIR = Path("raise-data")
DEFAULT_ABANDON_AFTER = 86_400
DEFAULT_LEARNER_CPU = 0.5
DEFAULT_LEARNER_TIMEOUT = 1800
DEFAULT_MAX_UNFINISHED_TASKS = 1_000_000
DEFAULT_SNAPSHOT_KIB = 4096
MIN_LEARNER_CPU = 0.01
MIN_WINDOW = 2


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    data_dir: Path = DEFAULT_DATA_DIR
    redis_url: str | None = Field(None, repr=False)
    policy: PolicyName = "raise"
    # Where a pool starts from. None is the shipped model.
    model: Path | None = None
    # To the model's settings, each as GROUP.NAME=VALUE.
    changes: tuple[str, ...] = ()
    learner: LearnerMode = "process"
    # The share of one core that the learner may use.
    learner_cpu: float = Field(DEFAULT_LEARNER_CPU, ge=MIN_LEARNER_CPU, le=1)
    # None is the model's own window.
    window: int | None = Field(None, ge=MIN_WINDOW)
    # Seconds of silence, beyond its expected finishes, after which a workflow is dropped.
    abandon_after: float = Field(DEFAULT_ABANDON_AFTER, gt=0)
    # Seconds without a sign of life, after which the learner is started again.
    learner_timeout: float = Field(DEFAULT_LEARNER_TIMEOUT, gt=0)
    # In one pool. Each takes about 1.7 kB.
    max_unfinished_tasks: int = Field(DEFAULT_MAX_UNFINISHED_TASKS, ge=1)
    # Bytes of journal between a pool's snapshots.
    snapshot_every: int = Field(DEFAULT_SNAPSHOT_KIB * 1024, gt=0)
    # Where other replicas send the callers of this one's pools.
    advertise_url: str = "http://127.0.0.1:8000"
    api_keys: tuple[str, ...] = Field((), repr=False)
    read_keys: tuple[str, ...] = Field((), repr=False)
    log_format: LogFormat = "text"

    @property
    def all_changes(self) -> tuple[str, ...]:
        return (*self.changes, f"update.window={self.window}") if self.window else self.changes
