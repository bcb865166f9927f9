import json
import pickle

import numpy as np
import pytest

from model_store import SHIPPED_MODELS, Manifest, ModelError, ModelStore, read_model
from service.models.loading import Model
from service.models.pool_models import PoolModels
from service.models.profiles import EVOLUTION_PROFILES, PROFILES
from service.policies.architecture import Architecture
from support.builders import publish, untrained_networks

MANIFEST = Manifest(kind="raise", feature_version=1, settings={}, seed=7, command="train")
SMALL = Architecture(members=1, actor_hidden=4, critic_hidden=4)


def weights(value):
    return {"w": np.full(3, value, np.float32)}


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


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


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda f: (f / "weights.safetensors").write_bytes(pickle.dumps({})), "checksum"),
        (lambda f: (f / "weights.safetensors").unlink(), "weights.safetensors"),
        (lambda f: (f / "manifest.json").write_text("{"), "damaged"),
        (lambda f: edit_manifest(f, format_version=2), "upgrade"),
        (lambda f: edit_manifest(f, feature_version=2), "upgrade"),
        (lambda f: edit_manifest(f, kind="planner"), "of the kind 'planner'"),
        (lambda f: edit_manifest(f, settings={}), "does not fit"),
    ],
)
def test_an_unusable_model_is_refused_clearly(tmp_path, damage, words):
    publish(tmp_path, untrained_networks(SMALL))
    damage(tmp_path / "v000001")
    with pytest.raises(ModelError, match=words):
        Model.load(tmp_path)


def test_a_pool_passes_over_a_damaged_version(tmp_path):
    models = PoolModels(tmp_path, Model.load())
    folder = models.store("p").folder
    for _ in range(3):
        publish(folder, untrained_networks(SMALL))
    (folder / "v000003" / "weights.safetensors").write_bytes(b"")
    assert models.incumbent("p").manifest.version == 2
    assert models.incumbent("another pool") is models.base


def test_any_pool_name_has_its_own_folder_inside_the_data_folder(tmp_path):
    models = PoolModels(tmp_path, Model.load())
    folders = [models.store(name).folder for name in ("a", "A", "../a", "..", "é" * 256, "a/b")]
    assert {folder.parent for folder in folders} == {tmp_path / "models" / "raise"}
    assert len({folder.name.lower() for folder in folders}) == len(folders)


@pytest.mark.parametrize(
    ("policy", "profile"),
    [
        ("raise", "default"),
        ("raise-paper", "paper"),
        *((n, n) for n in ("goodrl", "gphh", "erl-dws")),
    ],
)
def test_each_shipped_model_was_trained_with_its_profile(policy, profile):
    manifest = read_model(SHIPPED_MODELS / policy).manifest
    assert manifest.command.startswith("raise-scheduler train")
    expected = (PROFILES | EVOLUTION_PROFILES)[profile].model_dump()
    if profile in ("default", "goodrl"):
        expected["update"]["max_gradient_norm"] = manifest.settings["update"]["max_gradient_norm"]
        assert expected["update"]["max_gradient_norm"] > 0
    assert manifest.settings == expected
    assert ModelStore(SHIPPED_MODELS / policy).versions() == [manifest.version]
