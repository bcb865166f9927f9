"""The routes that the console and the operators' commands read."""

import time

import pytest

from service.storage.opening import open_store
from service.storage.recovery import compact
from support.operating import get, make_trouble, offer, report
from support.processes import metric, post, wait_for


@pytest.fixture
def client(open_client):
    return open_client(policy="eft")


def declare(client, *machines):
    post(client, "/machines", machines=[{"speed": 1, **m} for m in machines], clock="virtual")


def test_a_machine_in_trouble_stands_out(client):
    make_trouble(client)
    kinds = ["failing", "expired", "overdue", "lost", "cordoned", "draining"]
    problems = get(client, "/attention")["problems"]
    assert [(each["kind"], each["machine_id"]) for each in problems] == [(k, k) for k in kinds]
    assert problems[2]["detail"] == (
        "task 'slow' of workflow 'trouble' has run for 17 min, where 10 s was expected"
    )
    assert [m["id"] for m in get(client, "/machines")["machines"]] == [*kinds, "healthy"]
    assert get(client, "/machines", state="problem")["total"] == 6
    active = get(client, "/machines", state="active")["machines"]
    assert [machine["id"] for machine in active] == ["failing", "overdue", "healthy"]
    assert [metric(client, "raise_machine_problems", kind=kind) for kind in kinds] == [1] * 6
    # A day later, a lost machine is only in the list.
    report(client, "machine_uncordoned", machine_id="cordoned", time=100_000)
    assert "lost" not in get(client, "/attention")["counts"]
    assert get(client, "/machines", state="lost")["total"] == 1


def test_work_that_cannot_go_on_needs_attention(client):
    declare(client, {"id": "m"})
    offer(client, "held", [{"id": "a", "workload": 1000}], engine="dead")
    offer(client, "waits", [{"id": "a", "workload": 5}], engine="dead", deadline=50)
    report(client, "workflow_cancelled", workflow_id="held")
    offer(client, "wide", [{"id": id, "slots": 9} for id in "ab"], time=100)
    found = [
        (p["kind"], p["workflow_id"], p["detail"]) for p in get(client, "/attention")["problems"]
    ]
    assert [each[:2] for each in found] == [
        ("deadline_missed", "waits"),
        ("unplaceable", "wide"),
        ("silent_engine", "held"),
        ("silent_engine", "waits"),
    ]
    assert "9 slots" in found[1][2]
    assert "keep their room" in found[2][2]


def test_an_engine_that_died_shows_whatever_its_tasks_were_doing(client):
    declare(client, {"id": "m", "slots": 2})
    offer(client, "blind", [{"id": "a"}], engine="dead")
    offer(client, "half", [{"id": "a"}, {"id": "b", "parents": ["a"]}], engine="dead")
    report(client, "task_finished", workflow_id="half", task_id="a", time=10)
    assert get(client, "/attention")["problems"] == []
    offer(client, "new", [{"id": "a", "workload": 1}], time=86_405)
    stalled, overdue = get(client, "/attention")["problems"]
    assert stalled["detail"] == "its engine 'dead' has asked for none of its ready tasks for 24 h"
    assert overdue["detail"] == "task 'a' of workflow 'blind' has run for 24 h"


def test_a_dead_engines_deadline_is_at_risk_even_after_a_restart(client, open_client):
    post(client, "/machines", machines=[{"id": "m"}])
    tasks = [{"id": id, "workload": 1000} for id in "ab"]
    offer(client, "w", tasks, engine="dead", deadline=time.time() + 86_400)
    client.app.state.scheduler.close()
    client = open_client(policy="eft", engine_timeout=0.2)
    wait_for(lambda: get(client, "/attention")["problems"], "the engine to count as silent")
    at_risk, silent = get(client, "/attention")["problems"]
    assert at_risk["detail"].endswith("and it waits for its engine")
    assert silent["detail"] == "its engine 'dead' has stopped calling, so its tasks cannot start"


def test_a_stall_counts_from_a_finish_that_came_early(client):
    declare(client, {"id": "m"})
    tasks = [{"id": "a", "workload": 36_000}, {"id": "b", "workload": 1, "parents": ["a"]}]
    offer(client, "w", tasks, deadline=10_000)
    report(client, "task_finished", workflow_id="w", task_id="a", time=60)
    assert get(client, "/attention")["problems"] == []
    offer(client, "other", [{"id": "a", "workload": 1}], time=7260)
    at_risk, stalled = get(client, "/attention")["problems"]
    assert at_risk["kind"] == "deadline_at_risk"
    assert stalled["detail"].endswith("has asked for none of its ready tasks for 2 h")


