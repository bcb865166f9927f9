import json

import pytest

from model_store import ModelError
from service.models.loading import Model
from service.models.pool_models import PoolModels
from service.models.records import Progress
from service.models.served import ServedModels
from service.policies.architecture import Architecture
from support.builders import publish, ruined, untrained_networks

SMALL = Architecture(members=1, actor_hidden=4, critic_hidden=4)


@pytest.fixture
def models(tmp_path):
    return PoolModels(tmp_path, Model.load())


def test_a_pool_passes_over_a_damaged_version(models):
    folder = models.store("p").folder
    for _ in range(3):
        publish(folder, untrained_networks(SMALL))
    (folder / "v000003" / "weights.safetensors").write_bytes(b"")
    assert models.incumbent("p").manifest.version == 2
    assert (models.damaged_count("p"), models.damaged_count("another pool")) == (1, 0)
    assert models.incumbent("another pool") is models.base

    publish(folder, untrained_networks(SMALL))
    models.store("p").prune(keep=1)
    assert (models.incumbent("p").version, models.damaged_count("p")) == (4, 0)


def test_any_pool_name_has_its_own_folder_inside_the_data_folder(tmp_path, models):
    folders = [models.store(name).folder for name in ("a", "A", "../a", "..", "é" * 256, "a/b")]
    assert {folder.parent for folder in folders} == {tmp_path / "models" / "raise"}
    assert len({folder.name.lower() for folder in folders}) == len(folders)


def test_a_fallback_and_a_pin_do_not_pass_to_another_model(tmp_path, models):
    models.write("p", Progress(overruled_weights=models.base.manifest.weights_sha256))
    assert ServedModels(models, is_learning=False)["p"].overruled
    publish(tmp_path / "own", untrained_networks(Architecture(members=1)))
    assert not ServedModels(PoolModels(tmp_path, Model.load(tmp_path / "own")), True)["p"].overruled

    ServedModels(models, is_learning=True).pin("p", 1)
    publish(tmp_path / "own", untrained_networks(Architecture(members=1)))
    assert not ServedModels(PoolModels(tmp_path, Model.load(tmp_path / "own")), True)["p"].pinned


def test_a_version_that_is_restored_can_be_pinned(models):
    models.publish("p", models.base, ruined(models.base.weights), {})
    path = models.store("p").path(2) / "weights.safetensors"
    path.rename(backup := path.with_suffix(".backup"))
    served = ServedModels(models, is_learning=True)
    assert served["p"].model.version == 1
    backup.rename(path)
    served.pin("p", 2)
    assert served["p"].model.version == 2


def test_changed_settings_are_not_kept_in_a_published_version(tmp_path):
    changed = PoolModels(
        tmp_path, Model.load(changes=["gate.enabled=false", "architecture.members=3"])
    )
    changed.publish("p", changed.base, changed.base.weights, {})
    profile = PoolModels(tmp_path, Model.load()).incumbent("p").profile
    assert (profile.gate.enabled, profile.architecture.members) == (True, 3)


def test_a_damaged_record_reads_as_new_and_a_newer_one_is_refused(models):
    models.write("p", Progress(windows=3))
    path = models.store("p").folder / "learner.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    with pytest.raises(ModelError, match="upgrade"):
        models.read("p", Progress)
    path.write_text("{")
    assert models.read("p", Progress) == Progress()
