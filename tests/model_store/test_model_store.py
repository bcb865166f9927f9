import numpy as np
import pytest

from model_store import Manifest, ModelStore, read_model

MANIFEST = Manifest(kind="raise", feature_version=1, settings={}, seed=7, command="train")


def weights(value):
    return {"w": np.full(3, value, np.float32)}


def test_versions_count_up_and_read_back(tmp_path):
    store = ModelStore(tmp_path / "models")
    assert store.publish(MANIFEST, weights(1), after=4).version == 5
    assert store.publish(MANIFEST, weights(2)).version == 6
    assert store.load(5).weights["w"].tolist() == [1, 1, 1]
    assert read_model(store.folder).manifest.version == 6
    assert read_model(store.path(5)).manifest.seed == 7


def test_a_write_that_fails_halfway_leaves_no_version(tmp_path, monkeypatch):
    store, writes = ModelStore(tmp_path), iter([None])

    def full_disk(descriptor):
        if next(writes, "full"):
            raise OSError("no space left")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        store.publish(MANIFEST, weights(1))
    assert list(tmp_path.iterdir()) == []


def test_pruning_keeps_the_newest(tmp_path):
    store = ModelStore(tmp_path)
    for value in range(4):
        store.publish(MANIFEST, weights(value))
    store.prune(keep=2, sparing=1)
    assert store.versions() == [1, 3, 4]
    store.prune(keep=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["v000003", "v000004"]
