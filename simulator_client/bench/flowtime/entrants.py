"""The policies in a comparison, each named as `POLICY` or `POLICY:CHANGE,CHANGE`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from service.core.errors import InvalidInputError
from service.models.loading import Model, load_policy, stored_model
from service.policies.base import Policy
from service.policies.rules import RULES
from service.settings import ENSEMBLE_POLICIES
from simulator_client.bench.frame import Options


class Entrant(NamedTuple):
    label: str
    policy: Policy
    # The weights' checksum, so that a kept result is never taken for another model's.
    checksum: str = ""

    @classmethod
    def named(cls, label: str, folders: Mapping[str, Path]) -> "Entrant":
        name, folder, changes = _parts(label, folders)
        policy = load_policy(name, folder, changes)
        if name in RULES:
            return cls(label, policy)
        if name in ENSEMBLE_POLICIES:
            return cls(label, policy, Model.load(folder, name).checksum)
        return cls(label, policy, stored_model(name, folder).manifest.weights_sha256)


def chosen_entrant(options: Options) -> Entrant:
    """Return the one policy of a suite that compares no others: the first named, or `raise`."""
    labels = [*options.policies, "raise"][:1]
    return Entrant.named(labels[0], model_folders(labels, options.model))


def learning_model(label: str, folders: Mapping[str, Path]) -> Model:
    name, folder, changes = _parts(label, folders)
    if name not in ENSEMBLE_POLICIES:
        raise InvalidInputError(
            "unknown_policy",
            f"{name!r} does not learn online; use one of {', '.join(ENSEMBLE_POLICIES)}",
        )
    return Model.load(folder, name, changes)


def model_folders(labels: Iterable[str], model: Path | None) -> dict[str, Path]:
    """Give `model` to the first learned policy, and to `teacher` too if that is `raise`."""
    if model is None:
        return {}
    for name in (label.partition(":")[0] for label in labels):
        if name not in RULES:
            return dict.fromkeys([name, "teacher"] if name == "raise" else [name], model)
    raise InvalidInputError("conflicting_flags", "--model needs a learned --policy to use it")


def _parts(label: str, folders: Mapping[str, Path]) -> tuple[str, Path | None, list[str]]:
    name, _, changes = label.partition(":")
    return name, folders.get(name), changes.split(",") if changes else []
