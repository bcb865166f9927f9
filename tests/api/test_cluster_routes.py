"""What the routes say in the cases that an engine meets."""

import pytest

from service.policies.architecture import Architecture
from support.builders import publish, scrambled_networks
from support.processes import metric, post, wait_for


@pytest.fixture
def client(open_client):
    client = open_client(abandon_after=1000)
    post(
        client,
        "/machines",
        machines=[{"id": "slow", "speed": 1}, {"id": "fast", "speed": 4}],
        clock="virtual",
    )
    post(
        client, "/workflows", id="w", tasks=[{"id": name, "workload": 40} for name in "abc"], time=0
    )
    return client


def assign(client, task_id, **fields):
    return post(client, "/assign", **{"workflow_id": "w", "task_id": task_id, **fields})


def report(client, kind, task_id=None, **fields):
    ids = {"workflow_id": "w", "task_id": task_id} if task_id else {}
    return post(client, "/events", events=[{"type": kind, **ids, **fields}])


def machine(client, machine_id):
    return next(m for m in client.get("/status").json()["machines"] if m["id"] == machine_id)


def statuses(client, workflow="w"):
    return [task["status"] for task in client.get(f"/workflows/{workflow}").json()["tasks"]]


def test_a_task_that_overruns_does_not_make_its_machine_look_free(client):
    assert assign(client, "a")["expected_finish"] == 10
    answer = assign(client, "b", time=500, explain=True)
    starts = {c["machine_id"]: c["expected_start"] for c in answer["explanation"]["candidates"]}
    assert (answer["machine_id"], starts["slow"]) == ("slow", 500)
    assert 625 <= starts["fast"] < 800


def test_the_engines_own_machine_and_times_count(client):
    assign(client, "a")
    report(client, "task_started", "a", machine_id="slow", time=2)
    report(client, "task_started", "b", machine_id="fast", time=3)
    assert [machine(client, name)["free_at"] for name in ("slow", "fast")] == [42, 13]
    assert statuses(client) == ["running", "running", "ready"]
    report(client, "task_finished", "c", machine_id="fast", started_at=0, time=3)
    assert (machine(client, "fast")["observations"], machine(client, "fast")["queued"]) == (1, 1)


def test_a_retry_has_a_new_assignment_on_another_machine_if_there_is_one(client):
    machines = []
    for _ in range(3):
        answer = assign(client, "a")
        machines.append(answer["machine_id"])
        assert report(client, "task_failed", "a", assignment_id=answer["assignment_id"])["applied"]
    assert machines == ["fast", "slow", "fast"]
    assign(client, "a")
    assert (
        report(client, "task_finished", "a", assignment_id="a1")["ignored"][0]["reason"] == "stale"
    )
    assert metric(client, "raise_stopped_tasks_total", reason="failed") == 3


def test_a_lost_machine_lists_its_tasks_each_time_until_they_are_placed(client):
    assert {assign(client, task)["machine_id"] for task in "ab"} == {"fast"}
    lost = {"machine_id": "fast", "time": 5}
    assert [t["task_id"] for t in report(client, "machine_lost", **lost)["place_again"]] == [
        "a",
        "b",
    ]
    assert assign(client, "a")["machine_id"] == "slow"
    repeat = report(client, "machine_lost", **lost)
    assert (repeat["applied"], repeat["place_again"]) == (
        [],
        [{"workflow_id": "w", "task_id": "b"}],
    )
    post(client, "/machines", machines=[{"id": "fast", "speed": 4}], time=9)
    assert report(client, "machine_lost", **lost)["applied"] == []


def test_a_loss_that_is_reported_after_the_machine_came_back(client):
    assign(client, "a", time=1)
    post(client, "/machines", machines=[{"id": "fast", "speed": 4}], time=9)
    answer = report(client, "machine_lost", machine_id="fast", time=5)
    assert [task["task_id"] for task in answer["place_again"]] == ["a"]
    assert machine(client, "fast")["state"] == "active"
    report(client, "machine_draining", machine_id="fast", time=12)
    post(client, "/machines", machines=[{"id": "fast", "speed": 4}], time=9)
    assert machine(client, "fast")["state"] == "draining"


