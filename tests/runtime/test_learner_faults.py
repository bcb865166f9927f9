import signal

import numpy as np
import psutil
from fastapi.testclient import TestClient

from service.api.app import create_app
from service.learning.online import window_update
from service.settings import Settings
from support.processes import has_ended, metric, post, wait_for

UNGATED = ("gate.enabled=false", "replay.windows=0")


def ask(client, numbers):
    post(client, "/machines", machines=[{"id": "m1", "speed": 1}, {"id": "m2", "speed": 2}])
    answers = [post(client, "/assign", task_id=str(n), task={"workload": n}) for n in numbers]
    return {(answer["policy"], answer["model_version"]) for answer in answers}


def test_a_hung_learner_is_replaced_and_even_a_stopped_one_ends_with_the_server(start_server):
    server = start_server("--window", 8, "--learner-timeout", 1)
    ask(server.client, range(10))
    children = psutil.Process(server.process.pid).children
    [first] = wait_for(children, "the learner")
    # Stopping it before its `exec` would block the server's thread that starts it.
    wait_for(lambda: "service.runtime.learner_process" in first.cmdline(), "its program")
    first.send_signal(signal.SIGSTOP)
    assert ask(server.client, range(10, 20)) == {("raise", 1)}
    [second] = wait_for(lambda: [child for child in children() if child != first], "another")
    assert has_ended(first)
    assert metric(server.client, "raise_learner_restarts_total") >= 1
    assert metric(server.client, "raise_learner_windows_waiting") > 2
    wait_for(lambda: has_ended(second) or second.nice() == 19, "it to begin")
    if not has_ended(second):
        second.send_signal(signal.SIGSTOP)
    server.kill()
    wait_for(lambda: has_ended(second), "it to end")


def test_weights_that_are_not_finite_are_never_served(tmp_path, monkeypatch):
    update, poisoned = window_update.WindowUpdater.update, []

    def poison_once(self, *arguments):
        statistics = update(self, *arguments)
        if not poisoned:
            poisoned.append(next(self.networks.parameters()).data.fill_(np.nan))
        return statistics

    monkeypatch.setattr(window_update.WindowUpdater, "update", poison_once)
    settings = Settings(
        data_dir=tmp_path, learner="thread", window=8, changes=UNGATED, learner_cpu=1
    )
    with TestClient(create_app(settings)) as client:
        ask(client, range(10))
        wait_for(lambda: metric(client, "raise_learner_failures_total") == 1, "the failure")
        assert ask(client, range(10, 14)) == {("raise", 1)}
        ask(client, range(14, 20))
        wait_for(lambda: metric(client, "raise_model_version") == 2, "learning to go on")
        assert ask(client, range(20, 22)) == {("raise", 2)}


def test_a_damaged_model_falls_back_to_the_last_good_one(pool_models, redis_url, tmp_path):
    for _ in range(2):
        pool_models.publish("default", pool_models.base, pool_models.base.weights, {})
    repository = pool_models.store("default")
    if redis_url:
        repository.write("v000003/weights.safetensors", b"cut short")
    else:
        (repository.path(3) / "weights.safetensors").write_bytes(b"cut short")
    settings = Settings(data_dir=tmp_path / "data", redis_url=redis_url, learner="off")
    with TestClient(create_app(settings)) as client:
        post(client, "/machines", machines=[{"id": "m1"}])
        assert ask(client, range(2)) == {("raise", 2)}
        assert metric(client, "raise_models_damaged") == 1
        states = [version["state"] for version in client.get("/models").json()["versions"]]
        assert states == ["kept", "in_use", "damaged"]

        assert client.delete("/pool?pool=default").json() == {"deleted": True}
        assert ask(client, range(2)) == {("raise", 1)}
        assert client.get("/status").json()["assignments"] == 2
