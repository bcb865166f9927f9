"""The models suite: each shipped model's test score today, beside the one in its manifest.

A model reads the pool's estimates, so a change to those could spoil it without changing a weight.
"""

from collections.abc import Iterator
from pathlib import Path

from service.learning.offline.training_run import Run, Stage
from service.models.loading import load_policy, stored_model
from service.models.profiles import EvolutionProfile, Profile
from service.settings import ENSEMBLE_POLICIES
from simulator_client.bench.figures import Figure
from simulator_client.bench.frame import Cases, Options
from simulator_client.workloads.curriculum import Curriculum, papers_offline_scenario

_POLICIES = ("raise", "raise-paper", "goodrl", "gphh", "erl-dws")
_LIMIT = 1.01


def cases(options: Options) -> Cases:
    return {f"stored model {name}": _score(name) for name in _POLICIES}


def _score(name: str) -> Iterator[Figure]:
    manifest, is_ensemble = stored_model(name, None).manifest, name in ENSEMBLE_POLICIES
    source = Curriculum() if name == "raise" else papers_offline_scenario
    settings, rest = manifest.settings, (source, manifest.seed, Path())
    run = (
        Run(Profile.model_validate(settings), *rest)
        if is_ensemble
        else Run(EvolutionProfile.model_validate(settings), *rest)
    )
    score = run.score(load_policy(name), Stage.FINAL_SCORE)
    stored = manifest.scores["test_ensemble" if is_ensemble else "test"]
    yield Figure(f"{name}: mean flowtime over eft's", score, "times", stored, _LIMIT)
