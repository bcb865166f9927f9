import asyncio
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distributions
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest

import raise_client
from raise_client import AsyncClient, Client, bodies

ROOT = Path(__file__).resolve().parents[2]
GUIDE = ROOT / "docs/guides/own-engine.md"


class Awaited:
    """An AsyncClient that is called as a blocking one."""

    def __init__(self, *arguments, **options):
        self.client, self.runner = AsyncClient(*arguments, **options), asyncio.Runner()

    def __getattr__(self, name):
        return lambda *a, **k: self.runner.run(getattr(self.client, name)(*a, **k))

    def close(self):
        self.runner.run(self.client.close())
        self.runner.close()


@pytest.fixture(params=[Client, Awaited], ids=["sync", "async"])
def connect(request):
    clients = []
    yield lambda *a, **k: clients.append(request.param(*a, **k)) or clients[-1]
    for client in clients:
        client.close()


@contextmanager
def scripted(*replies):
    """A server that gives these replies in turn. "drop" closes; "hang" and "drip" never end."""
    seen, replies, over = [], list(replies), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            seen.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
            reply = replies.pop(0)
            if reply == "wait":
                over.wait(0.4)
                reply = replies.pop(0)
            if reply == "hang":
                over.wait()
            elif reply == "drip":
                self.send_response(200)
                self.end_headers()
                with suppress(ConnectionError):
                    while not over.wait(0.01):
                        self.wfile.write(b" ")
            elif reply != "drop":
                status, body, *headers = reply
                self.send_response(status)
                for header in headers:
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            over.set()
            server.shutdown()


DOWN = (503, {"code": "store_unavailable", "detail": "the store is down"})


@pytest.mark.parametrize("name", ["w/1 #é?%41", "..", "a\nb"])
def test_a_workflow_runs_through_every_method(connect, service, pool, name):
    client = connect(service.url + "/", pool=pool)
    machines = ({"id": f"m{speed}", "speed": speed} for speed in np.array([1, 4]))
    assert client.declare_machines(machines, clock="virtual")["clock"] == "virtual"
    client.submit_workflow(name, [{"id": "a", "workload": 40}], open=True, time=0)
    client.add_tasks(name, [{"id": "b", "workload": 8, "parents": {"a"}}])
    first = client.assign(name, "a", explain=True)
    assert (first["machine_id"], first["expected_finish"]) == ("m4", 10)
    assert len(first["explanation"]["candidates"]) == 2
    client.report([{"type": "task_finished", "workflow_id": name, "task_id": "a", "time": 10}])
    [second] = client.assign_batch([{"workflow_id": name, "task_id": "b"}])["assignments"]
    assert second["expected_start"] == 10
    client.report(
        [
            {"type": "task_finished", "workflow_id": name, "task_id": "b", "time": 15},
            {"type": "workflow_closed", "workflow_id": name},
        ]
    )
    assert client.workflow(name)["flowtime"] == client.gain()["observed"] == 15
    assert client.sync([{"id": "m1", "speed": 1}], [])["changes"] == 1
    assert [machine["id"] for machine in client.status()["machines"]] == ["m1"]
    assert client.request("/models")["version"] == 1
    assert [client.delete_pool()["deleted"] for _ in range(2)] == [True, False]


def test_a_shared_cluster_runs_through_every_method(connect, service, pool):
    client, owner = connect(service.url, pool=pool), "équipe & co"
    client.set_shares(MappingProxyType({owner: 3}))
    assert client.pool_settings()["shares"] == {owner: 3}
    task = {"id": "t", "resources": {"gpu": np.int64(1)}}
    first = client.dispatch(
        engine="e",
        clock="virtual",
        machines=[{"id": "m", "resources": {"gpu": 1}}],
        workflows=[{"id": "w1", "tasks": [task], "owner": owner}],
        ready=[{"workflow_id": "w1", "task_id": "t"}],
    )
    assert first["assignments"][0]["gpus"] == [0]
    second = client.submit_workflow("w2", [task], owner=owner, priority=2, deadline=9, time=1)
    assert (second["owner"], second["priority"], second["deadline"]) == (owner, 2, 9)
    page = client.workflows(owner=owner, status="running", q="W", limit=1)
    rest = client.workflows(owner=owner, next=page["next"])
    assert [each["id"] for each in page["workflows"] + rest["workflows"]] == ["w2", "w1"]
    client.report([{"type": "workflow_cancelled", "workflow_id": "w1"}])
    told = client.dispatch(engine="e", after=first["cursor"], wait=60)
    assert told["cancel"] == [{"workflow_id": "w1", "task_id": "t"}]
    client.sync(None, [], engine="e")
    assert [each["id"] for each in client.workflows(status="running")["workflows"]] == ["w2"]


