"""`/dispatch` over HTTP: a shared cluster, its owners and its operators."""

import pytest

from service.api.schemas import counts
from support.calls import GIB, NODE, event, ids, together, work
from support.processes import metric, post


@pytest.fixture
def client(open_client):
    client = open_client(policy="eft")
    dispatch(client, clock="virtual", machines=[NODE])
    return client


def dispatch(client, **body):
    return post(client, "/dispatch", **body)


def waiting_for(client, workflow_id):
    return [task["waiting_for"] for task in client.get(f"/workflows/{workflow_id}").json()["tasks"]]


def test_tasks_wait_for_a_gpu_and_take_the_one_that_comes_free(client):
    first = dispatch(client, **work("w", 3, resources={"gpu": 1}))
    a, b = first["assignments"]
    assert (a["gpus"], b["gpus"]) == ([0], [1])
    assert "dispatched" not in a
    assert dispatch(client, after=first["cursor"])["assignments"] == []
    *started, waiting = waiting_for(client, "w")
    assert (started, waiting["reason"]) == ([None, None], "resource")
    assert "1 gpu" in waiting["detail"]
    finishes = [event("task_finished", b)] * 2
    second = dispatch(client, after=first["cursor"], time=100, events=finishes)
    assert [each["gpus"] for each in second["assignments"]] == [[1]]
    assert [(each["index"], each["reason"]) for each in second["ignored"]] == [(1, "repeat")]
    assert dispatch(client)["assignments"] == [a, *second["assignments"]]


def test_the_lists_build_on_each_other_and_a_refusal_leaves_nothing(client):
    call = {
        "machines": [{"id": "new", "labels": ["x"]}],
        "workflows": [{"id": "w", "open": True, "tasks": [{"id": "a"}]}],
        "tasks": [{"workflow_id": "w", "tasks": [{"id": "b", "parents": ["a"], "labels": ["x"]}]}],
        "events": [{"type": "task_finished", "workflow_id": "w", "task_id": "a"}],
        "ready": [{"workflow_id": "w", "task_id": "b"}],
    }
    before = client.get("/status").json()
    for change, code in [
        ({"ready": [{"workflow_id": "w", "task_id": "typo"}]}, "unknown_task"),
        ({"after": 1}, "unknown_cursor"),
        ({"clock": "wall"}, "clock_conflict"),
        ({"wait": 301}, "invalid_request"),
    ]:
        assert client.post("/dispatch", json=call | change).json()["code"] == code
    assert client.get("/status").json() == before
    [placed] = dispatch(client, **call)["assignments"]
    assert (placed["machine_id"], placed["gpus"]) == ("new", [])
    assert dispatch(client, **call)["assignments"] == [placed]


def test_a_task_that_no_machine_can_have_is_named_and_placed_when_one_comes(client):
    [refused] = dispatch(client, **work("w", 1, resources={"licence": 1}))["unplaceable"]
    assert (refused["code"], "'licence'" in refused["detail"]) == ("no_machine_fits", True)
    assert waiting_for(client, "w")[0]["reason"] == "unplaceable"
    licensed = {"id": "licensed", "resources": {"licence": 1}}
    assert ids(dispatch(client, machines=[licensed])["assignments"]) == ["w0"]


