"""The kinds of scheduling model that this release can run, and the feature versions of each."""

from contextlib import AbstractContextManager
from typing import get_args

from pydantic import BaseModel

from model_store import Manifest, StoredModel, checking
from service.models.parts import StoredPart, joined, parts_of
from service.models.profiles import Profile
from service.policies.architecture import ENSEMBLE_NAME, PartName
from service.policies.arrays import Weights
from service.policies.baselines.erl_dws import ErlDws
from service.policies.baselines.gphh import Gphh
from service.policies.features.layouts import DISPATCH_FEATURE_VERSION, FEATURE_VERSION

# The kinds other than the ensemble, each with the policy that runs it.
BASELINES: dict[str, type[Gphh | ErlDws]] = {Gphh.name: Gphh, ErlDws.name: ErlDws}

# For each kind, the feature versions that can be loaded. When a feature changes its meaning, add a
# version and keep the old one, which users' models were trained on. `parts` has the ensemble's.
FEATURE_VERSIONS = {
    ENSEMBLE_NAME: {FEATURE_VERSION, DISPATCH_FEATURE_VERSION},
    Gphh.name: {1},
    ErlDws.name: {1},
}


def opening(stored: StoredModel, kind: str) -> AbstractContextManager[None]:
    """Check a model's kind and feature version. Build its policy inside the block."""
    return checking(stored, kind, *FEATURE_VERSIONS[kind])


def new_model(
    kind: str,
    weights: Weights,
    profile: BaseModel,
    seed: int,
    command: str,
    scores: dict[str, float],
) -> StoredModel:
    """Return freshly trained weights with their manifest."""
    version, part = max(FEATURE_VERSIONS[kind]), StoredPart(profile.model_dump(), weights)
    if isinstance(profile, Profile):
        version, part = joined({profile.part: part})
    manifest = Manifest(
        kind=kind,
        feature_version=version,
        settings=part.settings,
        seed=seed,
        command=command,
        scores=scores,
    )
    return StoredModel(manifest, part.weights)


def with_other_part(model: StoredModel, earlier: StoredModel) -> StoredModel:
    """Add to a trained ensemble the part that it lacks, if the earlier model has that."""
    with opening(earlier, ENSEMBLE_NAME):
        own, theirs = parts_of(model), parts_of(earlier)
    if theirs.keys() <= own.keys():
        return model
    version, whole = joined(theirs | own)
    command = f"{earlier.manifest.command} && {model.manifest.command}"
    fields = {"feature_version": version, "settings": whole.settings, "command": command}
    [kept] = theirs.keys() - own.keys()
    fields["scores"] = model.manifest.scores | _scores_of(kept, earlier)
    return StoredModel(model.manifest.model_copy(update=fields), whole.weights)


def _scores_of(part: PartName, model: StoredModel) -> dict[str, float]:
    """Return a part's scores, named after it. Plain names belong to the part trained last."""
    scores, prefix = model.manifest.scores, f"{part}_"
    named = {name: score for name, score in scores.items() if name.startswith(prefix)}
    others = tuple(f"{each}_" for each in get_args(PartName))
    return named or {prefix + n: score for n, score in scores.items() if not n.startswith(others)}