def test_a_finished_workflow_whose_cancelled_task_holds_room(client, caplog):
    declare(client, {"id": "m", "slots": 2})
    offer(client, "w", [{"id": id, "workload": 100} for id in "ab"], deadline=50)
    report(client, "task_finished", workflow_id="w", task_id="a", time=10)
    report(client, "task_cancelled", workflow_id="w", task_id="b", time=11)
    offer(client, "other", [{"id": "a", "workload": 100}], time=100)
    assert get(client, "/workflows/w")["progress"]["stopping"] == 1
    assert get(client, "/attention")["problems"] == []
    assert metric(client, "raise_deadlines_at_risk") == 0
    assert report(client, "workflow_cancelled", workflow_id="w")["ignored"]
    caplog.set_level("INFO", "service.api.audit")
    caplog.clear()
    assert report(client, "workflow_cancelled", workflow_id="w", still_running=False)["applied"]
    assert "cancelled task 'b' of workflow 'w'" in caplog.text
    freed = get(client, "/workflows/w")
    assert (freed["status"], freed["deadline_status"], freed["progress"]["stopping"]) == (
        "finished",
        "met",
        0,
    )


def test_every_machine_can_be_found(client):
    declare(client, *({"id": f"Node/{n}", "kind": f"k{n % 2}"} for n in range(500)))
    pages = [get(client, "/machines", offset=start)["machines"] for start in range(0, 500, 100)]
    assert [m["id"] for page in pages for m in page] == [f"Node/{n}" for n in range(500)]
    assert [m["id"] for m in get(client, "/machines", q="node/499")["machines"]] == ["Node/499"]
    assert get(client, "/machines", q="K1")["total"] == 250
    assert get(client, "/machines/Node%2F499")["kind"] == "k1"
    assert client.get("/machines/nowhere").json()["code"] == "unknown_machine"


def test_a_queue_shows_behind_any_number_of_running_tasks(client):
    declare(client, {"id": "big", "slots": 150})
    asks = [{"workflow_id": "w", "task_id": str(n), "task": {"workload": 5}} for n in range(153)]
    post(client, "/assign/batch", tasks=asks)
    machine = get(client, "/machines/big")
    assert (machine["running_count"], machine["queued_count"], len(machine["running"])) == (
        150,
        3,
        100,
    )
    assert [(each["start"], each["finish"]) for each in machine["queue"]] == [(5, 10)] * 3
    assert len(get(client, "/machines/big", offset=100)["running"]) == 50


def test_a_machine_shows_the_room_that_is_reserved_on_it(client):
    declare(client, {"id": "m", "slots": 4})
    offer(client, "now", [{"id": "a", "workload": 10, "slots": 2}])
    offer(client, "wide", [{"id": "a", "workload": 10, "slots": 4}], priority=1)
    offer(client, "narrow", [{"id": "a", "workload": 99}])
    [first, *_] = get(client, "/machines")["machines"][0]["reserved"]
    assert (first["workflow_id"], first["start"], first["slots"]) == ("wide", 10, 4)


def test_a_tasks_history_has_every_attempt_and_outlasts_a_snapshot(open_client, tmp_path):
    def history(client):
        [task] = get(client, "/workflows/w", task="a")["tasks"]
        return [tuple(each.values()) for each in task["history"]]

    def offer_again(time):
        post(client, "/dispatch", engine="e", ready=[ids], time=time)

    client, ids = open_client(policy="eft"), {"workflow_id": "w", "task_id": "a"}
    declare(client, {"id": "m1", "speed": 3}, {"id": "m2", "speed": 2})
    offer(client, "w", [{"id": "a", "workload": 60}, {"id": "b", "parents": ["a"]}], time=1)
    report(client, "task_started", time=2, **ids)
    report(client, "task_failed", time=3, **ids)
    offer_again(4)
    report(client, "machine_lost", machine_id="m2", time=5)
    offer_again(6)
    report(client, "task_finished", time=9, **ids)
    report(client, "workflow_cancelled", workflow_id="w", time=10)
    expected = [
        *[(1, "offered", None), (1, "assigned", "m1"), (2, "started", "m1"), (3, "failed", "m1")],
        *[
            (4, "offered", None),
            (4, "assigned", "m2"),
            (4, "started", "m2"),
            (5, "withdrawn", "m2"),
        ],
        *[(6, "offered", None), (6, "assigned", "m1"), (6, "started", "m1"), (9, "finished", "m1")],
    ]
    assert history(client) == expected
    assert get(client, "/workflows/w", task="b")["tasks"][0]["history"] == [
        {"time": 10, "event": "cancelled", "machine_id": None}
    ]
    assert history(restarted_after_a_snapshot(client, open_client, tmp_path)) == expected


