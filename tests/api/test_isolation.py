"""Which work leaves the event loop, so that no other pool waits for it."""

import asyncio
import math
import threading
from contextlib import contextmanager

import pytest

from service.api import metrics, views
from service.api.machine_views import MachineViews
from service.api.routes import task_lists, workflow_list
from service.core.forecast.table import FleetTable
from service.core.pool import Pool
from service.runtime import quick_callers
from service.scheduling.depths import depths_for
from service.scheduling.permit.line import LinePermit
from service.scheduling.requests import dispatching
from service.simulation import hindsight
from support.calls import NODE, event, work
from support.processes import post, wait_for

CANCEL = {"type": "workflow_cancelled", "workflow_id": "w"}
LOSS = {"type": "machine_lost", "machine_id": "spare"}


@pytest.fixture
def client(open_client, monkeypatch):
    """Its pool is full, and all of its work counts as quick."""
    monkeypatch.setattr(quick_callers, "QUICK_SECONDS", math.inf)
    client = open_client(policy="eft", abandon_after=1000)
    call = {"clock": "virtual", "machines": [NODE, {**NODE, "id": "spare"}]}
    client.running = post(client, "/dispatch", **call, **work("w", 5, slots=8))["assignments"]
    post(client, "/dispatch")
    return client


@pytest.fixture
def places_of(monkeypatch):
    """Returns a list that gains "loop" or "thread" at each call of a function."""

    def watch(owner, name):
        places, real = [], getattr(owner, name)

        def watched(*arguments, **keywords):
            places.append("loop" if asyncio._get_running_loop() else "thread")
            return real(*arguments, **keywords)

        monkeypatch.setattr(owner, name, watched)
        return places

    return watch


def test_routine_calls_stay_on_the_loop(client, places_of):
    post(client, "/assign", task_id="first", task={})
    places = places_of(Pool, "apply")
    for number, placed in enumerate(client.running):
        assert client.get("/status").is_success
        post(client, "/dispatch", events=[event("task_finished", placed)], **work(f"v{number}", 1))
        post(client, "/assign", task_id=f"t{number}", task={})
    assert {*places} == {"loop"}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/events", {"events": [CANCEL]}),
        ("/events", {"events": [LOSS]}),
        ("/dispatch", {"events": [CANCEL]}),
        ("/dispatch", {"events": [LOSS]}),
        ("/dispatch", {"machines": [{"id": "new"}]}),
        ("/dispatch", work("many", 40)),
        ("/machines", {"machines": [{"id": "new"}]}),
    ],
)
def test_a_wide_change_leaves_the_loop_and_so_does_each_engines_next_call(
    client, places_of, path, body
):
    post(client, "/events", events=[])
    changes = places_of(Pool, "apply")
    post(client, path, **body)
    assert {*changes} == {"thread"}
    calls = places_of(dispatching, "dispatch")
    for engine in ("other", "other", None, None):
        post(client, "/dispatch", engine=engine)
    assert calls == ["thread", "loop", "thread", "loop"]


def test_calls_stay_off_the_loop_while_they_are_slow(client, places_of, monkeypatch):
    calls = places_of(dispatching, "dispatch")
    for limit in (-1, -1, math.inf, math.inf):
        monkeypatch.setattr(quick_callers, "QUICK_SECONDS", limit)
        post(client, "/dispatch")
    assert calls == ["loop", "thread", "thread", "loop"]


def test_the_table_is_not_rebuilt_on_the_loop_after_a_call_that_did_not_read_it(client, places_of):
    tables = places_of(FleetTable, "__init__")
    post(client, "/events", events=[LOSS])
    post(client, "/dispatch", engine="idle")
    post(client, "/dispatch", engine="idle", **work("v", 1))
    assert tables == ["thread"]


