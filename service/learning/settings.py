"""The settings of learning, and the two named profiles."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from service.policies.architecture import Architecture

ProfileName = Literal["default", "paper"]


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class UpdateSettings(_Settings):
    """Algorithm 1's settings. Table 8's symbols are in the comments."""

    reward: Literal["dense", "sparse"] = "dense"
    window: int = Field(2048, ge=2)  # T_w
    critic_warmup_windows: int = Field(2, ge=0)  # T_cw
    # U_a, as a share of the window, so that it follows a change of the window.
    update_threshold: float = Field(0.25, ge=0, le=1)
    minibatch: int = Field(256, ge=1)
    actor_epochs: int = Field(2, ge=1)
    critic_epochs: int = Field(2, ge=1)
    clip: float = Field(0.2, gt=0)  # epsilon
    discount: float = Field(0.99, gt=0, le=1)  # gamma
    # 1 gives Monte Carlo returns, bootstrapped only at the window's end.
    gae_lambda: float = Field(0.9, ge=0, le=1)
    actor_learning_rate: float = Field(1e-5, gt=0)
    critic_learning_rate: float = Field(3e-4, gt=0)
    polyak: float = Field(0.005, gt=0, le=1)  # tau
    # tau_0. Where it is None, pre-training sets it from its own gradients.
    max_gradient_norm: float | None = Field(None, gt=0)


class TrainingSettings(_Settings):
    """Pre-training: the teacher's search, then for each member imitation and PPO."""

    # With 0 generations there is no search, and the actors imitate `eft`.
    teacher_generations: int = Field(160, ge=0)
    teacher_probes: int = Field(24, ge=1)
    teacher_step: float = Field(0.3, gt=0)
    imitation_rounds: int = Field(30, ge=1)
    imitation_learning_rate: float = Field(3e-3, gt=0)
    ppo_rounds: int = Field(24, ge=0)
    ppo_learning_rate: float = Field(4e-5, gt=0)
    # A round draws this many scenarios of about this many decisions.
    scenarios_per_round: int = Field(8, ge=1)
    scenario_decisions: int = Field(1000, ge=1)
    validation_scenarios: int = Field(32, ge=1)
    ppo_rounds_per_validation: int = Field(6, ge=1)


class Profile(_Settings):
    """Everything that a model's manifest records under `settings`."""

    architecture: Architecture = Architecture()
    update: UpdateSettings = UpdateSettings()
    training: TrainingSettings = TrainingSettings()


PROFILES: dict[ProfileName, Profile] = {
    "default": Profile(),
    "paper": Profile(
        architecture=Architecture(
            features="paper", prior_weight=0, actor_hidden=128, critic_hidden=128
        ),
        update=UpdateSettings(
            reward="sparse",
            critic_warmup_windows=50,
            minibatch=64,
            actor_epochs=4,
            critic_epochs=16,
            gae_lambda=1,
            actor_learning_rate=5e-5,
            critic_learning_rate=1e-4,
            max_gradient_norm=0.075,
        ),
        training=TrainingSettings(
            teacher_generations=0, imitation_learning_rate=1e-3, ppo_learning_rate=5e-5
        ),
    ),
}
