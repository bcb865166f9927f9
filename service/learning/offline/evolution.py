"""Training of the two baselines that evolve: GPHH, and ERL-DWS. A generation has one new stream."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Protocol

import numpy as np

from model_store import Manifest, StoredModel
from service.learning.offline.checkpoints import Checkpoint
from service.learning.offline.training_run import EvolutionRun, ProgressReport, Stage
from service.learning.offline.tree_breeding import TreeBreeding
from service.learning.rollouts import flowtime_over_eft
from service.models.profiles import ProfileName
from service.policies.arrays import Floats
from service.policies.base import Policy
from service.policies.baselines.erl_dws import ErlDws, untrained_weights
from service.policies.baselines.gphh import Gphh
from service.policies.features.feature_sets import FEATURE_VERSION
from service.simulation.in_process import simulate

Weights = dict[str, Floats]
# Gives each one's mean flowtime on the generation's stream.
Judge = Callable[[Sequence[Weights]], list[float]]

_NOISE, _STEP = 0.05, 0.05
# This many of the last generation go to validation, which keeps one.
_FINALISTS = 4


class Search(Protocol):
    def first(self, size: int, rng: np.random.Generator) -> list[Weights]: ...

    def next(
        self, current: list[Weights], size: int, judge: Judge, rng: np.random.Generator
    ) -> list[Weights]:
        """The most promising come first."""


class EvolutionStrategies:
    """One set of weights, moved towards the better-ranked of mirrored changes."""

    def first(self, size: int, rng: np.random.Generator) -> list[Weights]:
        return [untrained_weights(rng)]

    def next(
        self, current: list[Weights], size: int, judge: Judge, rng: np.random.Generator
    ) -> list[Weights]:
        [centre] = current
        names = sorted(centre)
        drawn = [
            {name: rng.standard_normal(centre[name].shape, np.float32) for name in names}
            for _ in range(size // 2)
        ]
        changes = [
            {name: sign * each[name] for name in names} for each in drawn for sign in (1, -1)
        ]
        flowtimes = np.array(
            judge([{n: centre[n] + _NOISE * c[n] for n in names} for c in changes])
        )
        merits = np.sign(flowtimes[None] - flowtimes[:, None]).sum(axis=1)
        steps = (_STEP * merits / (np.linalg.norm(merits) + 1e-9)).astype(np.float32)
        return [
            {n: centre[n] + np.tensordot(steps, [c[n] for c in changes], axes=1) for n in names}
        ]


_METHODS: dict[ProfileName, tuple[Search, Callable[[Weights], Policy]]] = {
    "gphh": (TreeBreeding(), Gphh),
    "erl-dws": (EvolutionStrategies(), ErlDws),
}


def evolve(
    method: ProfileName, run: EvolutionRun, command: str, executor: Executor, report: ProgressReport
) -> StoredModel:
    """Go on from whatever the run's folder holds. The result does not depend on the workers."""
    run.claim_folder(method)
    (search, policy_of), settings = _METHODS[method], run.profile.training
    path = run.work_dir / "population.safetensors"
    if path.exists():
        groups, notes = Checkpoint.load(path)
        current, done = [groups[str(i)] for i in range(len(groups))], notes["generations"]
    else:
        current, done = search.first(settings.population, run.rng(Stage.INITIAL_WEIGHTS)), 0
    for generation in range(done, settings.generations):
        report("generations", generation, settings.generations)

        def judge(entrants: Sequence[Weights], generation: int = generation) -> list[float]:
            futures = [executor.submit(_flowtime, run, generation, policy_of(w)) for w in entrants]
            return [future.result() for future in futures]

        rng = run.rng(Stage.GENERATION, generation, 1)
        current = search.next(current, settings.population, judge, rng)
        groups = {str(i): weights for i, weights in enumerate(current)}
        Checkpoint(groups, {"generations": generation + 1}).save(path)
    report("generations", settings.generations, settings.generations)

    futures = [
        executor.submit(_score, run, Stage.VALIDATION, policy_of(weights))
        for weights in current[:_FINALISTS]
    ]
    validations = [future.result() for future in futures]
    best = current[validations.index(min(validations))]
    manifest = Manifest(
        kind=method,
        feature_version=FEATURE_VERSION,
        settings=run.profile.model_dump(),
        seed=run.seed,
        command=command,
        scores={
            "validation_kept": min(validations),
            "test": _score(run, Stage.FINAL_SCORE, policy_of(best)),
        },
    )
    return StoredModel(manifest, best)


def _flowtime(run: EvolutionRun, generation: int, policy: Policy) -> float:
    [scenario] = run.scenarios(1, run.rng(Stage.GENERATION, generation, 0))
    return simulate(scenario, policy).mean_flowtime


def _score(run: EvolutionRun, stage: Stage, policy: Policy) -> float:
    return flowtime_over_eft(policy, run.validation_scenarios(stage))