def test_a_late_report_of_a_restart_spares_what_was_assigned_since(client):
    assign(client, "a", time=1)
    assign(client, "b", time=6)
    answer = report(client, "machine_restarted", machine_id="fast", time=5)
    assert [task["task_id"] for task in answer["place_again"]] == ["a"]
    assert machine(client, "fast")["free_at"] == 16


def test_a_draining_machine_keeps_its_queue_and_gets_no_more(client):
    assign(client, "a")
    assert report(client, "machine_draining", machine_id="fast")["place_again"] == []
    assert (assign(client, "b")["machine_id"], machine(client, "fast")["queued"]) == ("slow", 1)


def test_a_cancelled_task_frees_its_machine_now_or_when_it_stops(client):
    assign(client, "a")
    assign(client, "b")
    report(client, "task_cancelled", "a", still_running=True)
    report(client, "task_cancelled", "b")
    assert (statuses(client)[:2], machine(client, "fast")["queued"]) == (["cancelled"] * 2, 1)
    assert client.post("/assign", json={"workflow_id": "w", "task_id": "a"}).status_code == 409
    report(client, "task_finished", "a", time=1)
    assert (machine(client, "fast")["queued"], machine(client, "fast")["observations"]) == (0, 0)


def test_a_finished_workflow_can_run_a_task_again_and_counts_once(client):
    for task in "abc":
        report(client, "task_finished", task, time=10)
    report(client, "task_reset", "a", time=20)
    assert client.get("/workflows/w").json()["status"] == "running"
    assert report(client, "task_finished", "a", time=10)["applied"] == []
    assign(client, "a")
    report(client, "task_finished", "a", time=30)
    assert client.get("/status").json()["flowtime"] == {
        "count": 1,
        "mean": 30,
        "mean_lower_bound": 10,
    }


def test_when_nothing_fits_the_answer_gives_every_reason(open_client):
    client, ok = open_client(), {"speed": 1, "slots": 2, "labels": ["gpu"]}
    machines = [
        ok | {"id": "drains"},
        ok | {"id": "stranger"},
        ok | {"id": "plain", "labels": []},
        ok | {"id": "small", "slots": 1},
        ok | {"id": "ending", "available_until": 9},
    ]
    post(client, "/machines", machines=machines, clock="virtual")
    report(client, "machine_draining", machine_id="drains")
    task = {
        "workload": 10,
        "slots": 2,
        "labels": ["gpu"],
        "candidates": ["plain", "small", "ending"],
    }
    ask = {"workflow_id": "w", "task_id": "a", "task": task}
    refusal = client.post("/assign", json=ask)
    reasons = ["draining", "not_a_candidate", "missing_labels", "too_few_slots", "ends_too_soon"]
    assert (refusal.status_code, refusal.json()["reasons"]) == (409, dict.fromkeys(reasons, 1))
    assert client.get("/workflows/w").status_code == 404

    batch = post(client, "/assign/batch", tasks=[ask, {"task_id": "easy", "task": {}}])
    assert [task["task_id"] for task in batch["assignments"]] == ["easy"]
    assert batch["unplaceable"][0]["reasons"] == refusal.json()["reasons"]


