"""What defines one pre-training run: its settings, its data, its seed and its folder."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np

from service.learning.settings import Profile
from service.simulation.scenario import Scenario

# Draws a scenario of about the given number of decisions.
ScenarioSource = Callable[[np.random.Generator, int], Scenario]


class Stage(IntEnum):
    """Each use of randomness has its own stream, so resuming needs no generator's state."""

    TEACHER_START = 1
    TEACHER_PROBE = 2
    INITIAL_WEIGHTS = 3
    MEMBER_ROUND = 4
    VALIDATION = 5
    FINAL_SCORE = 6


@dataclass(frozen=True)
class TrainingRun:
    profile: Profile
    draw_scenario: ScenarioSource
    seed: int
    work_dir: Path

    @property
    def teacher_path(self) -> Path:
        return self.work_dir / "teacher.safetensors"

    def member_path(self, member: int) -> Path:
        return self.work_dir / f"member-{member}.safetensors"

    def rng(self, stage: Stage, *counters: int) -> np.random.Generator:
        return np.random.default_rng(
            np.random.SeedSequence(self.seed, spawn_key=(stage.value, *counters))
        )

    def round_scenarios(self, rng: np.random.Generator) -> list[Scenario]:
        return self._draw(self.profile.training.scenarios_per_round, rng)

    def validation_scenarios(self, stage: Stage = Stage.VALIDATION) -> list[Scenario]:
        return self._draw(self.profile.training.validation_scenarios, self.rng(stage))

    def _draw(self, count: int, rng: np.random.Generator) -> list[Scenario]:
        decisions = self.profile.training.scenario_decisions
        return [self.draw_scenario(rng, decisions) for _ in range(count)]
