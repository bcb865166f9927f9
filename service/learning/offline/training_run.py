"""What defines one training run: its settings, its data, its seed and its folder."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from statistics import geometric_mean
from typing import Generic, TypeVar

import numpy as np

from model_store import write_atomically
from service.core.errors import ConflictError
from service.models.profiles import EvolutionProfile, Profile
from service.policies.base import Policy
from service.policies.rules import EFT
from service.simulation.in_process import simulate
from service.simulation.scenario import Scenario

# Draws a scenario of about the given number of decisions.
ScenarioSource = Callable[[np.random.Generator, int], Scenario]
# Called with the name of a stage, the steps done and the steps in all.
ProgressReport = Callable[[str, int, int], None]

_AnyProfile = TypeVar("_AnyProfile", Profile, EvolutionProfile)


class Stage(IntEnum):
    """Each use of randomness has its own stream, so resuming needs no generator's state."""

    TEACHER_START = 1
    TEACHER_PROBE = 2
    INITIAL_WEIGHTS = 3
    MEMBER_ROUND = 4
    VALIDATION = 5
    FINAL_SCORE = 6
    PRIMING = 7
    GENERATION = 8
    QUIET_PROBE = 9


@dataclass(frozen=True)
class Run(Generic[_AnyProfile]):
    profile: _AnyProfile
    draw_scenario: ScenarioSource
    seed: int
    # Only the process that leads the run uses it. Workers may be on other hosts.
    work_dir: Path

    def rng(self, stage: Stage, *counters: int) -> np.random.Generator:
        key = (stage.value, *counters)
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))

    def scenarios(self, count: int, rng: np.random.Generator) -> list[Scenario]:
        decisions = self.profile.training.scenario_decisions
        return [self.draw_scenario(rng, decisions) for _ in range(count)]

    def score(self, policy: Policy, stage: Stage) -> float:
        """Return the geometric mean of the policy's flowtime over `eft`'s, on the stage's data.

        Where tasks can wait, the dispatching rule answers for `eft`.
        """
        tiny = 1e-30  # Workflows without any work have no flowtime under any policy.
        return geometric_mean(
            (simulate(each, policy).mean_flowtime + tiny)
            / (simulate(each, EFT).mean_flowtime + tiny)
            for each in self.scenarios(self.profile.training.validation_scenarios, self.rng(stage))
        )

    def claim_folder(self, method: str) -> None:
        """Mark the folder as this run's, or raise if it holds the checkpoints of another."""
        [sample] = self.scenarios(1, self.rng(Stage.VALIDATION))
        identity = {
            "method": method,
            "seed": self.seed,
            # These three play no part in what the checkpoints hold.
            "settings": self.profile.model_dump(exclude={"voting", "replay", "gate"}),
            "data": [len(sample.machines), sample.task_count, f"{sample.arrivals[-1].time:.9g}"],
        }
        path = self.work_dir / "run.json"
        if not path.exists():
            self.work_dir.mkdir(parents=True, exist_ok=True)
            write_atomically(path, json.dumps(identity).encode())
        elif path.read_text() != json.dumps(identity):
            raise holds_another_run(self.work_dir)


def holds_another_run(work_dir: Path) -> ConflictError:
    return ConflictError(
        "other_run",
        f"{work_dir} holds a run with another seed, other settings or other workflows; "
        "repeat that run's command to resume it, or choose another --work-dir",
    )


TrainingRun = Run[Profile]
EvolutionRun = Run[EvolutionProfile]
