"""Work that the server lets go of is freed, and so is cyclic garbage."""

import gc
import os
import signal
import sys

import pytest

from service.api.schemas.requests import TaskIn
from service.core import archive
from service.core.events import TaskAssigned
from service.core.machines import Machine
from service.core.specs import TaskSpec
from service.core.task import Task
from service.core.workflow import Workflow
from support.processes import metric, post, wait_for

DIAMOND = [
    {"id": "a", "type": "x"},
    {"id": "b", "parents": ["a"]},
    {"id": "c", "parents": ["a"]},
    {"id": "d", "parents": ["b", "c"]},
]
MACHINES = [{"id": "m1", "speed": 1}, {"id": "m2", "speed": 3}]


def references_to_classes():
    """Each instance holds a reference to its class, even one that the collector cannot see."""
    gc.collect()
    kinds = (Task, TaskSpec, TaskAssigned, TaskIn, Workflow, Machine)
    return {kind.__name__: sys.getrefcount(kind) for kind in kinds}


@pytest.fixture
def client(open_client, monkeypatch):
    monkeypatch.setattr(archive, "_UNPACKED_TASKS", 8)
    return open_client(max_unfinished_tasks=3000)


@pytest.fixture
def alive(client):
    """A function that counts the instances that were made during the test and still exist."""
    # FastAPI builds its validators, which refer to the classes, at a route's first request.
    client.get("/nowhere")
    before = references_to_classes()

    def count():
        now = references_to_classes()
        return {name: now[name] - before[name] for name in now if now[name] != before[name]}

    return count


def run(client, workflow_id, finishing="abcd"):
    post(client, "/workflows", id=workflow_id, tasks=DIAMOND)
    for task_id in "abcd":
        post(client, "/assign", workflow_id=workflow_id, task_id=task_id)
    ends = [{"type": "task_finished", "workflow_id": workflow_id, "task_id": t} for t in finishing]
    post(client, "/events", events=ends)


def test_packed_and_deleted_workflows_are_freed(client, alive):
    post(client, "/machines", machines=MACHINES)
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
    # Two ended workflows stay unpacked, beside the three that are running.
    assert (alive()["Task"], alive()["Workflow"]) == (8 + 4 + 2, 2 + 3)

    # A packed workflow can still be asked about.
    assert post(client, "/assign", workflow_id="w3", task_id="d")["assignment_id"] == "a16"
    assert client.delete("/pool?pool=default").json()["deleted"]
    wait_for(lambda: not alive(), "the pool's objects to be freed", 20)


def test_refused_and_repeated_requests_leave_nothing(client, alive):
    tasks = [{"id": str(number)} for number in range(2000)]
    post(client, "/machines", machines=MACHINES)
    post(client, "/workflows", id="w", tasks=tasks)
    kept = {"Machine": 2, "Workflow": 1, "Task": 2000, "TaskSpec": 2000}
    wait_for(lambda: alive() == kept, "the body to be freed", 20)
    cycle = {"id": "x", "parents": ["x"]}
    for path, body, status in [
        ("/workflows", {"id": "w", "tasks": tasks}, 200),
        ("/workflows", {"id": "w", "tasks": tasks[1:]}, 409),
        ("/workflows", {"id": "too many", "tasks": tasks}, 422),
        ("/workflows", {"id": "cyclic", "tasks": [*tasks[:900], cycle]}, 422),
        ("/workflows", {"id": "typo", "tasks": [*tasks, {"idd": "x"}]}, 422),
        ("/tasks", {"workflow_id": "w", "tasks": [*tasks, {"id": "new"}]}, 409),
        ("/assign", {"task_id": "unfit", "task": {"slots": 9}}, 409),
    ]:
        assert client.post(path, json=body).status_code == status
    wait_for(lambda: alive() == kept, "the refused work to be freed", 20)


# Loaded into a real server. At SIGUSR1 it leaves a cycle that only a full collection can free.
PROBE = """
import gc, os, signal, threading, weakref

class Cycle:
    pass

def log_full_collection(phase, about):
    if phase == "start" and about["generation"] == 2:
        os.write(2, f"full collection in {threading.current_thread().name}\\n".encode())

def leave_cycle(*_):
    cycle = Cycle()
    cycle.itself = cycle
    weakref.finalize(cycle, os.write, 2, b"the cycle is freed\\n")
    gc.collect(1)

gc.callbacks.append(log_full_collection)
signal.signal(signal.SIGUSR1, leave_cycle)
"""


def test_a_real_server_collects_cycles_but_not_while_it_parses(start_server, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(PROBE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    server = start_server("--learner", "off")
    server.post("/machines", machines=[{"id": "m"}])
    collections = metric(server.client, "raise_full_collections_total")
    server.process.send_signal(signal.SIGUSR1)
    wait_for(lambda: "the cycle is freed" in server.log.read_text(), "a full collection")
    assert metric(server.client, "raise_full_collections_total") > collections

    server.post("/workflows", id="w", tasks=[{"id": str(n)} for n in range(40_000)])
    assert server.post("/assign", workflow_id="w", task_id="39999")["policy"] == "raise"
    since_start = server.log.read_text().partition("listening on")[2].splitlines()
    assert {line for line in since_start if line.startswith("full collection")} == {
        "full collection in garbage-collector"
    }
