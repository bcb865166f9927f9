"""Listing, pinning and rolling back, and the gate in a real server."""

from contextlib import closing

import pytest

from service.models.loading import Model
from service.models.pool_models import PoolModels
from service.policies.rules import EFT
from simulator_client.replay.pool_client import PoolClient
from simulator_client.replay.runs import run_over_http
from support.builders import ruined, stream
from support.pools import QUICK_LEARNING
from support.processes import metric, post, run_command, run_json, wait_for


def with_versions(data_dir, count):
    models = PoolModels(data_dir, Model.load())
    for _ in range(count):
        models.publish("default", models.incumbent("default"), models.base.weights, {})
    return models


def states(listing):
    return [version["state"] for version in listing["versions"]]


def test_the_command_pins_and_rolls_back_and_a_restart_keeps_that(start_server, tmp_path):
    with_versions(tmp_path / "data", 2)
    server = start_server("--api-key", "key")
    flags = ["--url", server.url, "--api-key", "key"]
    server.client.headers["Authorization"] = "Bearer key"
    server.post("/machines", machines=[{"id": "m"}])

    def answering(task):
        return server.post("/assign", task_id=task, task={})["model_version"]

    assert states(run_json("models", *flags)) == ["kept", "kept", "in_use"]
    assert "uses version 1, pinned" in run_command("models", "pin", 1, *flags).stdout
    assert (answering("a"), metric(server.client, "raise_model_pinned")) == (1, 1)
    refused = run_command("models", "rollback", *flags)
    assert (refused.returncode, "unpin it first" in refused.stderr) == (1, True)
    assert run_json("models", "unpin", *flags)["version"] == 3
    assert states(run_json("models", "rollback", *flags)) == ["kept", "in_use", "withdrawn"]
    assert answering("b") == 2

    server.kill()
    assert start_server().status()["model"]["version"] == 2


def test_an_operator_sees_which_part_has_learned(open_client, tmp_path):
    models = with_versions(tmp_path, 1)
    models.publish("default", models.base, models.base.parts["dispatch"].weights, {}, "dispatch")
    client = open_client()
    versions = client.get("/models").json()["versions"]
    assert [each["learned_part"] for each in versions] == [None, "assign", "dispatch"]
    shown = {"actors": 5, "falling_back": False}
    assert client.get("/status").json()["model"]["parts"] == {
        "assign": {**shown, "features": "default", "learned": False},
        "dispatch": {**shown, "features": "dispatch", "learned": True},
    }


def test_a_repeated_rollback_withdraws_nothing_more(open_client, tmp_path):
    models, client = with_versions(tmp_path, 2), open_client()
    assert post(client, "/models/rollback", version=2)["version"] == 1
    models.publish("default", models.base, models.base.weights, {})
    listing = post(client, "/models/rollback", version=2)
    assert states(listing) == ["kept", "withdrawn", "withdrawn", "in_use"]


@pytest.mark.parametrize(
    ("path", "version", "status", "code"),
    [
        ("/models/pin", 9, 404, "unknown_model"),
        ("/models/pin", 2, 409, "model_unusable"),
        ("/models/pin", "latest", 422, "invalid_request"),
        ("/models/rollback", 1, 409, "no_earlier_model"),
        ("/models/pin?pool=typo", 1, 404, "unknown_pool"),
    ],
)
def test_a_refusal_changes_nothing(open_client, tmp_path, path, version, status, code):
    store = with_versions(tmp_path, 2).store("default")
    (store.path(2) / "weights.safetensors").write_bytes(b"")
    client = open_client()
    response = client.post(path, json={"version": version})
    assert (response.status_code, response.json()["code"]) == (status, code)
    listing = client.get("/models").json()
    assert (listing["version"], listing["pinned"]) == (3, False)


def test_a_rule_has_no_models(open_client):
    assert open_client(policy="eft").get("/models").json()["code"] == "no_models"


def test_a_server_falls_back_to_eft_and_shows_why(start_server, store_flags, pool_models):
    pool_models.publish("p", pool_models.base, ruined(pool_models.base.weights), {})
    changes = [f"--set={change}" for change in QUICK_LEARNING]
    server = start_server(*changes, "--learner", "thread", "--learner-cpu", 1, *store_flags)
    with closing(PoolClient(server.url, "p")) as client:
        run_over_http(stream(10, rate=9), client, [EFT], lambda *_: None)
    wait_for(lambda: server.status("p")["model"]["falling_back"], "the gate's verdict")
    assert server.post("/assign", "p", task_id="a", task={})["policy"] == "eft"

    def figure(name, **labels):
        return metric(server.client, f"raise_{name}", **labels)

    assert figure("model_falling_back", pool="p") == 1
    assert figure("gate_last_ratio", comparison="incumbent_over_eft") > 1.1
    assert figure("gate_verdicts_total") > figure("gate_verdicts_total", outcome="promoted") == 0
    assert figure("learner_decisions_total", source="replayed") >= 100
    assert figure("learner_last_replay", statistic="entropy") > 0
    assert (
        figure("votes_total") / 2
        < figure("votes_followed_total", actor="4")
        <= figure("votes_total")
    )
    printed = run_command("models", "--url", server.url, "--pool", "p").stdout
    assert "loses to a rule, which answers for assign" in printed
    assert "incumbent over eft" in printed
