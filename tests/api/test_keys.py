"""What each kind of key may do."""

import json
import logging
import time

import pytest
from fastapi.routing import iter_route_contexts

from raise_client.adapters import Session, Settings
from service.core.errors import InvalidInputError
from support.operating import get, offer, report
from support.processes import post, wait_for

KEYS_FILE = """
[ana]
key = "ana-key"

[lab-operator]
key = "lab-key"
pools = ["lab"]

[vision]
key = "vision-key"
pools = ["lab"]
owner = "vision"

["vision, any pool"]
key = "roaming-key"
owner = "vision"

[vision-wall]
key = "wall-key"
owner = "vision"
read_only = true
"""
MACHINES = [{"id": "m", "speed": 1, "slots": 4}]
TASKS = [{"id": "a", "workload": 10}]

# Every route is in one of these, so a new one fails the test until someone has thought about it.
OPEN = "GET /healthz, GET /readyz"
OF_NO_POOL = "GET /, GET /docs, GET /openapi.json, GET /static/{name}, GET /access, POST /plan"
FOR_TEAMS = """POST /dispatch, POST /assign, POST /assign/batch, POST /events, POST /machines,
    POST /workflows, POST /tasks, POST /sync, GET /workflows, GET /workflows/{id}, GET /timeline,
    GET /machines, GET /machines/{id}, GET /status, GET /attention, GET /overview, GET /pool,
    GET /models"""
FOR_OPERATORS = """POST /pool, DELETE /pool, GET /gain, POST /models/pin, POST /models/unpin,
    POST /models/rollback, POST /run-times"""
OF_ALL_POOLS = "GET /metrics"


def routes(*lists):
    return {each.strip() for listed in lists for each in listed.split(",")}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture
def keys_file(tmp_path):
    (path := tmp_path / "keys.toml").write_text(KEYS_FILE)
    return path


@pytest.fixture
def client(open_client, keys_file):
    """It has an operator's key. The pool `lab` has a workflow of each of two owners."""
    client = open_client(api_key=["full"], read_key=["look"], keys_file=keys_file, policy="eft")
    client.headers.update(bearer("full"))
    for pool in ("lab", "other"):
        post(client, f"/machines?pool={pool}", machines=MACHINES, clock="virtual")
    secret = [{"id": "secret-task", "type": "secret-type", "workload": 10, "slots": 2}]
    offer(client, "secret", secret, engine=None, pool="lab", owner="audio", open=True)
    post(client, "/workflows?pool=lab", id="ours", owner="vision", tasks=TASKS)
    return client


def test_every_route_against_every_kind_of_key(client):
    documented = get(client, "/openapi.json")["paths"]
    every = {f"{method.upper()} {path}" for path in documented for method in documented[path]}
    every |= {
        f"{method} {route.path_format}"
        for route in iter_route_contexts(client.app.routes)
        for method in route.methods - {"HEAD"}
    }
    assert every == routes(OPEN, OF_NO_POOL, FOR_TEAMS, FOR_OPERATORS, OF_ALL_POOLS)
    reads = {route for route in every if route.startswith("GET")}
    for_teams = routes(OPEN, OF_NO_POOL, FOR_TEAMS)
    elsewhere = routes(OPEN, OF_NO_POOL)
    # For each key, what it may call in the pool `lab`, and in another.
    allowed = {
        "nobody": (routes(OPEN), routes(OPEN)),
        "look": (reads, reads),
        "wall-key": (for_teams & reads, for_teams & reads),
        "vision-key": (for_teams, elsewhere),
        "roaming-key": (for_teams, for_teams),
        "lab-key": (every - routes(OF_ALL_POOLS), elsewhere),
        "ana-key": (every, every),
        "full": (every, every),
    }
    for key, by_pool in allowed.items():
        for pool, expected in zip(("lab", "other"), by_pool, strict=True):
            for how in ({"headers": bearer(key)}, {"auth": ("anyone", key)}):
                statuses = {
                    route: client.request(*route.split(), params={"pool": pool}, **how).status_code
                    for route in sorted(every, reverse=True)
                }
                passed = {route for route in every if statuses[route] not in (401, 403)}
                assert passed == (expected if "headers" in how else expected & reads), (key, pool)
                assert max(statuses.values()) < 500