def test_a_workflow_grows_until_it_is_closed(client):
    post(client, "/workflows", id="g", tasks=[{"id": "a", "workload": 4}], open=True, time=0)
    post(
        client,
        "/events",
        events=[{"type": "task_finished", "workflow_id": "g", "task_id": "a", "time": 1}],
    )
    more = {"workflow_id": "g", "tasks": [{"id": "b", "workload": 8, "parents": ["a"]}]}
    assert post(client, "/tasks", **more) == post(client, "/tasks", **more)
    assign(client, "c", workflow_id="g", task={"workload": 12, "parents": ["b"]})
    assert client.get("/workflows/g").json()["lower_bound"] == (4 + 8 + 12) / 4

    def code(**task):
        return client.post("/tasks", json={"workflow_id": "g", "tasks": [task]}).json()["code"]

    assert (code(id="b"), code(id="z", parents=["y"])) == ("task_conflict", "unknown_parent")
    report(client, "workflow_closed", workflow_id="g")
    assert code(id="z") == "workflow_closed"


def test_a_described_task_without_a_workflow_is_its_own(client):
    assert post(client, "/assign", task_id="lone", task={"workload": 8})["workflow_id"] == "lone"
    report(client, "task_finished", "lone", workflow_id="lone", time=2)
    assert client.get("/workflows/lone").json()["flowtime"] == 2


def test_a_batch_is_in_the_best_order_and_all_or_nothing(client):
    tasks = [
        {"id": "leaf", "workload": 9},
        {"id": "root", "workload": 1},
        {"id": "x", "workload": 99, "parents": ["root"]},
    ]
    post(client, "/workflows", id="v", tasks=tasks)
    asks = [{"workflow_id": "v", "task_id": name} for name in ("leaf", "root")]
    assert (
        client.post(
            "/assign/batch", json={"tasks": [*asks, {"workflow_id": "v", "task_id": "?"}]}
        ).status_code
        == 404
    )
    assert client.get("/status").json()["assignments"] == 0
    answer = post(client, "/assign/batch", tasks=asks)
    assert [(a["task_id"], a["policy"]) for a in answer["assignments"]] == [
        ("root", "raise"),
        ("leaf", "raise"),
    ]
    assert post(client, "/assign/batch", tasks=asks) == answer


def test_deferred_tasks_are_placed_when_a_machine_frees_or_their_time_is_up(client):
    asks = [{"workflow_id": "w", "task_id": name} for name in "abc"]
    report(client, "machine_lost", machine_id="slow")
    first = post(client, "/assign/batch", tasks=asks, defer=True)
    assert [a["task_id"] for a in first["assignments"]] == ["a"]
    assert [(d["task_id"], d["offer_again_by"]) for d in first["deferred"]] == [
        ("b", 20),
        ("c", 30),
    ]
    report(client, "task_finished", "a", time=10)
    second = post(client, "/assign/batch", tasks=asks[1:], defer=True)
    assert [(a["task_id"], a["expected_start"]) for a in second["assignments"]] == [("b", 10)]
    assert post(client, "/assign/batch", tasks=asks[2:], defer=True, time=119)["assignments"] == []
    assert post(client, "/assign/batch", tasks=asks[2:], defer=True, time=120)["deferred"] == []


