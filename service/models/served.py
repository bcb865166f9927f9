"""The model that answers for each pool: hot swaps, pins and rollbacks."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from model_store import ModelError
from service.core.errors import ConflictError, NotFoundError
from service.logs import about
from service.models.loading import Model
from service.models.pool_models import PoolModels
from service.models.records import Orders, Progress
from service.policies.architecture import PartName
from service.policies.ensemble.policy import Ensemble

logger = logging.getLogger(__name__)


class Served(NamedTuple):
    model: Model
    ensemble: Ensemble
    progress: Progress
    orders: Orders
    # The parts in whose place a rule answers.
    overruled: frozenset[PartName] = frozenset()

    @property
    def pinned(self) -> bool:
        """A pin lapses if its version is gone."""
        return self.orders.pinned == self.model.version


class ServedModels:
    """A request reads one dict entry. Other threads replace it with a finished ensemble."""

    def __init__(self, models: PoolModels, is_learning: bool) -> None:
        self.models = models
        self._is_learning = is_learning
        self.base = Served(models.base, models.base.ensemble(is_learning), Progress(), Orders())
        self._served: dict[str, Served] = {}
        self._fingerprints: dict[str, object] = {}
        self._changing = threading.Lock()

    def __getitem__(self, pool: str) -> Served:
        served = self._served.get(pool)
        if served is None:
            served = self._served.setdefault(pool, self._read(pool, self.base))
        return served

    def pools(self) -> list[str]:
        return list(self._served)

    def refresh(self, pool: str) -> None:
        """Read the pool's model and records again, if its repository has changed."""
        fingerprint = self.models.store(pool).fingerprint()
        with self._changing:
            if pool in self._served and fingerprint != self._fingerprints.get(pool):
                try:
                    self._served[pool] = self._read(pool, self[pool])
                except (ModelError, OSError) as error:
                    logger.warning("pool %r keeps its model: %s", pool, error)
                self._fingerprints[pool] = fingerprint

    def loaded(self, pool: str) -> Served:
        """Return what the pool is serving, without reading the store, which may be down."""
        return self._served.get(pool, self.base)

    def forget(self, pool: str) -> None:
        with self._changing:
            self._served.pop(pool, None)
            self._fingerprints.pop(pool, None)
        self.models.forget_damage(pool)

    def pin(self, pool: str, version: int | None) -> None:
        """Serve this version whatever the gate says. None lifts the pin."""
        with self._changing_orders(pool) as orders:
            if version is not None:
                self._require_listed(pool, version)
                try:
                    self.models.load(pool, version)
                except ModelError as error:
                    raise ConflictError("model_unusable", f"{error}; pin another") from error
            orders.pinned = version

    def roll_back(self, pool: str, version: int) -> None:
        """Withdraw this version and all later ones. Learning goes on from the one before."""
        with self._changing_orders(pool) as orders:
            versions = self._require_listed(pool, version)
            if self[pool].pinned:
                raise ConflictError(
                    "model_pinned", f"version {orders.pinned} is pinned; unpin it first"
                )
            if version == versions[0]:
                raise ConflictError(
                    "no_earlier_model", f"version {version} is this pool's first; nothing is older"
                )
            # A retry after a promotion must not withdraw the new version.
            if version not in orders.withdrawn:
                later = versions[versions.index(version) :]
                orders.withdrawn = [v for v in versions if v in orders.withdrawn or v in later]

    @contextmanager
    def _changing_orders(self, pool: str) -> Iterator[Orders]:
        """Yield the pool's orders. Unless the block raises, then store them and apply them."""
        with self._changing:
            orders = self.models.read(pool, Orders)
            yield orders
            self.models.write(pool, orders)
            self._served[pool] = self._read(pool, self[pool])

    def _require_listed(self, pool: str, version: int) -> list[int]:
        versions = self.models.versions(pool)
        if version not in versions:
            raise NotFoundError(
                "unknown_model",
                f"this pool has no model version {version}; it has {', '.join(map(str, versions))}",
            )
        return versions

    def _read(self, pool: str, before: Served) -> Served:
        # The learner publishes first, so that a lifted fallback never shows with the old version.
        progress, orders = self.models.read(pool, Progress), self.models.read(pool, Orders)
        model = self.models.incumbent(pool, before.model)
        overruled = frozenset(
            name
            for name, part in model.parts.items()
            if part.profile.gate.enabled
            and orders.pinned != model.version
            and (lost := progress.overruled(name))
            and lost == part.checksum
        )
        if model is before.model and overruled == before.overruled:
            return before._replace(progress=progress, orders=orders)
        if overruled:
            message = "pool %r: version %d loses to a rule, which answers for %s"
            parts = " and ".join(sorted(overruled))
            logger.warning(
                message, pool, model.version, parts, extra=about("model_falling_back", pool)
            )
        else:
            extra = about("model_swapped", pool)
            logger.info("pool %r: version %d answers", pool, model.version, extra=extra)
        ensemble = model.ensemble(self._is_learning, overruled)
        return Served(model, ensemble, progress, orders, overruled)