def test_a_second_pool_in_the_query_does_not_get_past_the_limit(client):
    answer = client.get("/status?pool=other&pool=lab", headers=bearer("vision-key")).json()
    assert (answer["pool"], answer["pools"]) == ("lab", ["lab"])
    for query in ("?pool=lab&pool=other", "", "?pool="):
        assert client.get(f"/workflows{query}", headers=bearer("vision-key")).status_code == 403


THEIRS = {"workflow_id": "secret", "task_id": "secret-task"}
BEYOND_A_TEAM = [
    ("/workflows", {"id": "new", "owner": "audio", "tasks": TASKS}),
    ("/workflows", {"id": "secret", "tasks": TASKS}),
    ("/tasks", {"workflow_id": "secret", "tasks": TASKS}),
    ("/assign", THEIRS),
    ("/assign", {"task_id": "secret", "task": {}}),
    ("/assign/batch", {"tasks": [THEIRS]}),
    ("/machines", {"machines": [{"id": "new"}]}),
    ("/machines", {"machines": [{"id": "m", "slots": 1}]}),
    ("/dispatch", {"machines": [{"id": "new"}]}),
    ("/dispatch", {"workflows": [{"id": "new", "owner": "audio", "tasks": TASKS}]}),
    ("/dispatch", {"tasks": [{"workflow_id": "secret", "tasks": TASKS}]}),
    ("/dispatch", {"ready": [THEIRS]}),
    ("/sync", {"machines": [{"id": "new"}], "workflows": []}),
    ("/sync", {"engine": "e", "workflows": [{"id": "secret", "tasks": TASKS}]}),
    *(
        (path, {"events": [{"type": "workflow_cancelled", "workflow_id": "ours"}, event]})
        for path in ("/events", "/dispatch")
        for event in (
            {"type": "workflow_cancelled", "workflow_id": "secret"},
            {"type": "workflow_changed", "workflow_id": "secret", "priority": -9},
            {"type": "task_failed", **THEIRS},
            *(
                {"type": f"machine_{change}", "machine_id": "m", "time": 1}
                for change in ("cordoned", "uncordoned", "draining", "lost", "restarted")
            ),
        )
    ),
]


def test_a_teams_key_changes_nothing_beyond_its_own_work(client):
    before = client.app.state.scheduler.store.heads()
    for path, body in BEYOND_A_TEAM:
        answer = client.post(f"{path}?pool=lab", json=body, headers=bearer("vision-key"))
        assert (answer.status_code, answer.json()["code"]) == (403, "forbidden"), (path, body)
    new = {"id": "w", "tasks": TASKS}
    assert (
        client.post("/workflows?pool=new", json=new, headers=bearer("roaming-key")).status_code
        == 403
    )
    assert client.app.state.scheduler.store.heads() == before


def test_a_teams_key_runs_and_cancels_its_own_work(client):
    report(client, "machine_draining", "lab", machine_id="m")
    post(client, "/machines?pool=lab", machines=[{"id": "m2"}])
    client.headers.update(bearer("vision-key"))
    post(client, "/machines?pool=lab", machines=MACHINES)
    # The other owner's engine has no name either, and its assignment still stands.
    answer = offer(client, "sent", TASKS, engine=None, pool="lab")
    assert [each["workflow_id"] for each in answer["assignments"]] == ["sent"]
    post(client, "/assign?pool=lab", task_id="alone", task={})
    post(client, "/assign/batch?pool=lab", tasks=[{"task_id": "batched", "task": {}}])
    post(client, "/dispatch?pool=lab", ready=[{"task_id": "described", "task": {}}])
    report(client, "workflow_cancelled", "lab", workflow_id="sent")
    post(client, "/sync?pool=lab", machines=MACHINES, workflows=[{"id": "ours", "tasks": TASKS}])

    client.headers.update(bearer("full"))
    listed = get(client, "/workflows", pool="lab")["workflows"]
    assert {each["id"]: (each["owner"], each["status"]) for each in listed} == {
        "secret": ("audio", "running"),
        "ours": ("vision", "running"),
        **dict.fromkeys(["sent", "alone", "batched", "described"], ("vision", "cancelled")),
    }
    machines = get(client, "/status", pool="lab")["machines"]
    assert [each["state"] for each in machines] == ["draining", "active"]


