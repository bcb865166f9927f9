"""A stored model, its manifest, and the check that it can be put to a given use."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

FORMAT_VERSION = 1


class ModelError(Exception):
    """A model is missing, damaged, or newer than this release reads."""


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    kind: str
    feature_version: int
    settings: dict[str, Any]
    seed: int
    command: str
    scores: dict[str, float] = {}
    # The version that the online learner made it from, and the part of it that changed.
    learned_from: int | None = None
    learned_part: str | None = None
    # The store fills in the rest.
    version: int = 0
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))
    weights_sha256: str = ""


class StoredModel(NamedTuple):
    manifest: Manifest
    weights: dict[str, NDArray[np.float32]]


@contextmanager
def checking(stored: StoredModel, kind: str, *feature_versions: int) -> Iterator[None]:
    """Raise `ModelError` unless the model is of this kind and of one of these feature versions.

    Build the model's networks inside the block, so that weights which do not fit are refused too.
    """
    manifest, weights = stored
    name = f"model version {manifest.version}"
    if manifest.kind != kind:
        raise ModelError(f"{name} is of the kind {manifest.kind!r}, and this needs {kind!r}")
    if manifest.feature_version not in feature_versions:
        raise ModelError(
            f"{name} uses features of version {manifest.feature_version}, and this release "
            f"has version {max(feature_versions)}; upgrade raise-scheduler"
        )
    if not all(np.isfinite(array).all() for array in weights.values()):
        raise ModelError(f"{name} has weights that are not finite")
    try:
        yield
    except KeyError as error:
        raise ModelError(f"{name} does not fit the settings: it has no {error}") from error
    except (ValueError, IndexError) as error:
        raise ModelError(f"{name} does not fit the settings: {error}") from error
