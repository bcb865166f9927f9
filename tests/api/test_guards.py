import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import redis
from fastapi.routing import iter_route_contexts

from service.api.bodies import MAX_BODY_BYTES
from service.core import commands, limits
from service.runtime import scheduler
from support.processes import metric, post, run_command, wait_for

HOSTILE = '=1+1 <img src=x>"\\\n{}%s'


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_every_route_but_health_needs_a_key_and_a_read_key_only_reads(open_client):
    client = open_client(api_key=("old", "new"), read_key=("look",), policy="eft")
    declared = iter_route_contexts(client.app.routes)
    routes = [(m, r.path) for r in declared for m in r.methods if m != "HEAD"]
    assert len(routes) > 20
    for method, path in [*routes, ("GET", "/nowhere"), ("POST", "/healthz/")]:
        refused = {
            key: client.request(method, path, headers=bearer(key)).status_code
            for key in ("", "ne", "look", "old", "new")
        }
        if path in ("/healthz", "/readyz"):
            assert {*refused.values()} == {200}
            continue
        assert refused[""] == refused["ne"] == client.request(method, path).status_code == 401
        assert refused["old"] == refused["new"] not in (401, 403)
        assert refused["look"] == (refused["new"] if method == "GET" else 403)


def test_a_browsers_password_only_reads(open_client):
    client = open_client(api_key=("full",), policy="eft")
    assert client.get("/").headers["WWW-Authenticate"].startswith("Basic")
    assert client.get("/", auth=("anyone", "full")).status_code == 200
    assert client.get("/", headers={"Authorization": "Basic é".encode()}).status_code == 401
    assert client.post("/models/unpin", auth=("anyone", "full")).status_code == 403


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        # It is refused before it listens.
        (["--host", "0.0.0.0"], "--allow-no-key"),
        (["--read-key", "k"], "add an --api-key"),
        (["--api-key", ""], "--api-key is empty"),
        (["--advertise-url", "replica:8000"], "http://HOST:PORT"),
    ],
)
def test_an_unsafe_start_is_refused(flags, words, tmp_path):
    result = run_command("serve", "--port", 0, *flags, cwd=tmp_path)
    assert (result.returncode, words in result.stderr) == (2, True)
    assert not [*tmp_path.iterdir()]


def test_each_limit_is_refused_by_name_and_changes_nothing(open_client, monkeypatch):
    client = open_client(policy="eft")
    post(client, "/machines", machines=[{"id": "m1"}, {"id": "m2"}])
    post(
        client, "/workflows", id="w", open=True, tasks=[{"id": "a"}, {"id": "b", "parents": ["a"]}]
    )
    before = client.get("/status").json()

    def refusal(path, **body):
        response = client.post(path, json=body)
        assert response.status_code == 422
        return response.json()["detail"]

    # They are counted before they are read, so these need not even be tasks.
    assert "250,001 tasks" in refusal("/workflows", id="x", tasks=[0] * (limits.MAX_TASKS + 1))
    assert "10,001 machines" in refusal("/machines", machines=[0] * (limits.MAX_MACHINES + 1))
    assert "events in one" in refusal("/events", events=[0] * (limits.MAX_TASKS + 1))
    assert "4096 characters" in refusal("/assign", task_id="x" * 4097, task={})
    assert "256 characters" in refusal(f"/machines?pool={'x' * 257}", machines=[{"id": "m"}])
    assert "slots in one pool" in refusal(
        "/machines", machines=[{"id": str(n), "slots": 4096} for n in range(245)]
    )
    assert "more" not in refusal("/assign", task_id="t", task={"candidates": [0] * 1000})
    assert "1,000 fields" in refusal(
        "/assign", task_id="t", task=dict.fromkeys(map(str, range(1000)))
    )
    too_long = {"Content-Length": str(MAX_BODY_BYTES + 1)}
    assert client.post("/workflows", headers=too_long).status_code == 413

    inline = [{"task_id": "c", "task": {"parents": [0] * (limits.MAX_EDGES + 1)}}]
    assert "2,000,001 parents in one request" in refusal("/assign/batch", tasks=inline)
    monkeypatch.setattr(limits, "MAX_EDGES", 2)
    late = {"id": "c", "parents": ["a", "b"]}
    assert "3 dependencies in one workflow" in refusal("/tasks", workflow_id="w", tasks=[late])
    monkeypatch.setattr(limits, "MAX_TASKS", 2)
    assert "3 tasks in one workflow" in refusal("/assign", workflow_id="w", task_id="c", task={})
    monkeypatch.setattr(commands, "MAX_MACHINES", 2)
    assert "3 machines in one pool" in refusal("/machines", machines=[{"id": "m3"}])
    monkeypatch.setattr(scheduler, "MAX_POOLS", 1)
    assert "DELETE /pool" in refusal("/machines?pool=second", machines=[{"id": "m"}])
    assert client.get("/status").json() == before

    assert client.delete("/pool").status_code == 422
    client.delete("/pool?pool=default")
    post(client, "/machines?pool=second", machines=[{"id": "m"}])


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_logs_hold_no_secret_and_ids_stay_text(start_server, redis_server, log_format):
    with redis.Redis.from_url(redis_server.url) as admin:
        admin.config_set("requirepass", "redis-secret")
    url = redis_server.url.replace("//", "//:redis-secret@")
    flags = ["--redis-url", url, "--api-key", "api-secret", "--log-format", log_format]
    server = start_server(*flags, "--policy", "eft")
    assert server.client.get("/status", headers=bearer("wrong-secret")).status_code == 401
    server.client.headers.update(bearer("api-secret"))
    server.client.post("/machines", params={"pool": HOSTILE}, json={"machines": [{"id": HOSTILE}]})
    assert metric(server.client, "raise_machines", pool=HOSTILE) == 1
    server.client.delete("/pool", params={"pool": HOSTILE})
    redis_server.kill()
    refused = server.client.get("/readyz")
    assert refused.status_code == 503
    log = server.log.read_text()
    assert "secret" not in log + refused.text
    if log_format == "json":
        events = [
            (each.get("event"), each.get("pool")) for each in map(json.loads, log.splitlines())
        ]
        assert {("pool_deleted", HOSTILE), ("store_down", None)} <= {*events}
    else:
        assert repr(HOSTILE) in log
        assert all(line.startswith("20") for line in log.splitlines())