def test_a_teams_key_reads_no_id_of_another_owners_work(client):
    wide = [{"id": "secret-wide", "workload": 10, "slots": 4}]
    offer(client, "secret-2", wide, engine="live", pool="lab", owner="zoo", time=100, deadline=1)
    post(client, "/assign?pool=lab", task_id="secret-3", task={"type": "secret-type"})
    report(client, "task_finished", "lab", workflow_id="secret-3", task_id="secret-3", time=101)
    ours = [{"id": "narrow", "workload": 999}, {"id": "wide", "workload": 9, "slots": 3}]
    offer(client, "waits", ours, engine="live", pool="lab", owner="~late")
    offer(client, "ours-2", ours, engine="live", pool="lab", owner="vision", priority=-1)
    paths = [
        "/workflows",
        "/workflows/ours-2",
        "/machines",
        "/machines/m",
        "/status",
        "/attention",
        "/overview",
    ]
    for path in paths:
        assert "secret" in client.get(f"{path}?pool=lab").text, path
        answer = client.get(f"{path}?pool=lab", headers=bearer("vision-key"))
        assert (answer.status_code, "secret" in answer.text) == (200, False), path
    for path in ("/workflows/secret?", "/timeline?workflow_id=secret&", "/workflows?owner=audio&"):
        assert client.get(f"{path}pool=lab", headers=bearer("vision-key")).status_code == 403


@pytest.mark.parametrize("skew", [-60, 5])
def test_a_teams_skew_is_corrected_so_run_times_and_repeats_hold(client, skew):
    post(client, "/machines?pool=wall", machines=MACHINES)
    client.headers.update(bearer("roaming-key"))
    ids = {"workflow_id": "w", "task_id": "a"}
    post(client, "/workflows?pool=wall", id="w", tasks=TASKS)
    post(client, "/assign?pool=wall", **ids)
    now = time.time() + skew
    failure = {"time": now, "events": [{"type": "task_failed", "time": now, **ids}]}
    assert post(client, "/events?pool=wall", **failure)["applied"]
    post(client, "/assign?pool=wall", **ids)
    time.sleep(0.1)
    assert post(client, "/events?pool=wall", **failure)["ignored"]
    report(client, "task_finished", "wall", time=time.time() + skew, **ids)
    workflow = get(client, "/workflows/w", pool="wall")
    assert workflow["tasks"][0]["failures"] == 1
    assert workflow["submitted_at"] < workflow["tasks"][0]["history"][-1]["time"] < time.time() + 1


def test_a_teams_fast_clock_does_not_move_the_pools(client):
    post(client, "/machines?pool=wall", machines=MACHINES)
    post(client, "/assign?pool=wall", task_id="theirs", task={})
    client.headers.update(bearer("roaming-key"))
    ahead, ids = time.time() + 250, {"workflow_id": "w", "task_id": "a"}
    post(client, "/workflows?pool=wall", id="w", tasks=TASKS, time=ahead)
    post(client, "/assign?pool=wall", time=ahead, **ids)
    report(client, "task_finished", "wall", started_at=ahead, time=ahead + 10, **ids)
    late = [{"id": "w2", "tasks": TASKS, "time": ahead}]
    post(client, "/dispatch?pool=wall", engine="e", workflows=late)
    post(client, "/sync?pool=wall", engine="e", workflows=late, time=ahead)
    post(client, "/assign/batch?pool=wall", tasks=[], time=ahead)
    assert get(client, "/workflows", pool="wall")["now"] <= time.time() + 0.05
    *_, started, finished = get(client, "/workflows/w", pool="wall")["tasks"][0]["history"]
    assert finished["time"] - started["time"] == pytest.approx(10)


