"""Keeps a pool's learned models and the learner's records, in a folder or in Redis."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from model_store import Manifest, ModelError, ModelStore, StoredModel, write_atomically
from model_store.store import MANIFEST_FILE, WEIGHTS_FILE, model_files, parse_manifest, parse_model
from service.policies.arrays import Floats
from service.settings import DEFAULT_POOL, ENSEMBLE_POLICIES
from service.storage.backends.redis_store import RedisStore
from service.storage.base import Store

# A record's name, or that of a file in a version's folder.
FILE_NAME = re.compile(r"(v\d{6,}/)?\w+\.\w+", re.ASCII)

_REVISION = "revision"
_MANIFEST_FIELD = re.compile(r"v(\d+)/" + re.escape(MANIFEST_FILE))
# Set fields unless the field ARGV[1] exists, so that another learner's version is never replaced.
_WRITE = """
if ARGV[1] ~= '' and redis.call('HEXISTS', KEYS[1], ARGV[1]) == 1 then return 0 end
redis.call('HSET', KEYS[1], unpack(ARGV, 2))
return 1
"""


class FolderRepository(ModelStore):
    """A folder of versions, with the learner's records beside them."""

    def __str__(self) -> str:
        return str(self.folder)

    def fingerprint(self) -> object:
        """Return a value that changes whenever a model file or a record does."""
        with suppress(FileNotFoundError), os.scandir(self.folder) as entries:
            return {(entry.name, entry.inode(), entry.stat().st_mtime_ns) for entry in entries}
        return None

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return (self.folder / name).read_bytes()
        return None

    def write(self, name: str, data: bytes) -> None:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.folder / name, data)

    def names(self) -> list[str]:
        with suppress(FileNotFoundError):
            return os.listdir(self.folder)
        return []

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


class RedisRepository:
    """The same files as the fields of one Redis hash, which every replica and learner sees."""

    def __init__(self, store: RedisStore, key: str) -> None:
        self._store = store
        self._key = key

    def __str__(self) -> str:
        return f"the Redis hash {self._key!r}"

    def versions(self) -> list[int]:
        matches = map(_MANIFEST_FIELD.fullmatch, self.names())
        return sorted(int(match[1]) for match in matches if match)

    def load(self, version: int) -> StoredModel:
        return parse_model(self._reader(version), f"{self}, {_field(version, '')}".rstrip("/"))

    def manifest(self, version: int) -> Manifest:
        return parse_manifest(self._reader(version), f"{self}, version {version}")

    def publish(self, manifest: Manifest, weights: Mapping[str, Floats], after: int) -> Manifest:
        version = max([after, *self.versions()]) + 1
        manifest, files = model_files(manifest, weights, version)
        fields = {_field(version, name): data for name, data in files.items()}
        if not self._write(fields, unless=_field(version, MANIFEST_FILE)):
            raise ModelError(f"another learner has just published version {version} in {self}")
        return manifest

    def prune(self, keep: int, sparing: int | None = None) -> None:
        for version in set(self.versions()[:-keep]) - {sparing}:
            fields = (_field(version, name) for name in (MANIFEST_FILE, WEIGHTS_FILE))
            self._store.call("HDEL", self._key, *fields)

    def fingerprint(self) -> object:
        return self.read(_REVISION)

    def read(self, name: str) -> bytes | None:
        data: bytes | None = self._store.call("HGET", self._key, name)
        return data

    def write(self, name: str, data: bytes) -> None:
        self._write({name: data})

    def names(self) -> list[str]:
        return [name.decode() for name in self._store.call("HKEYS", self._key)]

    def clear(self) -> None:
        self._store.call("UNLINK", self._key)

    def _reader(self, version: int) -> Callable[[str], bytes]:
        return lambda name: self.read(_field(version, name)) or b""

    def _write(self, fields: Mapping[str, bytes], unless: str = "") -> bool:
        pairs = [part for pair in {**fields, _REVISION: os.urandom(8)}.items() for part in pair]
        return bool(self._store.run(_WRITE, [self._key], [unless, *pairs]))


ModelRepository = FolderRepository | RedisRepository


def repository_of(data_dir: Path, store: Store | None, policy: str, pool: str) -> ModelRepository:
    if isinstance(store, RedisStore):
        return RedisRepository(store, f"raise:models:{policy}:{pool}")
    # A pool's name may hold anything, and a file system may ignore case.
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", pool)[:48]
    digest = hashlib.sha256(pool.encode()).hexdigest()[:12]
    return FolderRepository(data_dir / "models" / policy / f"{readable}-{digest}")


def all_repositories(
    data_dir: Path, store: Store, pools: Iterable[str]
) -> Iterator[tuple[str, str, ModelRepository]]:
    """Yield the pool, the policy and the repository for all that may hold these pools' models."""
    # The default pool can have a pin before it has a journal.
    for pool in dict.fromkeys([*pools, DEFAULT_POOL]):
        for policy in ENSEMBLE_POLICIES:
            yield pool, policy, repository_of(data_dir, store, policy, pool)


def files_of(repository: ModelRepository) -> Iterator[tuple[str, bytes]]:
    """Yield each file's name and contents. A learner may publish and prune meanwhile.

    Records come first, so that they name no version that is newer than those given.
    """
    for name in repository.names():
        is_record = FILE_NAME.fullmatch(name) and "/" not in name
        if is_record and (data := repository.read(name)) is not None:
            yield name, data
    for version in repository.versions():
        names = [_field(version, name) for name in (WEIGHTS_FILE, MANIFEST_FILE)]
        found = [(name, data) for name in names if (data := repository.read(name)) is not None]
        if len(found) == len(names) or version in repository.versions():
            yield from found


def _field(version: int, name: str) -> str:
    return f"v{version:06d}/{name}"
