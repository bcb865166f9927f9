"""The policies in a comparison, each named as `POLICY` or `POLICY:CHANGE,CHANGE`."""

from pathlib import Path
from typing import NamedTuple

from service.core.errors import InvalidInputError
from service.learning.models import Model, load_policy, stored_model
from service.policies.base import Policy
from service.policies.rules import RULES
from service.settings import ENSEMBLE_POLICIES


class Entrant(NamedTuple):
    label: str
    policy: Policy
    # Of its weights, so that a kept result is never taken for another model's.
    checksum: str = ""

    @classmethod
    def named(cls, label: str, model: Path | None = None) -> "Entrant":
        name, folder, changes = _parts(label, model)
        policy = load_policy(name, folder, changes)
        if name in RULES:
            return cls(label, policy)
        return cls(label, policy, stored_model(name, folder).manifest.weights_sha256)


def learning_model(label: str, model: Path | None = None) -> Model:
    name, folder, changes = _parts(label, model)
    if name not in ENSEMBLE_POLICIES:
        raise InvalidInputError(
            "unknown_policy",
            f"{name!r} does not learn online; use one of {', '.join(ENSEMBLE_POLICIES)}",
        )
    return Model.load(folder, name, changes)


def _parts(label: str, model: Path | None) -> tuple[str, Path | None, list[str]]:
    """`model` stands in for the shipped `raise`, and so for its teacher too."""
    name, _, changes = label.partition(":")
    folder = model if name in ("raise", "teacher") else None
    return name, folder, changes.split(",") if changes else []