def test_a_wait_does_not_count_against_the_timeout_even_on_a_retry(connect):
    with scripted("wait", DOWN, "wait", (200, {"cursor": 1})) as (url, seen):
        assert connect(url, timeout=0.3).dispatch(wait=60) == {"cursor": 1}
    assert seen == [seen[0]] * 2


def test_each_refusal_has_its_class(connect, service, pool):
    client = connect(service.url, pool=pool)
    client.declare_machines([{"id": "m"}])
    with pytest.raises(raise_client.NotFoundError, match="no workflow 'w'"):
        client.assign("w", "a")
    with pytest.raises(raise_client.InvalidRequestError, match="sped"):
        client.declare_machines([{"id": "m", "sped": 1}])
    with pytest.raises(raise_client.InvalidRequestError, match="JSON"):
        client.declare_machines([{"id": "m", "speed": float("nan")}])
    with pytest.raises(raise_client.ConflictError) as refusal:
        client.assign(None, "t", task={"labels": ["gpu"]})
    error = pickle.loads(pickle.dumps(refusal.value))
    assert (error.status, error.code) == (409, "no_machine_fits")
    assert error.reasons == {"missing_labels": 1}


def test_a_lost_answer_and_an_outage_are_retried_with_the_same_request(connect):
    with scripted("drop", DOWN, (502, b"<html>"), (200, {"machine_id": "m"})) as (url, seen):
        assert connect(url).assign("w", "a") == {"machine_id": "m"}
    assert seen == [seen[0]] * 4


def test_retries_end(connect):
    with scripted(DOWN, DOWN) as (url, seen), pytest.raises(raise_client.UnavailableError) as down:
        connect(url, retries=1).assign("w", "a")
    assert (down.value.code, len(seen)) == ("store_unavailable", 2)


@pytest.mark.parametrize(
    "reply",
    [(*DOWN, ("Retry-After", "600")), (500, b"oops"), (200, b"<html>")],
    ids=["asked to wait past the deadline", "a crash", "another program"],
)
def test_what_a_retry_cannot_mend_is_not_retried(connect, reply):
    with scripted(reply) as (url, seen), pytest.raises(raise_client.UnavailableError):
        connect(url).assign("w", "a")
    assert len(seen) == 1


@pytest.mark.parametrize("fault", ["hang", "drip"])
def test_a_stuck_replica_meets_the_deadline_and_the_next_call_tries_another(connect, fault):
    with scripted(fault) as (silent, _), scripted((200, {})) as (sound, _):
        client = connect([silent, sound], timeout=600)
        with pytest.raises(raise_client.DeadlineError):
            client.assign("w", "a", timeout=0.2)
        assert client.assign("w", "a") == {}


def test_the_owner_of_a_pool_is_remembered(connect):
    with scripted((200, {}), (200, {})) as (owner, seen):
        moved = (307, b"", ("Location", f"{owner}/prefix/assign?pool=default"))
        with scripted(moved) as (other, _):
            client = connect(other)
            client.assign("w", "a")
            client.report([])
    assert [path for path, _ in seen] == [f"/prefix/{p}?pool=default" for p in ("assign", "events")]


def test_the_api_key_is_sent(start_server):
    server = start_server("--api-key", "sécret", "--policy", "eft")
    for kind in (Client, Awaited):
        stranger, member = kind(server.url), kind(server.url, api_key="sécret")
        with pytest.raises(raise_client.UnauthorizedError):
            stranger.status()
        assert member.status()["policy"] == "eft"
        stranger.close()
        member.close()


