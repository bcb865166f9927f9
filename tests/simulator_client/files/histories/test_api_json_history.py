import pytest

from service.core.errors import InvalidInputError
from simulator_client.files.histories import history as limits
from simulator_client.files.histories.api_json import is_api_json, read_api_json

FIRST = {"id": "a", "type": "fit", "workload": 4, "slots": 2, "size": 9}
SECOND = {"id": "b", "workload": 1, "parents": ["a"], "resources": {"memory": 1e9, "gpu": 1}}
WORKFLOW = {"id": "w", "owner": "ops", "time": 5, "tasks": [FIRST, SECOND]}


def read(document):
    assert is_api_json(document)
    return read_api_json(document, "file")


def with_tasks(*tasks):
    return {"id": "w", "tasks": [*tasks]}


@pytest.mark.parametrize("document", [WORKFLOW, [WORKFLOW], {"workflows": [WORKFLOW]}])
def test_a_declared_workflow_is_a_run_without_times(document):
    history = read(document)
    (run,) = history.runs
    a, b = run.tasks
    assert (run.id, run.owner, run.arrival, history.notes) == ("w", "ops", 5, [])
    assert (a.type, a.workload, a.cores, a.size, a.parents, a.end) == ("fit", 4, 2, 9, (), None)
    assert (b.type, b.memory, b.gpus, b.parents) == ("", 1e9, 1, ("a",))


def test_a_sync_body_has_machines_and_times_and_edges_pass_cancelled_tasks():
    done = {"status": "finished", "machine_id": "m", "started_at": 0, "finished_at": 4}
    cancelled = {"id": "x", "status": "cancelled", "parents": ["a"]}
    workflow = {"tasks": [FIRST | done, cancelled, SECOND | {"parents": ["x", "elsewhere"]}]}
    machine = {"id": "m", "speed": 2, "slots": 4, "resources": {"gpu": 1}, "draining": False}
    history = read({"machines": [machine], "workflows": [workflow], "time": 3})
    (run,), (machine,) = history.runs, history.machines
    a, b = run.tasks
    assert (run.id, run.arrival) == ("file[0]", 3)
    assert (a.start, a.end, a.machine, b.parents) == (0, 4, "m", ("a",))
    assert (machine.speed, machine.slots, machine.gpu_count) == (2, 4, 1)
    assert "1 edge from an unknown parent dropped" in history.notes


def test_what_a_history_cannot_hold_is_noted():
    extra = {"id": "c", "candidates": ["m"], "resources": {"licence": 1}, "inputs": [{"size": 3}]}
    history = read(
        {
            "workflows": [WORKFLOW | {"priority": 2}],
            "tasks": [{"workflow_id": "w", "tasks": [extra]}],
            "events": [{"type": "workflow_closed", "workflow_id": "w"}],
        }
    )
    assert history.runs[0].tasks[2].size == 3
    for word in ("event", "priority", "resources", "inputs", "candidates", "neither a workload"):
        assert sum(word in note for note in history.notes) == 1


def test_the_services_own_answer_gives_every_attempt(open_client):
    client = open_client()
    machine = {"id": "m", "slots": 2, "resources": {"memory": 1e9, "gpu": 1}}
    client.post("/machines", json={"machines": [machine], "clock": "virtual"}).raise_for_status()
    client.post("/workflows", json=WORKFLOW).raise_for_status()
    for task_id, start, outcome in [
        ("a", 10, "failed"),
        ("a", 20, "finished"),
        ("b", 30, "finished"),
    ]:
        task = {"workflow_id": "w", "task_id": task_id}
        client.post("/assign", json=task | {"time": start - 1}).raise_for_status()
        events = [
            task | {"type": "task_started", "time": start},
            task | {"type": f"task_{outcome}", "time": start + 3},
        ]
        client.post("/events", json={"events": events}).raise_for_status()
    (run,) = read(client.get("/workflows/w").json()).runs
    assert (run.arrival, run.owner) == (5, "ops")
    assert [(t.id, t.submit, t.start, t.end, t.failed, t.machine) for t in run.tasks] == [
        ("a", 9, 10, 13, True, "m"),
        ("a", 19, 20, 23, False, "m"),
        ("b", 29, 30, 33, False, "m"),
    ]
    with pytest.raises(InvalidInputError, match="a listing of workflows has no tasks"):
        read(client.get("/workflows").json())


@pytest.mark.parametrize(
    "document",
    [
        None,
        [],
        {"workflow": {"tasks": [{"id": "a"}]}},
        {"tasks": [{"task_id": "a"}]},
        [{"id": "m"}],
    ],
)
def test_other_documents_are_not_the_apis(document):
    assert not is_api_json(document)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([with_tasks(FIRST | {"workload": -1})], r"\[0\].tasks\[0\].workload: expected"),
        (with_tasks(FIRST | {"workload": float("nan")}), "workload"),
        (with_tasks(FIRST | {"parent": "b"}), "unknown field 'parent'"),
        (with_tasks(FIRST | {"resources": {"gpu": 0.5}}), "whole number"),
        (with_tasks(FIRST | {"started_at": 2, "finished_at": 1}), "before its started_at"),
        (with_tasks(FIRST, FIRST), "'a' is listed twice"),
        (with_tasks(FIRST | {"parents": ["b"]}, SECOND), "cycle"),
        (with_tasks(), "no tasks"),
        ([WORKFLOW, WORKFLOW], "'w' is listed twice"),
        ([WORKFLOW, WORKFLOW | {"id": "v"}], "the limit"),
        ({"workflows": [WORKFLOW], "machines": [{"id": "m", "speed": 0}]}, "speed 0"),
    ],
)
def test_bad_documents_are_refused(document, message, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ATTEMPTS", 3)
    with pytest.raises(InvalidInputError, match=message):
        read(document)
