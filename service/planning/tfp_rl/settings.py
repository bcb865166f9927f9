"""The settings of the planning networks, as their manifests record them."""

from typing import Literal

from pydantic import Field

from service.models.profiles import StrictSettings
from service.planning.request import NetworkName


class Architecture(StrictSettings):
    pointer_hidden: int = Field(260, ge=1)
    attention_hidden: int = Field(64, ge=1)
    # 0 leaves out the top-n selection and the outer LSTM, which is RL-NP.
    fusion_hidden: int = Field(300, ge=0)
    top_n: int = Field(5, ge=1)
    critic_hidden: int = Field(64, ge=1)


class Screening(StrictSettings):
    """Which pairs of ready task and machine the pointer reads. No weight depends on these."""

    ready_tasks: int = Field(3, ge=1)
    pairs: int = Field(10, ge=1)
    # Leave out a pair when another machine would run the same task no later and for no more.
    drop_dominated: bool = True


class Training(StrictSettings):
    updates: int = Field(1000, ge=0)
    # An update draws one workflow and this many preferences, and plays each several times.
    preferences: int = Field(2, ge=1)
    rollouts: int = Field(8, ge=2)
    fewest_tasks: int = Field(60, ge=1)
    most_tasks: int = Field(120, ge=1)
    # The rate of a layer with one input. It falls with the width, and to a tenth over the run.
    learning_rate: float = Field(0.04, gt=0)
    gae_lambda: float = Field(1.0, ge=0, le=1)
    entropy_weight: float = Field(0.01, ge=0)
    max_gradient_norm: float = Field(1.0, gt=0)
    # Whether an actor learns from both objectives, as the preference weighs them, or from its own.
    credit: Literal["shared", "own"] = "shared"
    validation_workflows: int = Field(12, ge=1)


class PlannerProfile(StrictSettings):
    architecture: Architecture = Architecture()
    screening: Screening = Screening()
    training: Training = Training()


PLANNER_PROFILES: dict[NetworkName, PlannerProfile] = {
    "tfp-rl": PlannerProfile(),
    "rl-np": PlannerProfile(architecture=Architecture(fusion_hidden=0)),
}