def test_explain_shows_the_candidates_the_votes_and_the_tie_break(open_client, tmp_path):
    publish(tmp_path / "model", scrambled_networks(Architecture(prior_weight=0)))
    client = open_client(model=tmp_path / "model")
    post(
        client,
        "/machines",
        machines=[{"id": f"m{i}", "speed": 1 + i // 2} for i in range(10)],
        clock="virtual",
    )
    ties = 0
    for number in range(40):
        answer = post(
            client, "/assign", task_id=str(number), task={"workload": 1 + number % 7}, explain=True
        )
        why = answer["explanation"]
        chosen = next(c for c in why["candidates"] if c["machine_id"] == answer["machine_id"])
        votes = [c["votes"] for c in why["candidates"] if c["votes"] is not None]
        assert (len(why["candidates"]), len(votes), sum(votes)) == (10, 5, 5)
        assert chosen["votes"] == max(votes) == why["votes"].count(answer["machine_id"])
        assert chosen["expected_finish"] == answer["expected_finish"]
        assert bool(why["tie_break"]) == (votes.count(max(votes)) > 1)
        if why["tie_break"]:
            ranks = why["tie_break"]["mean_ranks"]
            assert ranks[answer["machine_id"]] == min(ranks.values())
            ties += 1
    assert ties


def test_an_abandoned_workflow_is_dropped_and_a_later_event_revives_it(client):
    assign(client, "a")
    post(client, "/workflows", id="in-time", tasks=[{"id": "x"}], time=1005)
    assert client.get("/workflows/w").json()["status"] == "running"
    post(client, "/workflows", id="too-late", tasks=[{"id": "x"}], time=1100)
    assert (client.get("/workflows/w").json()["status"], machine(client, "fast")["queued"]) == (
        "abandoned",
        0,
    )
    report(client, "task_finished", "a", assignment_id="a1")
    assert (client.get("/workflows/w").json()["status"], statuses(client)[0]) == (
        "running",
        "finished",
    )


def test_a_wall_pool_that_nobody_writes_to_drops_its_workflows_too(open_client):
    client = open_client(abandon_after=1)
    post(client, "/machines", machines=[{"id": "m"}])
    post(client, "/workflows", id="w", tasks=[{"id": "a"}])
    wait_for(lambda: client.get("/workflows/w").json()["status"] == "abandoned", "the sweep")
    assert metric(client, "raise_dropped_workflows_total", reason="abandoned") == 1


def test_a_sync_rebuilds_an_empty_pool_and_cancels_what_it_leaves_out(client):
    tasks = [
        {
            "id": "a",
            "workload": 8,
            "status": "finished",
            "machine_id": "m",
            "started_at": 1,
            "finished_at": 5,
        },
        {"id": "b", "workload": 8, "status": "assigned", "machine_id": "m"},
        {"id": "c", "workload": 8, "status": "running", "machine_id": "m", "started_at": 5},
        {"id": "d", "parents": ["a"]},
        {"id": "e", "parents": ["b"]},
    ]
    state = {
        "machines": [{"id": "m", "speed": 2}],
        "workflows": [{"id": "v", "tasks": tasks, "time": 1}],
    }
    for pool in ("default", "empty"):
        answer = post(client, f"/sync?pool={pool}", **state, clock="virtual", time=6)
        assert answer["ready"] == [{"workflow_id": "v", "task_id": "d"}]
        [only] = client.get(f"/status?pool={pool}").json()["machines"]
        assert (only["queued"], only["free_at"]) == (2, 13)
    assert client.get("/workflows/w").json()["status"] == "cancelled"


def test_estimates_show_in_the_status_and_survive_a_kill(start_server, store_flags):
    server = start_server(*store_flags)
    server.post("/machines", machines=[{"id": name, "speed": 4} for name in "xyz"], clock="virtual")
    server.post("/workflows", id="w", tasks=[{"id": str(i), "type": "map"} for i in range(60)])
    ran = [("x", 10), ("y", 10), ("z", 40)] * 20
    events = [
        {"type": "task_finished", "workflow_id": "w", "task_id": str(i), "machine_id": name}
        | {"started_at": 50 * i, "time": 50 * i + seconds}
        for i, (name, seconds) in enumerate(ran)
    ]
    server.post("/events", events=events)
    status = server.status()
    assert [m["estimated_speed"] for m in status["machines"]] == pytest.approx([4, 4, 1], rel=0.1)
    [estimate] = status["estimates"]
    assert (estimate["type"], estimate["observations"]) == ("map", 60)
    assert (estimate["hint_factor"], estimate["workload"]) == (None, pytest.approx(40, rel=0.1))
    server.kill()
    assert start_server(*store_flags).status() == status


def test_a_batch_that_the_store_refuses_leaves_nothing_behind(start_server, redis_server):
    server = start_server("--redis-url", redis_server.url)
    server.post("/machines", machines=[{"id": "m"}], clock="virtual")
    before, asks = server.status(), [{"task_id": name, "task": {}} for name in "ab"]
    redis_server.kill()
    assert server.client.post("/assign/batch", json={"tasks": asks}).status_code == 503
    redis_server.start()
    wait_for(lambda: server.client.get("/readyz").is_success, "readiness")
    assert server.status() == before
    assert len(server.post("/assign/batch", tasks=asks)["assignments"]) == 2
    assert metric(server.client, "raise_assignments_total") == 2


def test_two_losses_in_one_request_still_list_the_tasks(client):
    assign(client, "a")
    events = [
        {"type": "machine_lost", "machine_id": "fast", "time": 5},
        {"type": "machine_restarted", "machine_id": "fast", "time": 6},
    ]
    assert [task["task_id"] for task in post(client, "/events", events=events)["place_again"]] == [
        "a"
    ]
    undated = {"type": "machine_restarted", "machine_id": "fast"}
    assert client.post("/events", json={"events": [undated]}).status_code == 422


@pytest.mark.parametrize("kind", ["task_started", "task_failed", "task_finished"])
def test_a_late_event_from_a_lost_machine_leaves_the_new_attempt_alone(client, kind):
    assign(client, "a")
    report(client, "machine_restarted", machine_id="fast", time=5)
    report(client, "task_started", "a", machine_id="slow", time=6)
    assert report(client, kind, "a", machine_id="fast", time=4)["applied"] == []
    assert machine(client, "slow")["queued"] == 1
    assert (
        client.post("/assign", json={"workflow_id": "w", "task_id": "a"}).json()["code"]
        == "task_running"
    )


def test_an_undated_loss_counts_as_the_latest_event(client):
    post(client, "/machines", machines=[{"id": "fast", "speed": 4}], time=100)
    report(client, "machine_lost", machine_id="fast")
    assert assign(client, "a")["machine_id"] == "slow"


def test_a_time_on_another_clock_is_refused(open_client):
    client = open_client()
    post(client, "/machines", machines=[{"id": "m"}])
    assign(client, "a", task={})
    event = {"type": "task_finished", "workflow_id": "w", "task_id": "a", "started_at": 0}
    assert client.post("/events", json={"events": [event]}).json()["code"] == "invalid_time"


def test_a_cancelled_task_or_a_fresh_hint_does_not_refuse_a_batch(client):
    report(client, "task_cancelled", "a", machine_id="slow", still_running=True)
    asks = [{"workflow_id": "w", "task_id": name, "task": {"workload": 41}} for name in "ab"]
    answer = post(client, "/assign/batch", tasks=asks)
    assert [(t["task_id"], t["code"]) for t in answer["unplaceable"]] == [("a", "task_cancelled")]
    assert (len(answer["assignments"]), machine(client, "slow")["queued"]) == (1, 1)


def test_an_idle_session_and_an_abandoned_workflow_can_go_on(client):
    assign(client, "x", workflow_id="session", task={})
    report(client, "task_finished", "x", workflow_id="session", time=1)
    post(client, "/workflows", id="later", tasks=[{"id": "x"}], time=5000)
    assert [client.get(f"/workflows/{w}").json()["status"] for w in ("session", "w")] == [
        "finished",
        "abandoned",
    ]
    assign(client, "y", workflow_id="session", task={})
    assert client.get("/workflows/session").json()["open"]
    workflow = {"id": "w", "tasks": [{"id": name, "workload": 40} for name in "abc"]}
    assert len(post(client, "/sync", machines=[], workflows=[workflow])["ready"]) == 3


def test_a_workflow_that_sync_lists_is_not_abandoned_for_its_silence(open_client):
    client = open_client(abandon_after=500)
    state = {"machines": [{"id": "m"}], "workflows": [{"id": "w", "tasks": [{"id": "a"}]}]}
    for time in (0, 700):
        post(client, "/sync", **state, clock="virtual", time=time)
    assert client.get("/workflows/w").json()["status"] == "running"