def test_owners_get_their_shares_and_status_and_metrics_show_them(client):
    assert post(client, "/pool", shares={"gone": 5})["shares"] == {"gone": 5}
    settings = post(client, "/pool", shares={"a": 3, "idle": 2})
    assert settings == client.get("/pool").json()
    assert settings == {"pool": "default", "clock": "virtual", "shares": {"a": 3, "idle": 2}}
    both = (work(name, 10, {"owner": name}, resources={"memory": GIB}) for name in "ab")
    dispatch(client, **together(*both))
    post(client, "/machines", machines=[NODE], time=1)
    post(client, "/workflows", id="later", tasks=[{"id": "t"}], time=40)
    status = client.get("/status").json()
    assert [[*owner.values()] for owner in status["owners"]] == [
        ["a", 3, 0.75, 1],
        ["b", 1, 0.25, 1],
        [None, 1, 0, 1],
        ["idle", 2, 0, 0],
    ]
    assert status["resources"] == {
        "gpu": {"capacity": 2, "used": 0},
        "memory": {"capacity": 16 * GIB, "used": 8 * GIB},
        "slots": {"capacity": 8, "used": 8},
    }
    assert status["tasks_waiting"] == metric(client, "raise_tasks_waiting") == 12
    assert metric(client, "raise_oldest_wait_seconds") == 40
    assert metric(client, "raise_owner_share", owner="a") == 0.75
    assert metric(client, "raise_owner_weight", owner="a") == 3
    assert metric(client, "raise_resource_used", resource="memory") == 8 * GIB
    assert metric(client, "raise_resource_capacity", resource="gpu") == 2
    assert metric(client, "raise_dispatch_duration_seconds_count") == 2
    post(client, "/pool", shares={f"owner {n}": 2 for n in range(50)})
    assert client.get("/metrics").text.count("raise_owner_share{") == 20
    assert metric(client, "raise_owner_share") == 1


@pytest.mark.parametrize("shares", [{"a": 0}, {"a": -1}, {"a": True}, {"a": "2"}, {"": 1}, None])
def test_a_wrong_share_is_refused(client, shares):
    response = client.post("/pool", json={"shares": shares})
    assert (response.status_code, response.json()["detail"][:6]) == (422, "shares")


def test_shares_can_make_a_pool_whose_clock_is_still_open(client):
    assert client.get("/pool?pool=new").json()["code"] == "unknown_pool"
    assert post(client, "/pool?pool=new", shares={}) == client.get("/pool?pool=new").json()
    assert (
        post(client, "/machines?pool=new", machines=[NODE], clock="virtual")["clock"] == "virtual"
    )


def test_priority_and_deadline_can_change_and_a_missed_deadline_is_counted(client):
    def change(**fields):
        changed = {"type": "workflow_changed", "workflow_id": "b", **fields}
        post(client, "/events", events=[changed])
        workflow = client.get("/workflows/b").json()
        return workflow["priority"], workflow["deadline"]

    [running] = dispatch(client, **work("r", 1, {"deadline": 100}, slots=8))["assignments"]
    dispatch(client, **together(work("a", 1, slots=8), work("b", 1, {"deadline": 9e4}, slots=8)))
    assert change(priority=5) == (5, 9e4)
    assert change(deadline=None) == (5, None)
    assert change(deadline=150) == (5, 150)
    empty = {"events": [{"type": "workflow_changed", "workflow_id": "b"}]}
    assert "give priority, deadline or both" in client.post("/events", json=empty).text
    [placed] = dispatch(client, time=100, events=[event("task_finished", running)])["assignments"]
    assert (placed["task_id"], metric(client, "raise_deadlines_missed_total")) == ("b0", 0)
    dispatch(client, time=200, events=[event("task_finished", placed)])
    assert metric(client, "raise_deadlines_missed_total") == 1


def test_a_cordon_outlasts_declarations_and_syncs(client):
    post(client, "/events", events=[{"type": "machine_cordoned", "machine_id": "node"}])
    post(client, "/sync", machines=[NODE], workflows=[])
    answer = dispatch(client, machines=[NODE], **work("w", 1))
    assert answer["unplaceable"][0]["reasons"] == {"cordoned": 1}
    assert client.get("/status").json()["machines"][0]["cordoned"]
    assert metric(client, "raise_machines_cordoned") == 1
    post(client, "/events", events=[{"type": "machine_uncordoned", "machine_id": "node"}])
    assert ids(dispatch(client)["assignments"]) == ["w0"]


