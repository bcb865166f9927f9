"""Training of the two baselines that evolve, GPHH and ERL-DWS, on a new stream each generation."""

from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial

import numpy as np

from model_store import StoredModel
from service.learning.offline.checkpoints import Checkpoint
from service.learning.offline.training_run import EvolutionRun, ProgressReport, Stage
from service.learning.offline.tree_breeding import first_trees, next_trees
from service.models.registry import BASELINES, new_model
from service.policies.arrays import Weights
from service.policies.baselines.erl_dws import untrained_weights
from service.simulation.in_process import simulate

_NOISE, _STEP = 0.05, 0.05
# This many of the last generation go to validation, which keeps one.
_FINALISTS = 4


def evolve(
    method: str, run: EvolutionRun, command: str, executor: Executor, report: ProgressReport
) -> StoredModel:
    """Train a baseline, resuming from any checkpoint. Workers do not affect the result."""
    run.claim_folder(method)
    settings, policy_of = run.profile.training, BASELINES[method]
    path, rng = run.work_dir / "population.safetensors", run.rng(Stage.INITIAL_WEIGHTS)
    if path.exists():
        groups, notes = Checkpoint.load(path)
        current, done = [groups[str(i)] for i in range(len(groups))], notes["generations"]
    elif method == "gphh":
        current, done = first_trees(settings.population, rng), 0
    else:
        current, done = [untrained_weights(rng)], 0

    def flowtimes(generation: int, population: list[Weights]) -> list[float]:
        return list(executor.map(partial(_flowtime, method, run, generation), population))

    advance = next_trees if method == "gphh" else _evolution_strategies_step
    for generation in range(done, settings.generations):
        report("generations", generation, settings.generations)
        rng = run.rng(Stage.GENERATION, generation, 1)
        current = advance(current, settings.population, partial(flowtimes, generation), rng)
        groups = {str(i): weights for i, weights in enumerate(current)}
        Checkpoint(groups, {"generations": generation + 1}).save(path)
    report("generations", settings.generations, settings.generations)

    finalists = [policy_of(weights) for weights in current[:_FINALISTS]]
    validations = list(executor.map(partial(run.score, stage=Stage.VALIDATION), finalists))
    best = validations.index(min(validations))
    test = run.score(finalists[best], Stage.FINAL_SCORE)
    scores = {"validation_kept": validations[best], "test": test}
    return new_model(method, current[best], run.profile, run.seed, command, scores)


def _evolution_strategies_step(
    current: list[Weights],
    size: int,
    evaluate: Callable[[list[Weights]], list[float]],
    rng: np.random.Generator,
) -> list[Weights]:
    """Move the one set of weights towards the better-ranked of antithetic perturbations."""
    [centre] = current
    names = sorted(centre)
    drawn = [
        {name: rng.standard_normal(centre[name].shape, np.float32) for name in names}
        for _ in range(size // 2)
    ]
    changes = [{name: sign * each[name] for name in names} for each in drawn for sign in (1, -1)]
    flowtimes = np.array(evaluate([{n: centre[n] + _NOISE * c[n] for n in names} for c in changes]))
    ranks = np.sign(flowtimes[None] - flowtimes[:, None]).sum(axis=1)
    steps = (_STEP * ranks / (np.linalg.norm(ranks) + 1e-9)).astype(np.float32)
    return [{n: centre[n] + np.tensordot(steps, [c[n] for c in changes], axes=1) for n in names}]


def _flowtime(method: str, run: EvolutionRun, generation: int, weights: Weights) -> float:
    [scenario] = run.scenarios(1, run.rng(Stage.GENERATION, generation, 0))
    return simulate(scenario, BASELINES[method](weights)).mean_flowtime