@pytest.mark.parametrize(
    "arguments",
    [
        {"url": "127.0.0.1:8000"},
        {"url": "http://127.0.0.1:port"},
        {"url": "http://me:secret@127.0.0.1"},
        {"url": []},
        {"api_key": "a\nb"},
        {"timeout": 0},
    ],
    ids=str,
)
def test_a_wrong_setting_is_refused_at_once(arguments):
    with pytest.raises(raise_client.ConfigurationError) as refusal:
        Client(**{"url": "http://127.0.0.1:1", **arguments})
    assert "secret" not in str(refusal.value)


def test_the_types_have_the_services_own_fields(service):
    schemas = service.client.get("/openapi.json").json()["components"]["schemas"]
    twins = {
        **{name: f"{name}In" for name in ("Machine", "Input", "Task", "Offer", "MachineState")},
        **{name: f"{name}In" for name in ("TaskState", "WorkflowState")},
        **{name: f"{name}Out" for name in ("Machines", "Workflow", "Assignment", "Deferred")},
        **{name: f"{name}Out" for name in ("Unplaceable", "Batch", "Gain", "Status")},
        **{"MachineView": "MachineOut", "TaskView": "TaskOut", "AddedTasks": "TasksOut"},
        **{"Receipt": "EventsOut", "Synced": "SyncOut", "IgnoredEvent": "IgnoredEvent"},
        **{"Submission": "WorkflowIn", "Addition": "TasksIn", "Dispatched": "DispatchOut"},
        **{"WaitingFor": "WaitingForOut", "Workflows": "WorkflowsOut", "PoolSettings": "PoolOut"},
        **{name: name for name in ("Plan", "PlannedTask", "PlanChoice")},
        **{"Rental": "RentalIn", "Plans": "PlanAnswer"},
    }
    for ours, theirs in twins.items():
        assert getattr(bodies, ours).__annotations__.keys() == schemas[theirs]["properties"].keys()
    kinds = schemas["EventsIn"]["properties"]["events"]["items"]["discriminator"]["mapping"]
    assert {*bodies.EventType.__args__} == kinds.keys()


def test_the_slim_distribution_needs_nothing_of_the_server(service, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "raise_client", source, ignore=shutil.ignore_patterns("build"))
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index"]
    subprocess.run([*pip, "--no-build-isolation", "--target", site, source], check=True)
    [slim] = distributions(path=[str(site)])
    assert slim.version == service.client.get("/openapi.json").json()["info"]["version"]
    assert {re.match(r"\w+", r)[0] for r in slim.requires if "extra" not in r} == {
        "aiohttp",
        "urllib3",
        "yarl",
    }
    assert (site / "raise_client" / "py.typed").exists()
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "numba", "fastapi", "pydantic", "redis", "service"]))
import raise_client.dask, raise_client.parsl
print(raise_client.__file__, raise_client.Client({service.url!r}).status()["pool"])
"""
    paths = os.pathsep.join([str(site), *(p for p in sys.path if p.endswith("site-packages"))])
    printed = subprocess.check_output(
        [sys.executable, "-S", "-c", program], env={"PYTHONPATH": paths}, cwd=tmp_path, text=True
    )
    assert printed.split() == [str(site / "raise_client" / "__init__.py"), "default"]


def test_the_curl_commands_in_the_docs_run(service):
    page = GUIDE.read_text().partition("## Machines with their own queues")[2]
    script = "\n".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    script = script.replace("http://127.0.0.1:8000", service.url)
    environment = {"PATH": os.environ["PATH"]}
    printed = subprocess.check_output(["bash", "-e", "-c", script], env=environment, text=True)
    answers = [json.loads(line) for line in printed.splitlines()]
    assert len(answers) == script.count("\npost ")
    assert not [answer for answer in answers if "code" in answer or answer.get("ignored")]
    assert service.status("mine")["workflows"]["finished"] == 1


def test_the_engine_in_the_guide_runs_as_written(service, capsys):
    page = GUIDE.read_text().replace("http://127.0.0.1:8000", service.url)
    engine, _ = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec(engine, names)
    devices = re.findall(r"on gpu1 with GPUs \[(\d)\]", capsys.readouterr().out)
    assert (len(devices), devices[:4]) == (6, [*"0123"])
    assert names["service"].workflow(names["sweep"])["status"] == "finished"
    names["service"].close()
