"""Resources, sizes and files' names on the routes other than `/dispatch`."""

import json

import pytest

from service.core.specs import Input
from support.calls import GIB, NODE, event, work
from support.processes import post


@pytest.fixture
def client(open_client):
    client = open_client(policy="eft")
    post(client, "/machines", clock="virtual", machines=[NODE])
    return client


def bodies_with(**fields):
    """Each place where a request describes a task, with the path that a refusal names."""
    task, ask = {"id": "t", **fields}, {"task_id": "t", "task": fields}
    workflow = {"id": "t", "tasks": [task]}
    return [
        ("/workflows", workflow, "tasks[0]"),
        ("/tasks", {"workflow_id": "t", "tasks": [task]}, "tasks[0]"),
        ("/assign", ask, "task"),
        ("/assign/batch", {"tasks": [ask]}, "tasks[0].task"),
        ("/sync", {"engine": "e", "workflows": [workflow]}, "workflows[0].tasks[0]"),
        ("/dispatch", {"workflows": [workflow]}, "workflows[0].tasks[0]"),
        ("/dispatch", {"ready": [ask]}, "ready[0].task"),
    ]


def test_a_wrong_amount_is_named_with_what_to_write_on_every_route(client):
    for amounts, advice in [
        ({"memory": "4GB"}, "\"4GB\" of 'memory'; give bytes as a number"),
        ({"memory": -1}, "-1 of 'memory'; give 0, or a number from"),
        ({"x": float("nan")}, "nan of 'x'; give 0, or"),
        ({"x": float("inf")}, "inf of 'x'; give 0, or"),
        ({"x": 10**400}, "of 'x'; give 0, or"),
        ({"gpu": True}, "true of 'gpu'; give a number"),
        ({"gpu": None}, "null of 'gpu'; give a number"),
        ({"gpu": 0.5}, "give a whole number"),
        ({"slots": 2}, "give slots as a field"),
        ({"": 1}, "give each resource a name"),
        ({"\ud800": 1}, "give each resource a name"),
        ({str(n): 1 for n in range(33)}, "the limit is 32"),
        (["gpu"], "give an object"),
    ]:
        machines = "/machines", {"machines": [{"id": "m", "resources": amounts}]}, "machines[0]"
        for path, body, place in [machines, *bodies_with(resources=amounts)]:
            headers = {"Content-Type": "application/json"}
            response = client.post(path, content=json.dumps(body), headers=headers)
            assert (response.status_code, response.json()["code"]) == (422, "invalid_resource")
            assert response.json()["detail"].startswith(f"{place}.resources")
            assert advice in response.json()["detail"]
    misplaced = client.post("/assign", json={"task_id": "t", "task": {"gpus": 1}})
    assert '"resources": {"gpu": NUMBER}' in misplaced.json()["detail"]


def test_every_route_keeps_resources_size_and_the_names_of_inputs(client):
    fields = {"resources": {"gpu": 1, "x": 0}, "size": 7, "inputs": [{"size": 3, "id": "file"}]}
    scheduler = client.app.state.scheduler
    for number, (path, body, _) in enumerate(bodies_with(**fields)):
        post(client, f"/machines?pool={number}", machines=[NODE])
        if path == "/tasks":
            post(client, f"/workflows?pool={number}", id="t", tasks=[{"id": "first"}], open=True)
        post(client, f"{path}?pool={number}", **body)
        *_, task = client.get(f"/workflows/t?pool={number}").json()["tasks"]
        assert (task["slots"], task["resources"], task["size"]) == (1, {"gpu": 1}, 7)
        stored = scheduler.pool(str(number)).workflow("t").task("t")
        assert stored.spec.inputs == (Input(3, id="file"),)
    offer = {"task_id": "t", "task": {}, "inputs": [{"size": 1, "id": "late"}]}
    post(client, "/assign/batch", tasks=[offer])
    assert scheduler.pool("default").workflow("t").task("t").spec.inputs == (Input(1, id="late"),)


def test_an_explanation_has_what_was_free_at_each_decision(client):
    call = work("w", 2, slots=2, resources={"gpu": 1, "memory": GIB})
    post(client, "/workflows", **call["workflows"][0])
    placed = post(client, "/assign/batch", tasks=call["ready"], explain=True)["assignments"]
    first, second = (each["explanation"] for each in placed)
    assert first["needs"] == {"slots": 2, "gpu": 1, "memory": GIB}
    assert first["candidates"][0]["free"] == {"slots": 8, "gpu": 2, "memory": 16 * GIB}
    assert second["candidates"][0]["free"] == {"slots": 6, "gpu": 1, "memory": 15 * GIB}
    [machine] = client.get("/status").json()["machines"]
    assert machine.items() >= {**NODE, "free_resources": {"gpu": 0, "memory": 14 * GIB}}.items()


def test_the_devices_that_an_engine_reports_are_not_given_out(client):
    call = work("w", 2, resources={"gpu": 1})
    post(client, "/workflows", **call["workflows"][0])
    started = event("task_started", call["ready"][0], machine_id="node")
    refused = client.post("/events", json={"events": [{**started, "gpus": [0, 1]}]})
    assert refused.json()["code"] == "invalid_resource"
    post(client, "/events", events=[{**started, "gpus": [0]}])
    assert post(client, "/assign", **call["ready"][1])["gpus"] == [1]


def test_each_part_of_a_long_answer_says_what_its_tasks_wait_for(client):
    call = work("w", 250, resources={"gpu": 1})
    call["workflows"][0]["tasks"].append({"id": "last", "parents": ["w7"]})
    post(client, "/dispatch", **call)
    *offered, last = (task["waiting_for"] for task in client.get("/workflows/w").json()["tasks"])
    assert [each["reason"] for each in offered if each] == ["resource"] * 248
    assert (last["reason"], "'w7'" in last["detail"]) == ("parent", True)