def test_abandoned_workflows_are_ended_off_the_loop(client, places_of):
    post(client, "/workflows", id="quiet", tasks=[{"id": "a"}])
    ends = places_of(Pool, "_change_workflow")
    post(client, "/dispatch", events=[event("task_finished", client.running[0], time=5000)])
    wait_for(lambda: client.get("/workflows/quiet").json()["status"] == "abandoned", "the sweep")
    assert ends == ["thread"]


@pytest.mark.parametrize(
    ("path", "owner", "name"),
    [
        ("/status", views, "machines"),
        ("/overview", views, "machines"),
        ("/attention", MachineViews, "problems"),
        ("/machines", MachineViews, "problems"),
        ("/machines/spare", MachineViews, "problems"),
        ("/metrics", metrics, "_usage_samples"),
        ("/workflows", workflow_list, "listed"),
        ("/workflows/w", task_lists, "_describe"),
        ("/gain", hindsight, "machines_as_estimated"),
    ],
)
def test_a_read_that_grows_with_the_pool_leaves_the_loop(client, places_of, path, owner, name):
    places = places_of(owner, name)
    client.get(path)
    assert {*places} == {"thread"}


def test_a_pool_is_deleted_off_the_loop(client, places_of):
    places = places_of(client.app.state.scheduler.store, "delete")
    assert client.delete("/pool?pool=default").json() == {"deleted": True}
    assert places == ["thread"]


def test_a_cycle_ends_early_once_all_free_room_is_kept_for_other_engines(client, places_of):
    for number in range(100):
        post(client, "/dispatch", engine=f"e{number}", **work(f"v{number}", 1, slots=8))
    post(client, "/events", events=[event("task_finished", client.running[0])])
    turns = places_of(LinePermit, "defer")
    answer = post(client, "/dispatch", engine="last", **work("z", 1, {"priority": -1}, slots=8))
    assert answer["assignments"] == []
    assert answer["ask_again_by"] is not None
    assert len(turns) == 1 + depths_for(1).reservations


@pytest.mark.parametrize(("slots", "place"), [(8, "loop"), (64, "thread")])
def test_a_completion_that_frees_room_for_many_tasks_leaves_the_loop(
    open_client, monkeypatch, places_of, slots, place
):
    monkeypatch.setattr(quick_callers, "QUICK_SECONDS", math.inf)
    client, machines = open_client(policy="eft"), [{"id": "m", "slots": slots}]
    answer = post(client, "/dispatch", machines=machines, **work("wide", 1, slots=slots))
    [wide] = answer["assignments"]
    post(client, "/dispatch", **work("narrow", 100))
    post(client, "/dispatch")
    calls = places_of(dispatching, "dispatch")
    answer = post(client, "/dispatch", events=[event("task_finished", wide)])
    assert len(answer["assignments"]) == slots
    assert calls == [place]


@contextmanager
def never_idle(client, pool, seconds):
    """Keep the pool in threads, with three requests that each hold it that long and come again."""
    pools, stop = client.app.state.scheduler.pools, threading.Event()

    async def hold():
        while not stop.is_set():
            await pools.hold(pool, lambda: stop.wait(seconds))
            await asyncio.sleep(0.001)

    holders = [client.portal.start_task_soon(hold) for _ in range(3)]
    try:
        yield
    finally:
        stop.set()
        for holder in holders:
            holder.result()


def test_a_pool_that_is_never_idle_gets_its_snapshot(open_client):
    client = open_client(policy="eft", snapshot_every=1)
    scheduler = client.app.state.scheduler
    with never_idle(client, "default", 0.01):
        post(client, "/dispatch", machines=[NODE], **work("w", 100))
        wait_for(lambda: scheduler.store.snapshots("default"), "a snapshot")


def test_a_scrape_waits_for_a_busy_pool_beside_one_that_is_stuck(client):
    assert client.post("/machines?pool=z", json={"machines": [NODE]}).is_success
    with never_idle(client, "default", 60), never_idle(client, "z", 0.01):
        scraped = client.get("/metrics").text
    assert 'raise_machines{pool="z"} 1' in scraped
    assert 'raise_machines{pool="default"}' not in scraped
