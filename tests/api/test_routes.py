import time
from urllib.parse import quote

import pytest

from service.api.bodies import MAX_BODY_BYTES
from support.processes import metric, post

MACHINES = [{"id": "slow", "speed": 1}, {"id": "fast", "speed": 4}]
CHAIN = {
    "id": "w",
    "tasks": [{"id": "a", "workload": 40}, {"id": "b", "workload": 8, "parents": ["a"]}],
}


@pytest.fixture
def client(open_client):
    """A virtual pool in which CHAIN arrived at time 100."""
    client = open_client()
    post(client, "/machines", machines=MACHINES, clock="virtual")
    post(client, "/workflows", **CHAIN, time=100)
    return client


def finished(task_id, **fields):
    return {"type": "task_finished", "workflow_id": "w", "task_id": task_id, **fields}


def test_a_workflow_from_submission_to_flowtime(client):
    assert post(client, "/assign", workflow_id="w", task_id="a") == {
        "assignment_id": "a1",
        "workflow_id": "w",
        "task_id": "a",
        "machine_id": "fast",
        "expected_start": 100,
        "expected_finish": 110,
        "policy": "raise",
        "model_version": 1,
        "gpus": [],
    }
    fast = client.get("/status").json()["machines"][1]
    assert (fast["id"], fast["queued"], fast["free_at"]) == ("fast", 1, 110)
    post(client, "/events", events=[finished("a", time=110, assignment_id="a1")])
    workflow = client.get("/workflows/w").json()
    assert [task["status"] for task in workflow["tasks"]] == ["finished", "ready"]
    assert (workflow["status"], workflow["flowtime"]) == ("running", None)

    assert post(client, "/assign", workflow_id="w", task_id="b", time=111)["expected_finish"] == 113
    post(client, "/events", events=[finished("b", time=113)])
    workflow = client.get("/workflows/w").json()
    assert (workflow["status"], workflow["flowtime"], workflow["lower_bound"]) == (
        "finished",
        13,
        12,
    )
    assert client.get("/status").json()["flowtime"] == {
        "count": 1,
        "mean": 13,
        "mean_lower_bound": 12,
    }
    assert metric(client, "raise_workflow_flowtime_seconds_sum") == 13
    assert metric(client, "raise_assignments_total", policy="raise") == 2
    assert metric(client, "raise_assign_duration_seconds_count") == 2
    assert metric(client, "raise_model_version") == 1


def test_repeats_are_safe(client):
    first = post(client, "/assign", workflow_id="w", task_id="a")
    assert post(client, "/workflows", **CHAIN, time=105)["submitted_at"] == 100
    assert post(client, "/assign", workflow_id="w", task_id="a", time=106) == first
    events = [finished("a", assignment_id="a9"), finished("a", time=108), finished("a", time=109)]
    answer = post(client, "/events", events=events)
    assert [event["index"] for event in answer["applied"]] == [1]
    assert [event["reason"] for event in answer["ignored"]] == ["stale", "repeat"]
    assert post(client, "/events", events=[finished("a", time=500)])["applied"] == []
    assert post(client, "/assign", workflow_id="w", task_id="a") == first
    assert (client.get("/status").json()["time"], metric(client, "raise_assignments_total")) == (
        108,
        1,
    )


def test_a_task_is_placed_even_if_its_parent_is_not_reported_finished(client):
    assert post(client, "/assign", workflow_id="w", task_id="b", time=50)["expected_start"] == 100
    assert metric(client, "raise_early_assignments_total") == 1
    post(client, "/events", events=[finished("b", time=120), finished("a", time=110)])
    assert client.get("/workflows/w").json()["flowtime"] == 20
    assert client.post("/assign", json={"workflow_id": "w", "task_id": "a"}).status_code == 409


def tasks(*listed):
    return {"id": "new", "tasks": list(listed)}


