"""`/dispatch` over HTTP: a shared cluster, its owners and its operators."""

import pytest

GIB = 2**30
NODE = {"id": "node", "slots": 8, "resources": {"memory": 16 * GIB, "gpu": 2}, "kind": "a100"}


@pytest.fixture
def client(open_client):
    return open_client(policy="eft")


def post(client, path="/dispatch", **body):
    response = client.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def work(workflow_id, count, terms=(), **task):
    """The parts of a call that submit a workflow of alike tasks, and offer them all."""
    tasks = [{"id": f"{workflow_id}{n}", "workload": 100, **task} for n in range(count)]
    return {
        "workflows": [{"id": workflow_id, "tasks": tasks, **dict(terms)}],
        "ready": [{"workflow_id": workflow_id, "task_id": each["id"]} for each in tasks],
    }


def ids(listed):
    return [each["task_id"] for each in listed]


def event(kind, task, **more):
    return {"type": kind, "workflow_id": task["workflow_id"], "task_id": task["task_id"], **more}


def test_tasks_wait_for_a_gpu_and_take_the_one_that_comes_free(client):
    first = post(client, clock="virtual", machines=[NODE], **work("w", 3, resources={"gpu": 1}))
    a, b = first["assignments"]
    assert (a["gpus"], b["gpus"]) == ([0], [1])
    assert "dispatched" not in a
    assert post(client, after=first["cursor"])["assignments"] == []
    second = post(client, after=first["cursor"], time=100, events=[event("task_finished", b)] * 2)
    assert [each["gpus"] for each in second["assignments"]] == [[1]]
    assert [(each["index"], each["reason"]) for each in second["ignored"]] == [(1, "repeat")]
    assert post(client)["assignments"] == [a, *second["assignments"]]
