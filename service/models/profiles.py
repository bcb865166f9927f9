"""The settings of learning, and the named profiles."""

from collections.abc import Iterable
from operator import not_
from typing import Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from service.core.errors import InvalidInputError
from service.policies.architecture import Architecture, PartName, Voting

ProfileName = Literal["default", "dispatch", "paper", "goodrl", "gphh", "erl-dws"]


class StrictSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class UpdateSettings(StrictSettings):
    """Algorithm 1's settings. Table 8's symbols are in the comments."""

    reward: Literal["dense", "sparse"] = "dense"
    window: int = Field(2048, ge=2)  # T_w
    critic_warmup_windows: int = Field(2, ge=0)  # T_cw
    # U_a, as a share of the window, so that it follows a change of the window.
    update_threshold: float = Field(0.25, ge=0, le=1)
    minibatch: int = Field(256, ge=1)
    actor_epochs: int = Field(1, ge=1)
    critic_epochs: int = Field(1, ge=1)
    clip: float = Field(0.2, gt=0)  # epsilon
    discount: float = Field(0.99, gt=0, le=1)  # gamma
    # 1 gives Monte Carlo returns, bootstrapped only at the window's end.
    gae_lambda: float = Field(0.9, ge=0, le=1)
    actor_learning_rate: float = Field(1e-5, gt=0)
    critic_learning_rate: float = Field(3e-4, gt=0)
    polyak: float = Field(0.005, gt=0, le=1)  # tau
    # Without these, every actor learns from every step, and takes every finite gradient.
    decision_aligned: bool = True
    gradient_control: bool = True
    # tau_0. Where it is None, pre-training sets it from its own gradients.
    max_gradient_norm: float | None = Field(None, gt=0)


class ReplaySettings(StrictSettings):
    """Learning from the pool's recent work in the simulator, with sampled actions."""

    # After each live window, and as large as one. With 0, neither part has replays.
    windows: int = Field(8, ge=0)
    actor_epochs: int = Field(2, ge=1)
    # It starts here, and is then steered so that a window moves the policy by about `target_kl`.
    actor_learning_rate: float = Field(1e-3, gt=0)
    target_kl: float = Field(0.008, gt=0)
    # Scores are flattened until sampling from them has this entropy.
    least_entropy: float = Field(0.35, ge=0)
    critic_learning_rate: float = Field(2e-3, gt=0)
    # The part `dispatch` has generations of evolution strategies instead, with this first step.
    generations: int = Field(0, ge=0, exclude_if=not_)
    search_step: float = Field(0.0, ge=0, exclude_if=not_)


class GateSettings(StrictSettings):
    """Without the gate, each round's weights are served at once, and no rule takes over."""

    enabled: bool = True
    # A verdict waits for this many workflows that came after all that the candidate learned from.
    fewest_workflows: int = Field(24, ge=1)
    stream_decisions: int = Field(2000, ge=1)
    # Streams are added, the fewest at a time, while a candidate is ahead but not clearly so.
    fewest_streams: int = Field(6, ge=2)
    most_streams: int = Field(18, ge=2)
    # How sure a clear difference is, in deviations of a normal distribution.
    margin: float = Field(2.0, ge=0)


class TrainingSettings(StrictSettings):
    """Pre-training: the teacher's search, then for each member imitation and PPO."""

    # With 0 generations there is no teacher, and the actors imitate `eft`.
    teacher_generations: int = Field(800, ge=0)
    teacher_streams: int = Field(12, ge=1)
    teacher_decisions: int = Field(1500, ge=1)
    teacher_step: float = Field(0.05, gt=0)
    # For the part `dispatch`: the teacher's search goes on with weight decay, and then, in place of
    # imitation, each member searches on from there.
    refining_generations: int = Field(0, ge=0, exclude_if=not_)
    member_generations: int = Field(0, ge=0, exclude_if=not_)
    # An actor's MLP first learns alone, from this many of the teacher's own streams.
    priming_streams: int = Field(400, ge=1)
    priming_steps: int = Field(12_000, ge=0)
    imitation_rounds: int = Field(4, ge=1)
    imitation_learning_rate: float = Field(2e-4, gt=0)
    ppo_rounds: int = Field(4, ge=0)
    ppo_learning_rate: float = Field(2e-5, gt=0)
    # A round draws this many scenarios of about this many decisions, and learns from them twice.
    scenarios_per_round: int = Field(10, ge=1)
    scenario_decisions: int = Field(1000, ge=1)
    validation_scenarios: int = Field(32, ge=1)
    ppo_rounds_per_validation: int = Field(4, ge=1)


