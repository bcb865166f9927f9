"""The models suite: each shipped model's test score today, beside the one in its manifest.

A model reads the pool's estimates, so a change to those could spoil it without changing a weight.
"""

from collections.abc import Iterator
from pathlib import Path

from service.learning.offline.training_run import Run, ScenarioSource, Stage
from service.models.loading import SHIPPED_DISPATCHER, load_policy, stored_model
from service.models.parts import parts_of
from service.models.profiles import EvolutionProfile, Profile
from service.models.registry import BASELINES
from simulator_client.bench.figures import Figure
from simulator_client.bench.frame import Cases, Options
from simulator_client.workloads.curriculum import Curriculum, papers_offline_scenario
from simulator_client.workloads.dispatch_curriculum import DispatchCurriculum

_POLICIES = ("raise", SHIPPED_DISPATCHER, "raise-paper", "goodrl", "gphh", "erl-dws")
_SOURCES: dict[str, ScenarioSource] = {
    "raise": Curriculum(),
    SHIPPED_DISPATCHER: DispatchCurriculum(),
}
_LIMIT = 1.01


def cases(options: Options) -> Cases:
    return {f"stored model {name}": _score(name) for name in _POLICIES}


def _score(name: str) -> Iterator[Figure]:
    stored, is_dispatcher = stored_model(name, None), name == SHIPPED_DISPATCHER
    manifest = stored.manifest
    rest = _SOURCES.get(name, papers_offline_scenario), manifest.seed, Path()
    if name in BASELINES:
        score = Run(EvolutionProfile.model_validate(manifest.settings), *rest).score
    else:
        [part] = parts_of(stored).values()
        score = Run(Profile.model_validate(part.settings), *rest).score
    ratio = score(load_policy("raise" if is_dispatcher else name), Stage.FINAL_SCORE)
    before = manifest.scores["test" if name in BASELINES else "test_ensemble"]
    rival = "the rule" if is_dispatcher else "eft"
    yield Figure(f"{name}: mean flowtime over {rival}'s", ratio, "times", before, _LIMIT)
