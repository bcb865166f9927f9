"""Stored ensembles: checking one, and finding the one that a pool should use."""

import hashlib
import logging
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from model_store import SHIPPED_MODELS, Manifest, ModelError, ModelStore, StoredModel, read_model
from service.learning.settings import Profile
from service.policies.arrays import Floats
from service.policies.ensemble import ENSEMBLE_NAME, Ensemble
from service.policies.feature_sets import FEATURE_VERSION

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    """An ensemble that this release can run."""

    manifest: Manifest
    profile: Profile
    weights: dict[str, Floats]

    @classmethod
    def checked(cls, stored: StoredModel) -> "Model":
        manifest, weights = stored
        name = f"model version {manifest.version}"
        if manifest.kind != ENSEMBLE_NAME:
            raise ModelError(f"{name} is a {manifest.kind!r} model, not a RAISE ensemble")
        if manifest.feature_version != FEATURE_VERSION:
            raise ModelError(
                f"{name} uses features of version {manifest.feature_version}, and this release "
                f"has version {FEATURE_VERSION}; upgrade raise-scheduler"
            )
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise ModelError(f"{name} has weights that are not finite")
        try:
            model = cls(manifest, Profile.model_validate(manifest.settings), weights)
            model.ensemble()
        except (ValidationError, KeyError, ValueError) as error:
            raise ModelError(f"{name} does not fit its manifest's settings: {error}") from error
        return model

    @classmethod
    def load(cls, folder: Path | None = None) -> "Model":
        """From a version's or a store's folder. By default, the shipped model."""
        return cls.checked(read_model(folder or SHIPPED_MODELS / ENSEMBLE_NAME))

    def ensemble(self, record: bool = False) -> Ensemble:
        return Ensemble(self.profile.architecture, self.weights, self.manifest.version, record)

    @property
    def windows(self) -> int:
        """How many windows the online learner has put into these weights."""
        return self.manifest.learner.windows if self.manifest.learner else 0

    @property
    def last_window(self) -> dict[str, float]:
        """The statistics of the update that made these weights."""
        return self.manifest.scores if self.manifest.learner else {}

    def cursor_in(self, store_id: str) -> int:
        """The number of the last transition in that store which these weights have learned."""
        progress = self.manifest.learner
        return progress.cursor if progress and progress.store_id == store_id else 0


class PoolModels:
    """Each pool starts from the base model, and keeps what it learns in a folder of its own."""

    def __init__(self, data_dir: Path, base: Model) -> None:
        # Progress made on another pool says nothing of where this one's buffer stands.
        manifest = base.manifest.model_copy(update={"learner": None})
        self.base = Model(manifest, base.profile, base.weights)
        self._folder = data_dir / "models"
        self._unusable: set[Path] = set()

    def store(self, pool: str) -> ModelStore:
        # A pool's name may hold anything, and a file system may ignore case.
        readable = re.sub(r"[^A-Za-z0-9_-]+", "_", pool)[:48]
        return ModelStore(
            self._folder / f"{readable}-{hashlib.sha256(pool.encode()).hexdigest()[:12]}"
        )

    def newest(self, pool: str, in_use: Model | None = None) -> Model:
        """The newest version that opens. That is `in_use` itself when nothing is newer."""
        store = self.store(pool)
        for version in reversed(store.versions()):
            if in_use and in_use is not self.base and version <= in_use.manifest.version:
                break
            if store.path(version) not in self._unusable:
                try:
                    return Model.checked(store.load(version))
                except ModelError as error:
                    self._unusable.add(store.path(version))
                    logger.warning("pool %r passes over a model: %s", pool, error)
        return in_use or self.base
