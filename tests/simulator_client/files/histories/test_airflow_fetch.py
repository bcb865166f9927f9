"""Fetching a history: from a small server on loopback, and with AIRFLOW=1 from a real Airflow."""

import json
import os
import socket
import subprocess
import threading
from base64 import b64encode
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest
import urllib3
from airflow_documents import dag_run, instance, page, tasks

from examples.airflow.cluster import HERE, Cluster, Worker
from service.core.errors import InvalidInputError
from simulator_client.files.histories import airflow_client
from simulator_client.files.histories.airflow_api import fetch_airflow

RUN = "dags/etl/dagRuns/at%2012%3A00%2B01/taskInstances"
ROWS = [
    instance(*each, dag_run_id="at 12:00+01", **more)
    for each, more in [
        (("a", 0, 1), {}),
        (("b", 2, 3), {"map_index": 0}),
        (("b", 6, 7), {"map_index": 1, "try_number": 2}),
        (("b", 4, 5, "failed"), {"map_index": 1}),
    ]
]
RUNS = [dag_run(0, "at 12:00+01"), dag_run(0, "deleted"), dag_run(0, "now", "running")]
ANSWERS = {
    "version": {"version": "any"},
    "dags/~/dagRuns": {"dag_runs": RUNS, "total_entries": 3},
    "dags/etl/tasks": tasks({"a": "b", "b": ""}, mapped="b"),
    RUN: page(*ROWS[:3]),
    f"{RUN}/b/1/tries": page(*ROWS[2:]),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        server.paths.append(url.path)
        path = url.path.removeprefix(f"/airflow/api/v{server.version}/")
        wanted = {1: f"Basic {b64encode(b'me:secret').decode()}", 2: "Bearer secret-token"}
        if server.reply:
            server.reply(self)
        elif path not in ANSWERS:
            self.send(404, {})
        elif path != "version" and self.headers["Authorization"] != wanted[server.version]:
            self.send(401, {"detail": self.headers["Authorization"]})
        else:
            offset = dict(parse_qsl(url.query)).get("offset")
            # Pages are shorter than was asked.
            part = slice(int(offset), int(offset) + 2) if offset else slice(None)
            answer = ANSWERS[path].items()
            self.send(200, {k: v[part] if isinstance(v, list) else v for k, v in answer})

    def do_POST(self):
        login = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_right = login == {"username": "me", "password": "secret"}
        self.send(*((201, {"access_token": "secret-token"}) if is_right else (401, login)))

    def send(self, status, body, **headers):
        with suppress(ConnectionError):
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(airflow_client, "RETRIES", airflow_client.RETRIES.new(backoff_factor=0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.version, server.reply, server.paths = 2, None, []
        server.url = f"http://127.0.0.1:{server.server_port}/airflow"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def refusal(url, token=None, user=None, password=None, days=7):
    with pytest.raises(InvalidInputError) as caught:
        fetch_airflow(url, token, user, password, days)
    assert "secret" not in caught.value.detail
    return caught.value.detail


@pytest.mark.parametrize(
    ("version", "credentials"),
    [(2, ["secret-token\n", None, None]), (2, [None, "me", "secret"]), (1, [None, "me", "secret"])],
)
def test_pages_tries_and_edges_are_fetched(server, version, credentials):
    server.version = version
    history = fetch_airflow(f"{server.url}/api/v{version}/", *credentials, 7)
    assert [(task.id, task.failed, task.parents) for task in history.runs[0].tasks] == [
        ("a", False, ()),
        ("b[0]", False, ("a",)),
        ("b[1]", True, ("a",)),
        ("b[1]", False, ("a",)),
    ]
    assert history.notes == [
        "1 run that had not ended left out",
        "1 run that Airflow lists but does not find left out",
    ]


def test_wrong_credentials_are_refused_and_never_quoted(server):
    assert "401; give a token" in refusal(server.url)
    assert "401; check the credentials" in refusal(server.url, "wrong-secret")
    assert "401; check the credentials" in refusal(server.url.replace("//", "//me:secret2@"))
    assert "such characters" in refusal(server.url, "secret\nmore")
    assert "not a URL" in refusal(server.url.replace("//", "//me:secret/2@"))
    assert "above 0" in refusal(server.url, days=0)


def test_a_redirect_is_not_followed(server):
    server.reply = lambda handler: handler.send(307, {}, Location="/elsewhere")
    assert "redirects" in refusal(server.url, "secret-token")
    assert server.paths == ["/airflow/api/v2/version"]


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (200, b"<html>", "no REST API of Airflow"),
        (404, {}, "no REST API of Airflow"),
        (503, {}, "the status 503"),
        (200, {"version": "3", "dag_runs": []}, "give more days"),
        (200, {"version": "3", "dag_runs": RUNS}, "in pages"),
        (200, {"version": "3", "dag_runs": [5]}, r"dag_runs[0]"),
    ],
)
def test_other_answers_get_a_clear_error(server, status, body, message):
    server.reply = lambda handler: handler.send(status, body)
    assert message in refusal(server.url, "secret-token")


def test_a_closed_port_and_a_silent_server_cannot_be_reached(server, monkeypatch):
    monkeypatch.setattr(airflow_client, "TIMEOUT", urllib3.Timeout(connect=10, read=0.01))
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{own.getsockname()[1]}"
        assert "Connection refused" in refusal(url)
        own.listen()
        assert "does not answer in time" in refusal(url)


def require_login(cluster):
    """Restart the API server, which lets everyone in, with one user who may only read."""
    (cluster.folder / "passwords.json").write_text('{"me": "secret"}')
    settings = {"ALL_ADMINS": "False", "USERS": "me:viewer", "PASSWORDS_FILE": "passwords.json"}
    variables = {f"AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_{k}": v for k, v in settings.items()}
    port = str(urlsplit(cluster.api_url).port)
    cluster.kill("api")
    cluster.start_process("api", "api-server", "--host", "127.0.0.1", "--port", port, **variables)
    cluster.wait_for_log("api", "Uvicorn running")


@pytest.mark.skipif(not os.environ.get("AIRFLOW"), reason="it runs Airflow; set AIRFLOW=1 for it")
def test_a_real_airflow_is_read(tmp_path):
    subprocess.run([HERE / "install"], check=True)
    dags = Path(__file__).with_name("airflow_history_dags.py")
    with Cluster(tmp_path, dags, None, {"api.maximum_page_limit": "5"}) as cluster:
        cluster.start([Worker("one", slots=2)])
        cluster.wait_for_run(cluster.trigger("shapes", "at_12:00+01"))
        require_login(cluster)
        (run,) = fetch_airflow(cluster.api_url, None, "me", "secret", 1).runs
        assert "401" in refusal(cluster.api_url)
        assert "401" in refusal(cluster.api_url, None, "me", "wrong-secret")
    by_id = {task.id: task for task in run.tasks}
    assert (run.id, run.owner, len(run.tasks)) == ("shapes/at_12:00+01", "vision", 12)
    assert [task.failed for task in run.tasks if task.id == "flaky"] == [True, False]
    assert (by_id["items"].size, by_id["items"].memory) == (5000, 2**30)
    assert (by_id["mapped[1]"].type, by_id["mapped[1]"].parents) == ("shapes.mapped", ("items",))
    assert by_id["group.b[1]"].parents == ("group.a[1]",)
    joined = {"mapped[0]", "mapped[1]", "group.b[0]", "group.b[1]", "bad", "sensor", "flaky"}
    assert {*by_id["join"].parents} == joined
    assert all(run.arrival <= task.submit <= task.start < task.end for task in run.tasks)