class Profile(StrictSettings):
    """Everything that an ensemble's manifest records under `settings`."""

    architecture: Architecture = Architecture()
    voting: Voting = Voting()
    update: UpdateSettings = UpdateSettings()
    replay: ReplaySettings = ReplaySettings()
    gate: GateSettings = GateSettings()
    training: TrainingSettings = TrainingSettings()

    @property
    def part(self) -> PartName:
        return "dispatch" if self.architecture.features == "dispatch" else "assign"


class EvolutionSettings(StrictSettings):
    population: int = Field(ge=2)
    generations: int = Field(ge=1)
    scenario_decisions: int = Field(850, ge=1)
    validation_scenarios: int = Field(8, ge=1)


class EvolutionProfile(StrictSettings):
    """The settings of a baseline that evolves: GPHH or ERL-DWS."""

    training: EvolutionSettings


_PAPER = Profile(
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
    replay=ReplaySettings(windows=0),
    gate=GateSettings(enabled=False),
    training=TrainingSettings(
        teacher_generations=0,
        imitation_rounds=6,
        imitation_learning_rate=2e-3,
        ppo_rounds=4,
        ppo_learning_rate=5e-5,
        scenarios_per_round=3,
        scenario_decisions=850,
        validation_scenarios=6,
    ),
)
PROFILES: dict[ProfileName, Profile] = {
    "default": Profile(),
    "dispatch": Profile(
        architecture=Architecture(features="dispatch", actor_hidden=8, critic_hidden=16),
        replay=ReplaySettings(generations=40, search_step=0.07),
        gate=GateSettings(stream_decisions=1000),
        training=TrainingSettings(
            teacher_generations=400,
            teacher_streams=16,
            teacher_step=0.028,
            teacher_decisions=1200,
            refining_generations=200,
            member_generations=8,
            imitation_rounds=2,
            ppo_learning_rate=1e-3,
            scenarios_per_round=5,
            scenario_decisions=600,
        ),
    ),
    "paper": _PAPER,
    "goodrl": _PAPER.model_copy(
        update={
            "architecture": _PAPER.architecture.model_copy(update={"members": 1}),
            "voting": Voting(critic_sets="adaptive"),
            # Table 8's cap suits the paper's scale of rewards, and would drop every gradient here.
            "update": _PAPER.update.model_copy(update={"max_gradient_norm": None}),
        }
    ),
}
EVOLUTION_PROFILES: dict[ProfileName, EvolutionProfile] = {
    "gphh": EvolutionProfile(training=EvolutionSettings(population=64, generations=15)),
    "erl-dws": EvolutionProfile(training=EvolutionSettings(population=20, generations=40)),
}

_AnyProfile = TypeVar("_AnyProfile", bound=BaseModel)


def with_changes(profile: _AnyProfile, changes: Iterable[str]) -> _AnyProfile:
    """Return a copy of the profile with changes of the form `GROUP.NAME=VALUE`."""
    groups = {group: dict(settings) for group, settings in profile}
    for change in changes:
        path, _, value = change.partition("=")
        group, _, name = path.strip().partition(".")
        if name not in groups.get(group, {}):
            known = ", ".join(f"{group}.{name}" for group in groups for name in groups[group])
            raise InvalidInputError("unknown_setting", f"no setting {path!r}; there are: {known}")
        groups[group][name] = value.strip()
    try:
        return type(profile).model_validate(groups)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise InvalidInputError("invalid_setting", f"setting {place}: {problem['msg']}") from None
