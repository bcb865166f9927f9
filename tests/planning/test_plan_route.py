import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from fastapi.testclient import TestClient

from raise_client import _calls as calls
from service.api.app import create_app
from service.api.bodies import MAX_PLAN_BYTES
from service.runtime import plan_queue
from service.settings import Settings
from support.plan_checks import (
    check_answer,
    check_matches,
    have_room,
    list_schedule_points,
    random_body,
    random_instances_body,
)
from support.processes import has_ended, metric, post, wait_for

BODY = {**random_body(0, 4, 2), "methods": ["moheft"]}
TASK, MACHINE = {"id": "a", "workload": 1}, {"id": "m", "speed": 1, "price_per_hour": 1}


def planner_of(pid=None):
    [child] = [
        each
        for each in psutil.Process(pid).children()
        if not has_ended(each) and "service.runtime.planner_process" in each.cmdline()
    ]
    return child


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    settings = Settings(data_dir=tmp_path_factory.mktemp("data"), learner="off", policy="eft")
    with TestClient(create_app(settings)) as client:
        yield client


def test_the_default_answers_with_checked_plans(client):
    body = {**random_body(1, 6, 3), "deadline": 1e6}
    body["tasks"][0]["inputs"].append({"size": 1e9, "machine_id": "é/#\n"})
    answer = post(client, "/plan?pool=any", **body)
    check_answer(body, answer)
    assert [each["method"] for each in answer["searches"]] == ["moheft", "local-search"]
    assert answer["choice"]["index"] == len(answer["plans"]) - 1


def test_the_clients_plan_for_instances_is_checked_and_followed(client):
    body = random_instances_body(0, 14, 3)
    call = calls.plan(**body, max_evaluations=200, time_limit=60)
    answer = post(client, call.path, **json.loads(call.body))
    check_answer(body, answer)
    check_matches(answer, list_schedule_points(body))

    fastest, tasks = answer["plans"][0], {task["id"]: task for task in body["tasks"]}
    machines = {m["id"]: {k: m[k] for k in m.keys() - {"price_per_hour"}} for m in body["machines"]}
    workflow = {"id": "w", "tasks": body["tasks"], "plan": fastest}
    news = {"clock": "virtual", "machines": [*machines.values()], "workflows": [workflow]}
    offered, finished, running, followed, now = set(), set(), {}, {}, 0
    while len(finished) < len(tasks):
        ready = [n for n in tasks if n not in offered and finished >= {*tasks[n]["parents"]}]
        offered.update(ready)
        news["ready"] = [{"workflow_id": "w", "task_id": name} for name in ready]
        dispatched = post(client, "/dispatch?pool=planned", time=now, **news)
        for each in dispatched["assignments"]:
            name, machine = each["task_id"], machines[each["machine_id"]]
            followed[name] = machine["id"], each["policy"]
            running[name] = now + tasks[name]["workload"] / machine["speed"]
            assert have_room(
                [tasks[n] for n in running if followed[n][0] == machine["id"]], machine
            )
        name = min(running, key=running.get)
        now = running.pop(name)
        finished.add(name)
        event = {"type": "task_finished", "workflow_id": "w", "task_id": name, "time": now}
        news = {"after": dispatched["cursor"], "events": [event]}
    assert followed == {a["task_id"]: (a["machine_id"], "plan") for a in fastest["assignments"]}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"tasks": []}, "tasks"),
        ({"tasks": [{**TASK, "parents": ["a"]}]}, "cycle"),
        ({"tasks": [{**TASK, "slots": 2}]}, "task 'a' needs 2 slots"),
        ({"tasks": [{**TASK, "resources": {"gpu": 1}}]}, "no machine has any 'gpu'"),
        ({"machines": [{**MACHINE, "slots": 0}]}, "machines[0].slots"),
        ({"machines": [{**MACHINE, "resources": {"memory": "4G"}}]}, "machines[0].resources"),
        ({"billing": "hourly"}, "billing: Input should be 'held' or 'span'"),
        ({"tasks": [{**TASK, "labels": ["gpu"]}]}, "candidates of task 'a'"),
        ({"tasks": [{"id": str(n)} for n in range(2001)]}, "tasks: List should have at most 2000"),
        ({"tasks": [TASK, {"id": "b", "parents": ["a"] * 20_001}]}, "at most 20,000"),
        ({"machines": [MACHINE, MACHINE]}, "duplicate machine id 'm'"),
        ({"machines": [{"id": "m", "speed": 1}]}, "machines[0].price_per_hour"),
        ({"billing_unit": 0}, "billing_unit"),
        ({"time_limit": 61}, "time_limit"),
        ({"methods": ["best"]}, "methods[0]"),
        ({"dead_line": 1}, "dead_line: unknown field"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(client, changes, words):
    response = client.post("/plan", json={**BODY, **changes})
    assert response.status_code == 422
    assert words in response.json()["detail"]


def test_a_large_body_is_refused_whether_or_not_its_length_is_declared(client):
    data = json.dumps(BODY).encode() + b" " * MAX_PLAN_BYTES
    for content in (data, iter([data])):
        response = client.post("/plan", content=content)
        assert (response.status_code, response.json()["code"]) == (413, "body_too_large")


def test_a_full_queue_refuses_while_assign_answers(client):
    post(client, "/plan", **BODY)
    post(client, "/machines", machines=[{"id": "m", "speed": 1}])
    child = planner_of()
    with ThreadPoolExecutor(plan_queue.MAX_PENDING) as threads:
        child.suspend()
        try:
            waiting = [threads.submit(post, client, "/plan", **BODY) for _ in range(4)]
            wait_for(lambda: metric(client, "raise_pending_plans") == 4, "a full queue")
            refusal = client.post("/plan", json=BODY)
            assignment = post(client, "/assign", task_id="t", task={"workload": 1})
        finally:
            child.resume()
    assert (refusal.status_code, refusal.json()["code"]) == (503, "planner_busy")
    assert refusal.headers["Retry-After"]
    assert assignment["machine_id"] == "m"
    for each in waiting:
        check_answer(BODY, each.result())


@pytest.mark.parametrize("mishap", ["kill", "suspend"])
def test_a_dead_or_hung_planner_is_replaced(client, monkeypatch, mishap):
    post(client, "/plan", **BODY)
    child = planner_of()
    getattr(child, mishap)()
    monkeypatch.setattr(plan_queue, "GRACE_SECONDS", 0.1)
    check_answer(BODY, post(client, "/plan", **BODY, time_limit=60))
    assert has_ended(child)


def test_the_planner_ends_with_a_killed_server(start_server):
    server = start_server("--policy", "eft", "--learner", "off")
    check_answer(BODY, server.post("/plan", **BODY))
    child = planner_of(server.process.pid)
    if psutil.LINUX:
        child.suspend()
    server.kill()
    wait_for(lambda: has_ended(child), "the planner to end")
