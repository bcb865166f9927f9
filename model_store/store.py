"""A folder of versions: `v000001/weights.safetensors` and `v000001/manifest.json`, and so on."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from model_store.model import FORMAT_VERSION, Manifest, ModelError, StoredModel

SHIPPED_MODELS = Path(__file__).parent / "shipped"

WEIGHTS_FILE = "weights.safetensors"
MANIFEST_FILE = "manifest.json"

_VERSION_FOLDER = re.compile(r"v(\d{6,})")
_UNFINISHED = ".unfinished-"


class ModelStore:
    """A version appears by one rename, so a reader sees all of it or none."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def versions(self) -> list[int]:
        """Return the version numbers, oldest first."""
        names = os.listdir(self.folder) if self.folder.is_dir() else []
        return sorted(int(match[1]) for match in map(_VERSION_FOLDER.fullmatch, names) if match)

    def path(self, version: int) -> Path:
        return self.folder / f"v{version:06d}"

    def load(self, version: int) -> StoredModel:
        return parse_model(*_reader(self.path(version)))

    def manifest(self, version: int) -> Manifest:
        return parse_manifest(*_reader(self.path(version)))

    def publish(
        self, manifest: Manifest, weights: Mapping[str, NDArray[np.float32]], after: int = 0
    ) -> Manifest:
        """Store a new version, numbered above every one here and above `after`."""
        manifest, files = model_files(manifest, weights, max([after, *self.versions()]) + 1)
        draft = self.folder / f"{_UNFINISHED}{uuid.uuid4().hex}"
        draft.mkdir(parents=True)
        try:
            for name, data in files.items():
                _write_durably(draft / name, data)
            _sync_folder(draft)
            # Renaming onto a folder that has files fails, so no version is ever replaced.
            draft.rename(self.path(manifest.version))
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        _sync_folder(self.folder)
        return manifest

    def prune(self, keep: int, sparing: int | None = None) -> None:
        """Remove old versions and unfinished drafts. Only the store's one writer may call this."""
        for version in set(self.versions()[:-keep]) - {sparing}:
            self.path(version).rename(self.folder / f"{_UNFINISHED}{uuid.uuid4().hex}")
        for leftover in self.folder.glob(f"{_UNFINISHED}*/"):
            shutil.rmtree(leftover, ignore_errors=True)


def read_model(folder: Path) -> StoredModel:
    """Read one version's folder, or the newest version in a store's folder."""
    store = ModelStore(folder)
    versions = store.versions()
    return store.load(versions[-1]) if versions else parse_model(*_reader(folder))


def write_atomically(path: Path, data: bytes) -> None:
    draft = path.with_name(_UNFINISHED + path.name)
    _write_durably(draft, data)
    draft.replace(path)


def model_files(
    manifest: Manifest, weights: Mapping[str, NDArray[np.float32]], version: int
) -> tuple[Manifest, dict[str, bytes]]:
    """Return the completed manifest, and the version's files by name."""
    data = safetensors.numpy.save(dict(weights))
    digest = hashlib.sha256(data).hexdigest()
    manifest = manifest.model_copy(
        update={"version": version, "created": datetime.now(UTC), "weights_sha256": digest}
    )
    text = manifest.model_dump_json(indent=2).encode() + b"\n"
    return manifest, {WEIGHTS_FILE: data, MANIFEST_FILE: text}


def parse_manifest(read: Callable[[str], bytes], place: str) -> Manifest:
    """Read a manifest. `read` returns a file by name, and `place` is for error messages."""
    with _reading(place):
        fields = json.loads(read(MANIFEST_FILE))
        if fields["format_version"] > FORMAT_VERSION:
            raise ModelError(
                f"the model in {place} has format {fields['format_version']}, and this release "
                f"reads up to {FORMAT_VERSION}; upgrade raise-scheduler"
            )
        return Manifest.model_validate(fields)


def parse_model(read: Callable[[str], bytes], place: str) -> StoredModel:
    manifest = parse_manifest(read, place)
    with _reading(place):
        data = read(WEIGHTS_FILE)
        if hashlib.sha256(data).hexdigest() != manifest.weights_sha256:
            raise ModelError(f"{place}/{WEIGHTS_FILE} is damaged: it does not match its checksum")
        return StoredModel(manifest, safetensors.numpy.load(data))


def _reader(folder: Path) -> tuple[Callable[[str], bytes], str]:
    return lambda name: (folder / name).read_bytes(), str(folder)


@contextmanager
def _reading(place: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"no model in {place}: {error.strerror}: {error.filename}") from error
    except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise ModelError(f"the model in {place} is damaged: {error}") from error


def _write_durably(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