def test_a_child_process_gets_the_redis_password_but_does_not_show_it(start_server, redis_server):
    with redis.Redis.from_url(redis_server.url) as admin:
        admin.config_set("requirepass", "redis-secret")
    url = redis_server.url.replace("//", "//:redis-secret@")
    server = start_server("--redis-url", url, "--policy", "eft", "--snapshot-every", 1)
    server.post("/machines", machines=[{"id": str(number)} for number in range(100)])
    children = psutil.Process(server.process.pid).children

    def snapshot_commands():
        commands = (" ".join(child.cmdline()) for child in children())
        return [command for command in commands if "snapshot_process" in command]

    [command] = wait_for(snapshot_commands, "the snapshot's process")
    assert "secret" not in command
    wait_for(lambda: metric(server.client, "raise_snapshots_total", outcome="taken"), "a snapshot")


def test_a_wrong_redis_url_is_not_echoed(tmp_path):
    result = run_command("serve", "--port", 0, "--redis-url", "redis://:se/cret@x", cwd=tmp_path)
    assert "cannot read the Redis URL" in result.stderr
    assert "'se'" not in result.stderr


def test_a_name_in_a_csv_file_is_not_a_formula(tmp_path):
    (tmp_path / "=cmd.xml").write_text('<adag><job id="a" runtime="1"/></adag>')
    flags = ["--policy", "eft", "-n", 1, "--flowtimes", "out.csv"]
    assert run_command("simulate", "=cmd.xml", *flags, cwd=tmp_path).returncode == 0
    assert (tmp_path / "out.csv").read_text().splitlines()[1].startswith("'=cmd,")


def test_schemathesis_finds_no_server_error(start_server, tmp_path):
    """`EXAMPLES=300` makes it the long run."""
    server = start_server("--learner", "off")
    server.post("/machines", machines=[{"id": "0"}, {"id": "1", "slots": 2}])
    server.post("/workflows", id="0", open=True, tasks=[{"id": "0"}, {"id": "1"}])
    # Most requests then go to a pool in which their ids mean something. None waits for long.
    (tmp_path / "schemathesis.toml").write_text(
        '[dictionaries.pools]\nvalues = ["default"]\n'
        '[parameters]\npool = { dictionary = "pools", probability = 0.8 }\n'
        '"body.wait" = 0.01\n'
    )
    examples = os.environ.get("EXAMPLES")
    options = ["--checks", "not_a_server_error", "--seed", "1", "--max-examples", examples or "8"]
    options += [] if examples else ["--phases", "fuzzing"]
    program = Path(sys.executable).with_name("schemathesis")
    result = subprocess.run(
        [program, "run", f"{server.url}/openapi.json", *options, "--request-timeout", "120"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        env={"NO_PROXY": "*", "PYTHONPATH": os.environ["PYTHONPATH"]},
    )
    print(result.stdout[-600:])
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr
    assert metric(server.client, "raise_errors_total", code="internal_error") == 0
    assert metric(server.client, "raise_errors_total", code="invalid_request") > 10
