import json
import pickle

import pytest

from model_store import SHIPPED_MODELS, ModelError, ModelStore, read_model
from service.core.errors import InvalidInputError
from service.models.loading import Model, load_policy
from service.models.parts import parts_of
from service.models.profiles import EVOLUTION_PROFILES, PROFILES
from service.models.registry import FEATURE_VERSIONS, with_other_part
from service.policies.architecture import Architecture
from support.builders import decisions_of, publish, stream, untrained_networks

SMALL = Architecture(members=1, actor_hidden=4, critic_hidden=4)


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda f: (f / "weights.safetensors").write_bytes(pickle.dumps({})), "checksum"),
        (lambda f: (f / "weights.safetensors").unlink(), "weights.safetensors"),
        (lambda f: (f / "manifest.json").write_text("{"), "damaged"),
        (lambda f: edit_manifest(f, format_version=2), "upgrade"),
        (lambda f: edit_manifest(f, feature_version=3), "upgrade"),
        (lambda f: edit_manifest(f, feature_version=2), "has no 'dispatch'"),
        (lambda f: edit_manifest(f, kind="planner"), "of the kind 'planner'"),
        (lambda f: edit_manifest(f, settings={}), "does not fit"),
    ],
)
def test_an_unusable_model_is_refused_clearly(tmp_path, damage, words):
    publish(tmp_path, untrained_networks(SMALL))
    damage(tmp_path / "v000001")
    with pytest.raises(ModelError, match=words):
        Model.load(tmp_path)


def test_a_model_loads_only_if_its_kind_lists_its_feature_version(monkeypatch):
    monkeypatch.setitem(FEATURE_VERSIONS, "gphh", {2})
    folders = None, SHIPPED_MODELS / "raise-dispatch"
    assert [Model.load(at).manifest.feature_version for at in folders] == [1, 2]
    with pytest.raises(ModelError, match="features of version 1"):
        load_policy("gphh")


@pytest.mark.parametrize(
    ("policy", "profile"),
    [
        ("raise", "default"),
        ("raise-dispatch", "dispatch"),
        ("raise-paper", "paper"),
        *((n, n) for n in ("goodrl", "gphh", "erl-dws")),
    ],
)
def test_each_shipped_model_was_trained_with_its_profile(policy, profile):
    stored = read_model(SHIPPED_MODELS / policy)
    manifest, [(settings, _)] = stored.manifest, parts_of(stored).values()
    assert manifest.command.startswith("raise-scheduler train")
    expected = (PROFILES | EVOLUTION_PROFILES)[profile].model_dump()
    if profile in ("default", "dispatch", "goodrl"):
        expected["update"]["max_gradient_norm"] = settings["update"]["max_gradient_norm"]
        assert expected["update"]["max_gradient_norm"] > 0
    assert settings == expected
    assert ModelStore(SHIPPED_MODELS / policy).versions() == [manifest.version]


@pytest.mark.parametrize("change", ["members=6", "actor_hidden=32", "critic_hidden=16"])
def test_an_architecture_that_the_weights_do_not_have_is_refused(change):
    with pytest.raises(ModelError, match="does not fit"):
        load_policy("raise", changes=[f"architecture.{change}"])


@pytest.mark.parametrize(
    ("change", "cause"), [("members=9", "only 5 members"), ("features=dispatch", "only train")]
)
def test_such_a_refusal_says_what_is_allowed(change, cause):
    with pytest.raises(ModelError, match=cause):
        load_policy("raise", changes=[f"architecture.{change}"])


def test_each_part_keeps_its_scores_when_the_other_is_trained():
    assign, dispatch = (read_model(SHIPPED_MODELS / name) for name in ("raise", "raise-dispatch"))
    own, other = (each.manifest.scores["test_ensemble"] for each in (dispatch, assign))
    once = with_other_part(dispatch, assign)
    for scores in (once.manifest.scores, with_other_part(dispatch, once).manifest.scores):
        assert (scores["test_ensemble"], scores["assign_test_ensemble"]) == (own, other)
    scores = with_other_part(assign, once).manifest.scores
    assert (scores["test_ensemble"], scores["dispatch_test_ensemble"]) == (other, own)


def test_the_ensembles_size_is_a_setting():
    policy = load_policy("raise", changes=["architecture.members=3"])
    assert {len(decision.votes) for decision in decisions_of(policy, stream(1))} == {3}


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("rasie", [], "use one of raise"),
        ("eft", ["voting.aggregation=value"], "no settings"),
        ("raise", ["voting.aggregation=mean"], "voting.aggregation"),
        ("raise", ["gate.margin=nan"], "gate.margin"),
    ],
)
def test_a_wrong_choice_is_named(name, changes, words):
    with pytest.raises(InvalidInputError, match=words):
        load_policy(name, changes=changes)
