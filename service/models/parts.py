"""A RAISE model has up to two ensembles: for tasks that must queue, and for those that can wait.

A stored model holds either or both. With features of version 1 it has only the first. With version
2, the second's settings are under `dispatch`, and its weights' names start with `dispatch.`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from model_store import StoredModel
from service.policies.architecture import PartName
from service.policies.arrays import Weights
from service.policies.features.layouts import DISPATCH_FEATURE_VERSION, FEATURE_VERSION

_DISPATCH, _PREFIX = "dispatch", "dispatch."


class StoredPart(NamedTuple):
    settings: dict[str, Any]
    weights: Weights


def parts_of(stored: StoredModel) -> dict[PartName, StoredPart]:
    settings, weights = dict(stored.manifest.settings), stored.weights
    if stored.manifest.feature_version == FEATURE_VERSION:
        return {"assign": StoredPart(settings, weights)}
    own = {n.removeprefix(_PREFIX): w for n, w in weights.items() if n.startswith(_PREFIX)}
    parts: dict[PartName, StoredPart] = {"dispatch": StoredPart(settings.pop(_DISPATCH), own)}
    if others := {name: array for name, array in weights.items() if not name.startswith(_PREFIX)}:
        parts["assign"] = StoredPart(settings, others)
    return parts


def joined(parts: Mapping[PartName, StoredPart]) -> tuple[int, StoredPart]:
    """Return the feature version, settings and weights of a model that holds these parts."""
    settings, weights = parts.get("assign", ({}, {}))
    if (dispatch := parts.get("dispatch")) is None:
        return FEATURE_VERSION, StoredPart(settings, weights)
    renamed = {_PREFIX + name: array for name, array in dispatch.weights.items()}
    whole = StoredPart(settings | {_DISPATCH: dispatch.settings}, weights | renamed)
    return DISPATCH_FEATURE_VERSION, whole
