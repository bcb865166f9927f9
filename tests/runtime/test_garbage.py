"""What is frozen is never collected, so whatever the server lets go must have no cycles."""

import gc
from collections import Counter
from contextlib import contextmanager

from service.core import archive
from service.core.machines import Machine
from service.core.task import Task
from service.core.workflow import Workflow
from support.processes import metric, post, wait_for

DIAMOND = [
    {"id": "a", "type": "x"},
    {"id": "b", "parents": ["a"]},
    {"id": "c", "parents": ["a"]},
    {"id": "d", "parents": ["b", "c"]},
]


@contextmanager
def without_the_collector():
    """Gives what counts the core's objects that have been made since, and are still there."""

    def count():
        return Counter(type(o) for o in gc.get_objects() if type(o) in (Task, Workflow, Machine))

    gc.collect()
    gc.freeze()
    gc.disable()
    try:
        yield count
    finally:
        gc.enable()
        gc.unfreeze()


def run(client, workflow_id, finishing="abcd"):
    post(client, "/workflows", id=workflow_id, tasks=DIAMOND)
    for task_id in "abcd":
        post(client, "/assign", workflow_id=workflow_id, task_id=task_id)
    ends = [{"type": "task_finished", "workflow_id": workflow_id, "task_id": t} for t in finishing]
    post(client, "/events", events=ends)


def test_packed_repeated_and_deleted_workflows_are_freed_by_counting(open_client, monkeypatch):
    monkeypatch.setattr(archive, "_UNPACKED_TASKS", 8)
    client = open_client()
    with without_the_collector() as count:
        post(client, "/machines", machines=[{"id": "m1", "speed": 1}, {"id": "m2", "speed": 3}])
        for number in range(10):
            run(client, f"w{number}")
        run(client, "unfinished", finishing="a")
        post(client, "/assign", task_id="described", task={"workload": 1})
        unfit = (
            {"workflow_id": "unfinished", "task_id": "a"},
            {"task_id": "unfit", "task": {"slots": 9}},
        )
        assert post(client, "/assign/batch", tasks=unfit)["unplaceable"]
        assert client.get("/workflows/w0").json()["status"] == "finished"
        assert client.post("/workflows", json={"id": "w1", "tasks": DIAMOND[:1]}).status_code == 409
        wait_for(lambda: count()[Task] == 8 + 4 + 2, "the packed workflows to go", 20)

        # What was taken apart is still there to ask about.
        assert post(client, "/assign", workflow_id="w3", task_id="d")["assignment_id"] == "a16"
        assert client.delete("/pool?pool=default").json()["deleted"]
        wait_for(lambda: not count(), "the pool's objects to go", 20)


def test_a_real_server_freezes_what_survives_and_goes_on_working(start_server):
    server = start_server("--learner", "off")
    server.post("/machines", machines=[{"id": "m"}])
    server.post("/workflows", id="w", tasks=[{"id": str(n)} for n in range(40_000)])
    assert metric(server.client, "raise_full_collections_total") > 0
    assert server.post("/assign", workflow_id="w", task_id="39999")["policy"] == "raise"