@pytest.mark.parametrize(
    ("path", "body", "status", "code", "words"),
    [
        ("/workflows", tasks({"id": "x", "parents": ["x"]}), 422, "cycle", "'x' -> 'x'"),
        ("/workflows", tasks({"id": "x", "parents": ["y"]}), 422, "unknown_parent", "'y'"),
        ("/workflows", tasks({"id": "x"}, {"id": "x"}), 422, "duplicate_task", "'x'"),
        ("/workflows", tasks(), 422, "no_tasks", "at least one"),
        ("/workflows", tasks({"id": "x", "workload": -1}), 422, "invalid_request", "(id 'x')"),
        ("/workflows", tasks({"id": "x", "worklod": 1}), 422, "invalid_request", "worklod"),
        ("/workflows", {**tasks({"id": "x"}), "id": "w"}, 409, "workflow_conflict", "'w'"),
        ("/machines", {"machines": []}, 422, "no_machines", "at least one"),
        ("/machines", {"machines": [{"id": "m", "speed": 0}]}, 422, "invalid_request", "speed"),
        ("/machines", {"machines": [{"id": "m", "speed": True}]}, 422, "invalid_request", "speed"),
        ("/machines", {"machines": [{"id": "m", "speed": 1e-99}]}, 422, "invalid_speed", "'m'"),
        ("/machines", {"machines": [{"id": "m", "speed": 1}] * 2}, 422, "duplicate_machine", "'m'"),
        ("/machines", {"machines": MACHINES, "clock": "wall"}, 409, "clock_conflict", "virtual"),
        ("/assign", {"workflow_id": "z", "task_id": "a"}, 404, "unknown_workflow", "'z'"),
        ("/assign", {"workflow_id": "w", "task_id": "z"}, 404, "unknown_task", "'z'"),
        ("/assign", {"workflow_id": "w"}, 422, "invalid_request", "task_id"),
        ("/assign?pool=z", {"workflow_id": "w", "task_id": "a"}, 409, "no_machines", "/machines"),
        ("/assign?pol=z", {"workflow_id": "w", "task_id": "a"}, 422, "invalid_request", "'pol'"),
        (
            "/events",
            {"events": [finished("a", time=900), finished("z")]},
            404,
            "unknown_task",
            "'z'",
        ),
        (
            "/events",
            {"events": [finished("a", type="done")]},
            422,
            "invalid_request",
            "task_finished",
        ),
        ("/nowhere", {}, 404, "not_found", "/nowhere"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(client, path, body, status, code, words):
    def state():
        return client.get("/status").json(), client.get("/workflows/w").json()

    before = state()
    response = client.post(path, json=body)
    assert (response.status_code, response.json()["code"]) == (status, code)
    assert words in response.json()["detail"]
    assert state() == before


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'{"machines": [{"id": "m", "speed": NaN}]}', "finite"),
        (b'{"machines": [{"id": "m", "speed": 1e999}]}', "finite"),
        (b'{"machines": [{"id": "\\ud800", "speed": 1}]}', "machines[0].id"),
        (b'{"machines": [', "not JSON"),
        (b"[]", "JSON object"),
        (b"\xff\xfe\xfd", "UTF-8"),
    ],
)
def test_malformed_json_and_non_finite_numbers_are_refused(client, content, words):
    response = client.post(
        "/machines", content=content, headers={"Content-Type": "application/json"}
    )
    assert response.status_code == 422
    assert words in response.json()["detail"]


def test_an_oversized_body_is_refused_by_its_length(client):
    response = client.post("/workflows", headers={"Content-Length": str(MAX_BODY_BYTES + 1)})
    assert (response.status_code, response.json()["code"]) == (413, "body_too_large")


def test_ids_and_pool_names_are_arbitrary_strings(start_server):
    # A real server, since the test client decodes a path twice.
    client = start_server().client
    for name in ("a/b#c:d?é 漢", "/lead//trail/", "100%25", "two\nlines\n", "/"):
        pool = f"?pool={quote(name, safe='')}"
        post(client, f"/machines{pool}", machines=[{"id": name, "speed": 1}])
        post(client, f"/workflows{pool}", id=name, tasks=[{"id": name}])
        assert post(client, f"/assign{pool}", workflow_id=name, task_id=name)["machine_id"] == name
        assert client.get(f"/workflows/{quote(name, safe='')}{pool}").json()["id"] == name
        assert client.get(f"/workflows{pool}").json()["workflows"][0]["id"] == name
        assert metric(client, "raise_tasks_queued", pool=name) == 1
    assert client.get("/status").json()["machines"] == []


def test_a_wall_clock_defaults_to_now_and_refuses_milliseconds(open_client):
    client, before = open_client(), time.time()
    assert post(client, "/machines", machines=MACHINES)["clock"] == "wall"
    refusal = client.post("/workflows", json={**CHAIN, "time": before * 1000}).json()
    assert refusal["code"] == "time_in_future"
    assert "milliseconds" in refusal["detail"]
    assert before <= post(client, "/workflows", **CHAIN)["submitted_at"] <= time.time()


def test_a_workflow_can_wait_for_the_first_machines(open_client):
    client = open_client(policy="eft")
    assert post(client, "/workflows", **CHAIN)["lower_bound"] is None
    post(client, "/machines", machines=MACHINES)
    answer = post(client, "/assign", workflow_id="w", task_id="a")
    assert (answer["machine_id"], answer["policy"], answer["model_version"]) == (
        "fast",
        "eft",
        None,
    )


def test_a_virtual_clock_cannot_follow_wall_times(open_client):
    client = open_client()
    post(client, "/workflows", **CHAIN)
    assert (
        client.post("/machines", json={"machines": MACHINES, "clock": "virtual"}).status_code == 409
    )


def test_machines_are_added_and_updated(client):
    answer = post(
        client, "/machines", machines=[{"id": "new", "speed": 2}, {"id": "slow", "speed": 9}]
    )
    assert [(m["id"], m["speed"]) for m in answer["machines"]] == [
        ("slow", 9),
        ("fast", 4),
        ("new", 2),
    ]


def test_a_failing_model_still_gets_an_answer_and_a_metric(client, monkeypatch):
    monkeypatch.setattr("service.policies.ensemble.stacked.StackedActors.scores", lambda *_: 1 / 0)
    assert post(client, "/assign", workflow_id="w", task_id="a")["policy"] == "eft"
    assert metric(client, "raise_model_fallbacks_total") == 1
    assert metric(client, "raise_assignments_total", policy="eft") == 1
