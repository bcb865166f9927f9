"""Whether a stored model can be put to a given use."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from model_store.store import ModelError, StoredModel


@contextmanager
def checking(stored: StoredModel, kind: str, feature_version: int) -> Iterator[None]:
    """Build the model's networks inside, so that weights which do not fit are refused too."""
    manifest, weights = stored
    name = f"model version {manifest.version}"
    if manifest.kind != kind:
        raise ModelError(f"{name} is of the kind {manifest.kind!r}, and this needs {kind!r}")
    if manifest.feature_version != feature_version:
        raise ModelError(
            f"{name} uses features of version {manifest.feature_version}, and this release "
            f"has version {feature_version}; upgrade raise-scheduler"
        )
    if not all(np.isfinite(array).all() for array in weights.values()):
        raise ModelError(f"{name} has weights that are not finite")
    try:
        yield
    except KeyError as error:
        raise ModelError(f"{name} does not fit the settings: it has no {error}") from error
    except (ValueError, IndexError) as error:
        raise ModelError(f"{name} does not fit the settings: {error}") from error
