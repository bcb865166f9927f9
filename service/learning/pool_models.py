"""Each pool's folder of learned versions, and which of them is in force."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from model_store import Manifest, ModelError, ModelStore, write_atomically
from service.learning.models import Model
from service.learning.records import RECORD_FORMAT, Orders, Record
from service.policies.arrays import Floats
from service.settings import Settings

logger = logging.getLogger(__name__)

VERSIONS_KEPT = 20

_AnyRecord = TypeVar("_AnyRecord", bound=Record)


class PoolModels:
    """Each pool starts from the base model, and keeps what it learns in a folder of its own."""

    def __init__(self, data_dir: Path, base: Model) -> None:
        self.base = base
        self._folder = data_dir / "models" / base.policy
        self._damage: dict[Path, str] = {}

    @classmethod
    def of(cls, settings: Settings) -> "PoolModels":
        base = Model.load(settings.model, settings.policy, settings.all_changes)
        return cls(settings.data_dir, base)

    def store(self, pool: str) -> ModelStore:
        # A pool's name may hold anything, and a file system may ignore case.
        readable = re.sub(r"[^A-Za-z0-9_-]+", "_", pool)[:48]
        return ModelStore(
            self._folder / f"{readable}-{hashlib.sha256(pool.encode()).hexdigest()[:12]}"
        )

    def fingerprint(self, pool: str) -> set[tuple[str, int, int]]:
        """Changes whenever anything in the pool's folder does, and is cheap to take."""
        with suppress(FileNotFoundError), os.scandir(self.store(pool).folder) as entries:
            return {(entry.name, entry.inode(), entry.stat().st_mtime_ns) for entry in entries}
        return set()

    def versions(self, pool: str) -> list[int]:
        """Oldest first, from the base model's. A learned version hides a base of its number."""
        learned = self.store(pool).versions()
        return learned if self.base.version in learned else [self.base.version, *learned]

    def manifest(self, pool: str, version: int) -> Manifest:
        if self._is_base(pool, version):
            return self.base.manifest
        if damage := self._damage.get(self.store(pool).path(version)):
            raise ModelError(damage)
        return self.store(pool).manifest(version)

    def load(self, pool: str, version: int) -> Model:
        if self._is_base(pool, version):
            return self.base
        store = self.store(pool)
        self._damage.pop(store.path(version), None)
        try:
            return Model.checked(store.load(version), self.base.policy, self.base.changes)
        except ModelError as error:
            self._damage[store.path(version)] = str(error)
            raise

    def incumbent(self, pool: str, in_use: Model | None = None) -> Model:
        """The pinned version, or else the newest that opens and has not been rolled back.

        If that is `in_use`, it is returned without being read again.
        """
        orders = self.read(pool, Orders)
        standing = [v for v in reversed(self.versions(pool)) if v not in orders.withdrawn]
        for version in standing if orders.pinned is None else [orders.pinned, *standing]:
            if in_use and in_use is not self.base and version == in_use.version:
                return in_use
            if self.store(pool).path(version) not in self._damage:
                try:
                    return self.load(pool, version)
                except ModelError as error:
                    logger.warning("pool %r passes over a model: %s", pool, error)
        return self.base

    def publish(
        self, pool: str, parent: Model, weights: dict[str, Floats], scores: Mapping[str, float]
    ) -> Model:
        # Other changed settings last only as long as their flags, but the weights have this shape.
        architecture = parent.profile.architecture.model_dump()
        settings = {**parent.manifest.settings, "architecture": architecture}
        news = {"settings": settings, "scores": dict(scores), "learned_from": parent.version}
        store = self.store(pool)
        # The teacher is not trained online, but stays with its ensemble.
        weights = {n: w for n, w in parent.weights.items() if n.startswith("teacher.")} | weights
        manifest = store.publish(parent.manifest.model_copy(update=news), weights, parent.version)
        store.prune(VERSIONS_KEPT, sparing=self.read(pool, Orders).pinned)
        return Model(manifest, parent.profile, weights, parent.policy, parent.changes)

    def read(self, pool: str, kind: type[_AnyRecord]) -> _AnyRecord:
        """A record that is missing or damaged reads as a new one."""
        path = self.store(pool).folder / kind.file_name
        try:
            fields = json.loads(path.read_bytes())
            if fields["format_version"] > RECORD_FORMAT:
                raise ModelError(f"{path} is from a newer release; upgrade raise-scheduler")
            return kind.model_validate(fields)
        except FileNotFoundError:
            pass
        except (ValueError, KeyError, TypeError):
            if path not in self._damage:
                self._damage[path] = f"{path} is damaged, and is taken to be empty"
                logger.warning("%s", self._damage[path])
        return kind()

    def write(self, pool: str, record: Record) -> None:
        folder = self.store(pool).folder
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / record.file_name, record.model_dump_json(indent=2).encode())

    def _is_base(self, pool: str, version: int) -> bool:
        return version == self.base.version and not self.store(pool).path(version).exists()