def restarted_after_a_snapshot(client, open_client, folder):
    client.app.state.scheduler.close()
    store = open_store(folder, None)
    compact(store, "default")
    assert store.snapshots("default")
    store.close()
    return open_client(policy="eft")


@pytest.mark.parametrize("idle_seconds", [None, 60, 3 * 86_400])
def test_the_chart_and_the_time_go_on_after_a_restart(open_client, tmp_path, idle_seconds):
    client, started = open_client(policy="eft"), time.time()
    post(client, "/machines", machines=[{"id": "m"}])
    if idle_seconds:
        then = started - idle_seconds
        post(client, "/assign", task_id="t", task={}, time=then - 5)
        report(client, "task_finished", workflow_id="t", task_id="t", time=then)
    before = get(client, "/overview")
    after = get(restarted_after_a_snapshot(client, open_client, tmp_path), "/overview")
    assert after["now"] >= before["now"] >= started
    assert after["flowtimes"] == before["flowtimes"]
    assert len(after["flowtimes"]) == bool(idle_seconds)


def test_a_workflows_tasks_can_be_filtered_and_paged(client):
    declare(client, {"id": "m"})
    tasks = [{"id": "last", "type": "Merge", "parents": ["t0"]}]
    offer(client, "w", tasks + [{"id": f"t{n}", "workload": 300 - n} for n in range(300)])

    def listed(**query):
        answer = get(client, "/workflows/w", **query)
        return answer["matching_tasks"], [task["id"] for task in answer["tasks"]]

    assert get(client, "/workflows/w", limit=0)["progress"] == {
        **{"finished": 0, "cancelled": 0, "stopping": 0},
        **{"running": 1, "not_started": 300},
    }
    assert listed(limit=2, offset=299) == (301, ["t298", "t299"])
    assert listed(q="MERGE") == listed(task="last") == listed(status="waiting") == (1, ["last"])
    count, ids = listed(status="not_started")
    assert (count, len(ids), ids[-1]) == (300, 300, "last")
    assert client.get("/workflows/w?task=nobody").json()["code"] == "unknown_task"
    assert "use pool, task" in client.get("/workflows/w?tsk=last").json()["detail"]


def test_a_long_timeline_keeps_its_critical_path(client):
    declare(client, {"id": "m"})
    middle = [{"id": f"t{n}", "workload": 1 + (n == 777), "parents": ["in"]} for n in range(1000)]
    last = {"id": "out", "workload": 1, "parents": [task["id"] for task in middle]}
    offer(client, "w", [last, *middle, {"id": "in", "workload": 5}])
    timeline = get(client, "/timeline", workflow_id="w")
    path = [(bar["task_id"], bar["finish"]) for bar in timeline["critical_path"]]
    assert path == [("in", 5), ("t777", 7), ("out", 8)]
    assert (timeline["total"], len(timeline["tasks"])) == (1002, 203)
    assert sum(bar["critical"] for bar in timeline["tasks"]) == 3


@pytest.mark.parametrize(
    ("sort", "order"),
    [("newest", "cab"), ("oldest", "bac"), ("id", "abc"), ("priority", "acb"), ("deadline", "cba")],
)
def test_every_order_of_the_list_has_pages(client, sort, order):
    declare(client, {"id": "m"})
    offer(client, "b", [{"id": "t"}], time=1, priority=-1, deadline=90)
    offer(client, "a", [{"id": "t"}], time=2, priority=2)
    offer(client, "c", [{"id": "t"}], time=3, deadline=80)
    found, token = "", ""
    while token is not None:
        page = get(client, "/workflows", sort=sort, limit=1, next=token)
        found, token = found + page["workflows"][0]["id"], page["next"]
    assert found == order


def test_each_example_of_the_docs_is_accepted_in_their_order(open_client):
    client = open_client()
    statuses, paths = {}, get(client, "/openapi.json")["paths"]
    operations = [(path, *each) for path in paths for each in paths[path].items()]
    # The page lists those with a tag after those without.
    for path, method, operation in sorted(operations, key=lambda each: "tags" in each[2]):
        query = {p["name"]: p["example"] for p in operation.get("parameters", ()) if "example" in p}
        content = operation.get("requestBody", {}).get("content", {})
        body = content.get("application/json", {}).get("example")
        url = path.replace("{id}", query.pop("id", ""))
        statuses[method, path] = client.request(method, url, params=query, json=body).status_code
    assert len(statuses) > 20
    assert {route: status for route, status in statuses.items() if status != 200} == {
        # Only a pool that has learned has a version to roll back.
        ("post", "/models/rollback"): 404
    }
    assert get(client, "/access")["pools"] == []
