"""Each pool's learned versions, and which of them is in use."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from model_store import Manifest, ModelError
from service.logs import about
from service.models.loading import Model, Part
from service.models.parts import StoredPart, joined
from service.models.records import RECORD_FORMAT, Orders, Record
from service.policies.architecture import PartName
from service.policies.arrays import Weights
from service.settings import CommonSettings
from service.storage.base import Store
from service.storage.model_repository import ModelRepository, repository_of

logger = logging.getLogger(__name__)

VERSIONS_KEPT = 20

_AnyRecord = TypeVar("_AnyRecord", bound=Record)


class PoolModels:
    """Each pool starts from the base model, and keeps what it learns in its own repository."""

    def __init__(self, data_dir: Path, base: Model, store: Store | None = None) -> None:
        self.base = base
        self._data_dir = data_dir
        self._store = store
        # For each pool, the versions that did not open, each with its error.
        self._damaged: dict[str, dict[int, str]] = {}
        self._warned_of: set[str] = set()

    @classmethod
    def of(cls, settings: CommonSettings, store: Store) -> "PoolModels":
        base = Model.load(settings.model, settings.policy, settings.all_changes)
        return cls(settings.data_dir, base, store)

    def store(self, pool: str) -> ModelRepository:
        return repository_of(self._data_dir, self._store, self.base.policy, pool)

    def damaged_count(self, pool: str) -> int:
        """Count the kept versions that were found not to open."""
        return len(self._damaged.get(pool, ()))

    def forget_damage(self, pool: str) -> None:
        self._damaged.pop(pool, None)

    def versions(self, pool: str) -> list[int]:
        """List the versions, oldest first. A learned version hides a base model of its number."""
        learned = self.store(pool).versions()
        return learned if self.base.version in learned else [self.base.version, *learned]

    def manifest(self, pool: str, version: int) -> Manifest:
        if self._is_base(pool, version):
            return self.base.manifest
        if damage := self._damaged.get(pool, {}).get(version):
            raise ModelError(damage)
        return self.store(pool).manifest(version)

    def load(self, pool: str, version: int) -> Model:
        if self._is_base(pool, version):
            return self.base
        repository, damaged = self.store(pool), self._damaged.setdefault(pool, {})
        damaged.pop(version, None)
        try:
            stored = repository.load(version)
            return Model.checked(stored, self.base.policy, self.base.changes, self.base)
        except ModelError as error:
            damaged[version] = str(error)
            raise

    def incumbent(self, pool: str, in_use: Model | None = None) -> Model:
        """Return the pinned version, or else the newest that opens and has not been rolled back.

        If that is `in_use`, it is returned without being read again.
        """
        orders = self.read(pool, Orders)
        versions = self.versions(pool)
        damaged = self._damaged.setdefault(pool, {})
        for pruned in set(damaged).difference(versions):
            damaged.pop(pruned, None)
        standing = [v for v in reversed(versions) if v not in orders.withdrawn]
        for version in standing if orders.pinned is None else [orders.pinned, *standing]:
            if in_use and in_use is not self.base and version == in_use.version:
                return in_use
            if version not in damaged:
                try:
                    return self.load(pool, version)
                except ModelError as error:
                    extra = about("model_damaged", pool)
                    logger.warning("pool %r passes over a model: %s", pool, error, extra=extra)
        return self.base

    def publish(
        self,
        pool: str,
        parent: Model,
        weights: Weights,
        scores: Mapping[str, float],
        name: PartName = "assign",
    ) -> Model:
        """Store one part's weights, which were learned from `parent`, as the pool's next version.

        It holds the other part too, if the pool has learned that. If not, the base model's serves.
        """
        profile, before, _ = parent.parts[name]
        # Other changed settings last only as long as their flags, but the weights have this shape.
        settings = {**before.settings, "architecture": profile.architecture.model_dump()}
        # The teacher is not trained online, but stays with its ensemble.
        weights = {n: w for n, w in before.weights.items() if n.startswith("teacher.")} | weights
        parts = {
            each: part._replace(is_own=part.is_own and parent is not self.base)
            for each, part in parent.parts.items()
        }
        parts[name] = Part(profile, StoredPart(settings, weights))
        version, whole = joined({each: part.stored for each, part in parts.items() if part.is_own})
        fields = {"feature_version": version, "settings": whole.settings, "scores": dict(scores)}
        lineage = {"learned_from": parent.version, "learned_part": name}
        draft = parent.manifest.model_copy(update=fields | lineage)
        repository = self.store(pool)
        manifest = repository.publish(draft, whole.weights, parent.version)
        repository.prune(VERSIONS_KEPT, sparing=self.read(pool, Orders).pinned)
        return Model(manifest, parts, parent.policy, parent.changes)

    def read(self, pool: str, kind: type[_AnyRecord]) -> _AnyRecord:
        """Read a record. One that is missing or damaged reads as empty."""
        repository = self.store(pool)
        data, place = repository.read(kind.file_name), f"{kind.file_name} in {repository}"
        try:
            fields = {"format_version": RECORD_FORMAT} if data is None else json.loads(data)
            if fields["format_version"] > RECORD_FORMAT:
                raise ModelError(f"{place} is from a newer release; upgrade raise-scheduler")
            return kind.model_validate(fields)
        except (ValueError, KeyError, TypeError):
            if place not in self._warned_of:
                self._warned_of.add(place)
                logger.warning("%s is damaged, and is taken to be empty", place)
        return kind()

    def write(self, pool: str, record: Record) -> None:
        self.store(pool).write(record.file_name, record.model_dump_json(indent=2).encode())

    def _is_base(self, pool: str, version: int) -> bool:
        return version == self.base.version and version not in self.store(pool).versions()
