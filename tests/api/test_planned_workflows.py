import pytest

from support.processes import post

TASKS = [{"id": name, "workload": 3600} for name in "abc"]
MACHINES = [{"id": "cheap", "speed": 1}, {"id": "dear", "speed": 8}]


def on_cheap(*names):
    return {"assignments": [{"task_id": name, "machine_id": "cheap"} for name in names]}


@pytest.fixture
def client(open_client):
    client = open_client()
    post(client, "/machines", machines=MACHINES)
    return client


def test_a_plan_gives_the_machines_until_one_is_gone(client):
    priced = [{**m, "price_per_hour": m["speed"] ** 2} for m in MACHINES]
    plans = post(client, "/plan", tasks=TASKS, machines=priced, methods=["moheft"])["plans"]
    post(client, "/workflows", id="w", tasks=TASKS, plan=min(plans, key=lambda plan: plan["cost"]))
    first = post(client, "/assign", workflow_id="w", task_id="a")
    [second] = post(client, "/assign/batch", tasks=[{"workflow_id": "w", "task_id": "b"}])[
        "assignments"
    ]
    assert {(each["machine_id"], each["policy"]) for each in (first, second)} == {("cheap", "plan")}
    post(client, "/events", events=[{"type": "machine_lost", "machine_id": "cheap"}])
    third = post(client, "/assign", workflow_id="w", task_id="c")
    assert (third["machine_id"], third["policy"]) == ("dear", "raise")


def test_a_retry_leaves_the_planned_machine_that_failed_it(client):
    post(client, "/workflows", id="w", tasks=TASKS, plan=on_cheap("a"))
    post(client, "/assign", workflow_id="w", task_id="a")
    post(client, "/events", events=[{"type": "task_failed", "workflow_id": "w", "task_id": "a"}])
    assert post(client, "/assign", workflow_id="w", task_id="a")["machine_id"] == "dear"


def test_a_plan_of_another_workflow_is_refused(client):
    def code(plan):
        body = {"id": "w", "tasks": TASKS, "plan": plan}
        return client.post("/workflows", json=body).json().get("code")

    assert code(on_cheap("a", "z")) == "invalid_plan"
    assert code(on_cheap("a", "a")) == "duplicate_task"
    assert [code(on_cheap(name)) for name in "aab"] == [None, None, "workflow_conflict"]