@pytest.mark.parametrize(("more", "is_held"), [({}, True), ({"still_running": False}, False)])
def test_an_operators_cancel_reaches_the_engine_which_frees_the_room(client, more, is_held):
    first = dispatch(client, engine="e", **work("w", 2, slots=8))
    post(client, "/events", events=[{"type": "workflow_cancelled", "workflow_id": "w", **more}])
    told = dispatch(client, engine="e", after=first["cursor"], **work("next", 1))
    assert sorted(ids(told["cancel"])) == ["w0", "w1"]
    assert ids(told["assignments"]) == ["next0"] * (not is_held)
    stopped = [event("task_cancelled", each) for each in told["cancel"]]
    last = dispatch(client, engine="e", after=told["cursor"], events=stopped)
    assert (ids(last["assignments"]), last["cancel"]) == (["next0"] * is_held, [])


def test_engines_hear_of_their_own_work_and_sync_only_that(client):
    mine = dispatch(client, engine="mine", **work("m", 1, resources={"gpu": 1}))
    assert ids(dispatch(client, engine="other", **work("o", 1))["assignments"]) == ["o0"]
    taken = client.post("/dispatch", json={"engine": "other", "ready": work("m", 1)["ready"]})
    assert (taken.status_code, taken.json()["code"]) == (409, "workflow_of_another_engine")
    task = {"id": "t", "resources": {"gpu": 1}, "status": "running", "machine_id": "node"}
    terms = {"owner": "lab", "priority": 2, "deadline": 500}
    state = {"id": "s", "tasks": [{**task, "gpus": [1]}], **terms}
    assert "machines" in client.post("/sync", json={"workflows": [state]}).json()["detail"]
    post(client, "/sync", engine="other", workflows=[state])
    synced = client.get("/workflows/s").json()
    assert synced.items() >= {**terms, "engine": "other"}.items()
    assert synced["tasks"][0]["gpus"] == [1]
    assert client.get("/workflows/o").json()["status"] == "cancelled"
    assert dispatch(client, engine="mine")["assignments"] == mine["assignments"]
    post(client, "/events", events=[{"type": "machine_lost", "machine_id": "node"}])
    assert ids(dispatch(client, engine="mine")["place_again"]) == ["m0"]


def test_a_silent_engine_loses_its_turn_after_the_timeout_that_is_set(open_client):
    client = open_client(policy="eft", engine_timeout=500)
    first = dispatch(client, engine="a", clock="virtual", machines=[NODE], **work("a", 2, slots=8))
    post(client, "/events", events=[event("task_finished", first["assignments"][0], time=100)])
    behind = dispatch(client, engine="b", **work("b", 1, {"priority": -1}, slots=8))
    assert (behind["assignments"], behind["ask_again_by"] <= 500) == ([], True)
    assert dispatch(client, engine="b", time=499)["assignments"] == []
    assert ids(dispatch(client, engine="b", time=500)["assignments"]) == ["b0"]


def test_the_count_limits_cover_the_new_lists(client, monkeypatch):
    for name in ("MAX_TASKS", "MAX_EDGES", "MAX_SHARES"):
        monkeypatch.setattr(counts, name, 2)
    three = dict.fromkeys("abc", 1)
    for path, body, what in [
        ("/dispatch", {"ready": [{}] * 3}, "ready tasks"),
        ("/dispatch", {"workflows": [{"tasks": [{}]}], "tasks": [{"tasks": [{}] * 2}]}, "tasks"),
        ("/dispatch", {"ready": [{"task": {"resources": three}}]}, "resources"),
        ("/dispatch", {"tasks": [{"tasks": [{"parents": [*three]}]}]}, "parents"),
        ("/dispatch", {"events": [{"gpus": [0, 1, 2]}]}, "gpus"),
        ("/pool", {"shares": three}, "shares"),
    ]:
        refusal = client.post(path, json={**body, "padding": " " * 20_000}).json()
        assert (refusal["code"], f"3 {what}" in refusal["detail"]) == ("limit_exceeded", True)
