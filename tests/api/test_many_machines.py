"""Requests that lose or replace more machines than a pool remembers in full."""

import pytest
from fastapi.testclient import TestClient

from service.api.app import create_app
from service.core import fleet
from service.core.limits import MAX_MACHINES
from service.settings import Settings
from service.storage.recovery import compact
from support.processes import post


def machines(prefix, count, **fields):
    return [{"id": f"{prefix}{number}", **fields} for number in range(count)]


def test_every_task_of_1500_lost_machines_is_listed_each_time(tmp_path):
    settings, names = Settings(data_dir=tmp_path, policy="eft"), range(1500)
    tasks = [{"id": f"t{n}", "status": "running", "machine_id": f"m{n}"} for n in names]
    events = [{"type": "machine_lost", "machine_id": f"m{n}"} for n in names]
    expected = [{"workflow_id": "w", "task_id": f"t{n}"} for n in names]
    with TestClient(create_app(settings)) as client:
        post(client, "/sync", machines=machines("m", 1501), workflows=[{"id": "w", "tasks": tasks}])
        first, again = (post(client, "/events", events=events) for _ in range(2))
        assert first["place_again"] == again["place_again"] == expected
        assert [event["reason"] for event in again["ignored"]] == ["repeat"] * 1500
    for _ in ("from the journal", "from a snapshot"):
        with TestClient(create_app(settings)) as client:
            assert post(client, "/events", events=events) == again
            compact(client.app.state.scheduler.store, "default")
    with TestClient(create_app(settings)) as client:
        post(client, "/assign", **expected[0])
        assert post(client, "/events", events=events)["place_again"] == expected[1:]


@pytest.fixture
def client(open_client, monkeypatch):
    """Its pool has lost m0 and m1, which ran t0 and t1, and keeps only m1 in full."""
    monkeypatch.setattr(fleet, "_LOST_MACHINES_KEPT", 1)
    monkeypatch.setattr(fleet, "_FORMER_MACHINES_KEPT", 2)
    client = open_client(policy="eft")
    tasks = [{"id": f"t{n}", "status": "running", "machine_id": f"m{n}"} for n in range(2)]
    state = {"machines": machines("m", 5), "workflows": [{"id": "w", "tasks": tasks}]}
    post(client, "/sync", **state, clock="virtual")
    lose(client, "m0", "m1")
    return client


def lose(client, *names):
    events = [{"type": "machine_lost", "machine_id": name, "time": 5} for name in names]
    return client.post("/events", json={"events": events})


@pytest.mark.parametrize("number", [0, 1])
def test_a_late_report_from_a_lost_machine_counts(client, number):
    about = {"workflow_id": "w", "task_id": f"t{number}", "machine_id": f"m{number}"}
    events = [{**about, "type": "task_started", "time": 6}, {**about, "type": "task_finished"}]
    assert [each["index"] for each in post(client, "/events", events=events)["applied"]] == [1]
    task = client.get("/workflows/w").json()["tasks"][number]
    assert (task["status"], task["machine_id"]) == ("finished", f"m{number}")
    # The release before has forgotten m0 by then, and could not apply the entry.
    assert client.app.state.scheduler.store.format_version() == (2, 1)[number]


def test_a_machine_that_was_lost_long_ago_comes_back_by_a_declaration(client):
    restart = {"type": "machine_restarted", "machine_id": "m0", "time": 9}
    assert client.post("/events", json={"events": [restart]}).json()["code"] == "unknown_machine"
    post(client, "/machines", machines=[{"id": "m0"}])
    assert post(client, "/events", events=[restart])["place_again"] == [
        {"workflow_id": "w", "task_id": "t0"}
    ]


def test_the_machines_lost_longest_ago_are_forgotten(client):
    lose(client, "m2", "m3")
    assert [lose(client, f"m{n}").status_code for n in range(4)] == [404, 200, 200, 200]


@pytest.mark.parametrize(("count", "slots"), [(MAX_MACHINES // 2 + 1, 1), (200, 4096)])
def test_sync_counts_only_the_machines_that_it_lists(open_client, count, slots):
    client = open_client(policy="eft")
    for prefix in ("old", "new"):
        post(client, "/sync", machines=machines(prefix, count, slots=slots), workflows=[])
    listed = [machine["id"] for machine in client.get("/status").json()["machines"]]
    assert listed == [machine["id"] for machine in machines("new", count)]
    too_many = {"machines": machines("newer", 2 * count, slots=slots), "workflows": []}
    assert client.post("/sync", json=too_many).json()["code"] == "limit_exceeded"
