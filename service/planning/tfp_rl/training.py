"""Trains a planning network, and scores it against its untrained weights."""

from pathlib import Path
from statistics import fmean

import numpy as np

from model_store import Manifest, StoredModel
from service.learning.offline.training_run import ProgressReport
from service.planning.front import Front, hypervolume
from service.planning.request import NetworkName
from service.planning.search import Search
from service.planning.tfp_rl import a3c
from service.planning.tfp_rl.features import FEATURE_VERSION
from service.planning.tfp_rl.networks import Agent
from service.planning.tfp_rl.rollouts import NetworkMethod

_VALIDATION_ROLLOUTS = 32


def train_network(
    name: NetworkName,
    run: a3c.PlannerRun,
    workers: int,
    work_dir: Path,
    command: str,
    report: ProgressReport,
) -> StoredModel:
    trained = a3c.train(run, workers, work_dir, report)
    untrained = Agent.untrained(run.profile.architecture, run.seed)
    before, after = _validate([untrained, trained], run, report)
    manifest = Manifest(
        kind=name,
        feature_version=FEATURE_VERSION,
        settings=run.profile.model_dump(),
        seed=run.seed,
        command=command,
        scores={"validation_untrained": before, "validation_trained": after},
    )
    return StoredModel(manifest, trained.weights())


def _validate(agents: list[Agent], run: a3c.PlannerRun, report: ProgressReport) -> list[float]:
    """Return each agent's mean share of the hypervolume that all of them reach together."""
    networks = [NetworkMethod(run.profile, agent.weights()) for agent in agents]
    problems, shares = run.validation_problems(), []
    for number, problem in enumerate(problems):
        fronts = [Front(problem) for _ in networks]
        for network, front in zip(networks, fronts, strict=True):
            rng = np.random.default_rng(number)
            network(Search("", problem, front, rng, np.inf, _VALIDATION_ROLLOUTS))
        merged = np.vstack([front.points for front in fronts])
        shares.append([hypervolume(f.points, merged) / hypervolume(merged, merged) for f in fronts])
        report("validation", number + 1, len(problems))
    return [fmean(column) for column in zip(*shares, strict=True)]