def test_an_adapter_works_with_a_teams_key(start_server, keys_file):
    server = start_server("--policy", "eft", "--keys-file", keys_file, "--log-format", "json")
    server.client.headers.update(bearer("ana-key"))
    server.post("/machines", "lab", machines=MACHINES)
    settings = Settings(
        server.url, engine="e", pool="lab", api_key="vision-key", owns_machines=False
    )
    session = Session(settings)
    session.set_machine(MACHINES[0])
    session.start(wait=60)
    try:
        workflow = session.add_workflow("w")
        task = session.add_task(workflow, "a")
        session.announce(workflow)
        session.offer(task)
        [start] = wait_for(session.take_orders, "an assignment")
        assert (start.machine_id, session.has_control) == ("m", True)
        assert get(server.client, "/workflows/w", pool="lab")["owner"] == "vision"
        report(server.client, "workflow_cancelled", "lab", workflow_id="w")
    finally:
        session.close()
    lines = map(json.loads, server.log.read_text().splitlines())
    [first, *_] = [line for line in lines if line.get("event") == "operator_action"]
    assert (first["who"], first["action"], first["pool"]) == ("ana", "cancel", "lab")
    assert "-key" not in server.log.read_text()


def test_the_log_says_who_took_each_action(open_client, keys_file, caplog):
    client = open_client(api_key=["old", "new"], keys_file=keys_file)
    caplog.set_level(logging.INFO, "service.api.audit")
    client.headers.update(bearer("ana-key"))
    post(client, "/machines?pool=lab", machines=MACHINES)
    offer(client, "w\n1", TASKS, pool="lab", owner="vision")
    for change in ("cordoned", "cordoned", "uncordoned"):
        report(client, f"machine_{change}", "lab", machine_id="m")
    post(client, "/models/pin?pool=lab", version=1)
    post(client, "/models/unpin?pool=lab")
    client.headers.update(bearer("vision-key"))
    report(client, "workflow_changed", "lab", workflow_id="w\n1", priority=2)
    report(client, "workflow_cancelled", "lab", workflow_id="w\n1")
    client.headers.update(bearer("new"))
    post(client, "/pool?pool=lab", shares={"vision": 2})
    client.delete("/pool?pool=lab")
    records = [each for each in caplog.records if each.name == "service.api.audit"]
    assert [(each.who, each.action) for each in records] == [
        *[("ana", action) for action in ("cordon", "uncordon", "pin", "unpin")],
        *[("vision", "change"), ("vision", "cancel")],
        *[("api-key 2", "shares"), ("api-key 2", "delete")],
    ]
    assert records[5].getMessage() == "pool 'lab': 'vision' cancelled workflow 'w\\n1'"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[a]\nkey = "s3cret"\nowners = "x"', "a.owners: Extra inputs"),
        ('[a]\nkey = "s3cret"\npools = "lab"', "a.pools: Input should be a valid list"),
        ('[a]\nkey = "s3cret"\npools = []', "a.pools"),
        ('[a]\nkey = "s3cret"\nowner = ""', "a.owner"),
        ('key = "s3cret"', "write [NAME] above each key"),
        ("[a]\nkey = s3cret", "line 2"),
        ('[a]\nkey = "s3cret x"', "has a space"),
        ('[a]\nkey = "s3cret"\n[b]\nkey = "s3cret"', "'b' has the same key as 'a'"),
        ('[a]\nkey = "full"\nowner = "x"', "the same key as 'api-key 1'"),
        ("# none yet", "it has no keys"),
        ('[a]\nkey = "s3cret"'.encode("utf-16"), "not UTF-8"),
        (None, "No such file"),
    ],
)
def test_a_wrong_keys_file_is_refused_with_its_cause(open_client, tmp_path, text, words):
    path = tmp_path / "keys.toml"
    if text:
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(InvalidInputError) as refusal:
        open_client(api_key=["full"], keys_file=path, policy="eft")
    assert words in str(refusal.value)
    assert "s3cret" not in str(refusal.value)


def test_a_keys_file_from_windows_reads_the_same(open_client, keys_file):
    keys_file.write_bytes(KEYS_FILE.replace("\n", "\r\n").encode("utf-8-sig"))
    client = open_client(keys_file=keys_file, policy="eft")
    assert client.get("/access").status_code == 401
    assert client.get("/access", headers=bearer("wall-key")).json() == {
        **{"name": "vision-wall", "owner": "vision", "pools": []},
        **{"needs_key": True, "may_write": False},
    }
