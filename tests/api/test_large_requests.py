"""What is read, prepared or answered off the event loop."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from service.api.routes import submitting
from service.scheduling.requests import assigning, syncing
from service.storage.formats.journal import plain_size
from service.storage.recovery import Recovery
from support.processes import post, wait_for

JSON = {"Content-Type": "application/json"}
CHAIN = [
    {"id": f"tâche {n}", "workload": 1 + n % 7, "parents": [f"tâche {n - 1}"] * (n > 0)}
    for n in range(5001)
]


@pytest.fixture
def client(open_client, redis_url):
    client = open_client(redis_url=redis_url)
    for pool in ("default", "other"):
        post(client, f"/machines?pool={pool}", machines=[{"id": "m", "speed": 2}], clock="virtual")
    return client


@contextmanager
def held_in(monkeypatch, module, name, request):
    """The request stays in that function for the length of the block."""
    entered, released, real = threading.Event(), threading.Event(), getattr(module, name)

    def held(*arguments):
        monkeypatch.setattr(module, name, real)
        entered.set()
        assert released.wait(60)
        return real(*arguments)

    monkeypatch.setattr(module, name, held)
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(request)
        assert entered.wait(60)
        try:
            yield answer
        finally:
            released.set()


def test_its_own_pool_answers_while_a_large_workflow_is_made_ready(client, monkeypatch):
    def submit():
        return post(client, "/workflows", id="w", tasks=CHAIN)

    with held_in(monkeypatch, submitting, "_prepare", submit) as answer:
        assert post(client, "/assign", task_id="small", task={})["assignment_id"] == "a1"
        assert client.get("/workflows/w").status_code == 404
    workflow = answer.result()
    assert [task["id"] for task in workflow["tasks"]] == [task["id"] for task in CHAIN]
    assert workflow["lower_bound"] == sum(task["workload"] for task in CHAIN) / 2
    assert client.get("/workflows/w").json() == workflow == submit()

    store = client.app.state.scheduler.store
    *_, (_, entry) = store.entries("default", 0, 9)
    assert len(entry) < plain_size(entry) / 4
    restored = Recovery(store, "default")
    restored.catch_up()
    assert restored.pool.workflow("w").critical_path == 2 * workflow["lower_bound"]


@pytest.mark.parametrize(("first_tasks", "status"), [(CHAIN, 200), (CHAIN[:-1], 409)])
def test_of_two_concurrent_submissions_the_first_to_finish_wins(
    client, monkeypatch, first_tasks, status
):
    def submit():
        return client.post("/workflows", json={"id": "w", "tasks": CHAIN})

    with held_in(monkeypatch, submitting, "_prepare", submit) as answer:
        post(client, "/workflows", id="w", tasks=first_tasks)
        post(client, "/assign", workflow_id="w", task_id="tâche 0")
    assert answer.result().status_code == status
    assert client.get("/workflows/w").json()["tasks"][0]["status"] == "assigned"
    assert len(client.app.state.scheduler.store.entries("default", 0, 9)) == 3


def test_a_large_batch_holds_up_only_its_own_pool(client, monkeypatch):
    asks = [{"task_id": f"task {n}", "task": {"workload": 1}} for n in range(400)]
    pools = client.app.state.scheduler.pools
    waiting, real = threading.Event(), pools.wait_until_idle
    monkeypatch.setattr(pools, "wait_until_idle", lambda name: (waiting.set(), real(name))[1])

    def ask_all():
        return post(client, "/assign/batch", tasks=asks)

    with ThreadPoolExecutor(1) as thread:
        with held_in(monkeypatch, assigning, "describing_events", ask_all) as answer:
            assert post(client, "/assign?pool=other", task_id="t", task={})["machine_id"] == "m"
            assert 'raise_machines{pool="other"} 1' in client.get("/metrics").text
            later = thread.submit(post, client, "/assign", task_id="later", task={})
            wait_for(waiting.is_set, "the later request to wait")
        assert later.result()["assignment_id"] == "a401"
    assert len(answer.result()["assignments"]) == 400


@pytest.mark.parametrize("padding", [0, 20_000], ids=["small", "large"])
@pytest.mark.parametrize(
    ("body", "detail"),
    [
        (b'{"id": "w", "tasks": [{"id": "a"}', "not JSON: Expecting ',' delimiter"),
        (b'{"id": "\xff"}', "not JSON in UTF-8"),
        (b"[" * 5000, "nested"),
        (b"null", "send a JSON object"),
        (b'{"id": "w", "tasks": [{"id": "a", "workload": NaN}]}', "tasks[0].workload (id 'a')"),
        (b'{"id": "w", "tasks": [{"id": "a", "parent": []}]}', "unknown field"),
        (json.dumps({"id": "w", "tasks": CHAIN[1:]}).encode(), "unknown parent 'tâche 0'"),
    ],
    ids=["cut", "encoding", "deep", "null", "nan", "typo", "parent"],
)
def test_a_bad_body_is_refused_alike_at_any_size(open_client, padding, body, detail):
    client = open_client(policy="eft")
    response = client.post("/workflows", content=body + b" " * padding, headers=JSON)
    assert response.status_code == 422
    assert detail in response.json()["detail"]
    assert client.get("/status").json()["pools"] == []


def test_a_clock_that_is_fixed_meanwhile_dates_the_workflow(open_client, monkeypatch):
    client = open_client(policy="eft")

    def submit():
        return post(client, "/workflows", id="w", tasks=CHAIN)

    with held_in(monkeypatch, submitting, "_prepare", submit) as answer:
        post(client, "/machines", machines=[{"id": "m"}], clock="virtual")
    assert answer.result()["submitted_at"] == client.get("/status").json()["time"] == 0


def call(client, path, *messages):
    """Straight to the app, so that the caller can leave. The future gives the answer's status."""
    headers = [(b"content-type", b"application/json")]
    scope = {
        "type": "http",
        "method": "POST",
        "path": path,
        "query_string": b"",
        "headers": headers,
    }
    to_send, statuses = list(messages), []

    async def receive():
        return to_send.pop(0)

    async def send(message):
        statuses.append(message.get("status"))

    async def run():
        await client.app(scope, receive, send)
        return statuses[0]

    return client.portal.start_task_soon(run)


def test_a_body_that_is_cut_short_is_a_client_error(open_client):
    part = {"type": "http.request", "body": b"{", "more_body": True}
    answer = call(open_client(policy="eft"), "/assign", part, {"type": "http.disconnect"})
    assert answer.result() == 422


def test_a_sync_that_is_cancelled_still_applies_its_whole_body(open_client, monkeypatch):
    client = open_client(policy="eft")
    workflows = [{"id": f"workflow {n}", "tasks": [{"id": "a"}]} for n in range(600)]
    body = json.dumps({"machines": [{"id": "m"}], "workflows": workflows}).encode()
    calls = []

    def sync():
        calls.append(call(client, "/sync", {"type": "http.request", "body": body}))

    with held_in(monkeypatch, syncing, "put_on_pool_clock", sync):
        wait_for(lambda: calls, "the call")
        calls[0].cancel()
        for _ in range(5):
            client.get("/readyz")
    assert client.get("/status").json()["workflows"]["running"] == 600
