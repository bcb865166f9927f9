"""Dask's plugin through failures, outages and an operator's orders."""

import os
import signal
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import (
    CancelledError,
    Event,
    get_worker,
    wait,
)

import raise_client
from raise_client._engines import dask_holds, dask_tasks
from raise_client.adapters import _session
from raise_client.dask import RaisePlugin
from support.dask_runs import (
    WORKERS,
    at_rest,
    logged,
    plugin_for,
    run_all,
    slowly,
    statuses,
    until,
    where,
)
from support.dask_runs import client as client
from support.dask_runs import cluster as cluster
from support.dask_runs import plug_in as plug_in
from support.dask_runs import pytestmark as pytestmark
from support.processes import wait_for


def test_a_retry_goes_elsewhere_and_an_error_reaches_the_user(client, plug_in, api):
    def fails_on_the_fast_worker():
        assert get_worker().name != 0, "broken"
        return "done"

    plug_in(speeds={0: 1e4, 1: 1, 2: 1})
    assert client.submit(fails_on_the_fast_worker, retries=1, key="again").result() == "done"
    with pytest.raises(AssertionError, match="broken"):
        client.submit(slowly, client.submit(fails_on_the_fast_worker, key="once")).result()
    assert at_rest(api)["workflows"]["finished"] == 1


def test_a_cancelled_task_holds_its_worker_until_it_really_stops(client, plug_in, api):
    def queued():
        return sum(machine["queued"] for machine in api.status()["machines"])

    plug_in()
    graph = client.compute(dask.delayed(slowly)(dask.delayed(until)("cancelled")))
    workers = client.cluster.scheduler.workers.values()
    wait_for(lambda: any(worker.executing for worker in workers), "it to start")
    graph.cancel()
    wait_for(lambda: any(w.metrics["task_counts"].get("cancelled") for w in workers), "a heartbeat")
    assert client.submit(where, "meanwhile").result(timeout=60)
    wait_for(lambda: queued() == 1, "the other task's report")
    Event("cancelled").set()
    at_rest(api)
    assert statuses(api) == ["cancelled", "finished"]


def test_a_worker_is_killed_and_joins_again(client, plug_in, api):
    plug_in()
    victim = next(iter(client.run(os.getpid).values()))
    run_all(client, midway=lambda: os.kill(victim, signal.SIGKILL))
    wait_for(lambda: len(api.status()["machines"]) == WORKERS, "the nanny's new worker")
    assert len({*client.gather(client.map(where, range(30), seconds=0.05))}) > 1
    at_rest(api)


def test_the_service_is_killed_and_comes_back_empty_and_then_hangs(client, start_server, caplog):
    server = start_server("--policy", "eft")
    client.register_plugin(plugin_for(server.url, timeout=3))
    run_all(client, midway=server.kill)
    assert len(logged(caplog)) == 1

    blocker = client.submit(until, "outage")
    later = client.map(where, range(5), [blocker] * 5)
    server = start_server("--policy", "eft", "--data-dir", f"{server.log}.data", port=server.port)
    wait_for(lambda: "is back, and" in caplog.text, "the plugin to resynchronise")
    assert sum(machine["queued"] for machine in server.status("dask")["machines"]) == 1
    Event("outage").set()
    wait(later)
    assert server.status("dask")["assignments"] == 5

    run_all(client, midway=lambda: server.process.send_signal(signal.SIGSTOP))
    server.process.send_signal(signal.SIGCONT)
    wait_for(lambda: caplog.text.count("is back, and") == 2, "the second return")
    assert len(logged(caplog)) == 2
    with raise_client.Client(server.url, pool="dask") as api:
        at_rest(api)


def test_an_operators_cancel_stops_the_graph_and_no_other(client, plug_in, api):
    plug_in()
    graph = client.compute(dask.delayed(where)(dask.delayed(until)("meddled")))
    wait_for(lambda: api.status()["assignments"], "a start")
    [workflow] = api.workflows()["workflows"]
    other = client.submit(until, "meddled", key="another")
    api.report([{"type": "workflow_cancelled", "workflow_id": workflow["id"]}])
    with pytest.raises(CancelledError, match=r"by an operator|reason: unknown"):
        graph.result(timeout=120)
    Event("meddled").set()
    assert other.result(timeout=120)
    at_rest(api)
    assert statuses(api) == ["cancelled", "finished"]


@pytest.mark.parametrize("order", ["machine_draining", "machine_cordoned"])
def test_an_operators_order_outlasts_declarations_and_syncs(
    client, plug_in, api, order, monkeypatch
):
    monkeypatch.setattr(_session, "_SECONDS_BETWEEN_READS", 0.05)
    plug_in(min_task_seconds=100)
    api.report([{"type": order, "machine_id": "0"}])
    monkeypatch.setattr(client.cluster.scheduler, "bandwidth", 1e14)
    wait_for(lambda: api.status()["machines"][0]["bandwidth"] > 1e10, "a new declaration")
    api.report([{"type": "machine_lost", "machine_id": "1"}])
    wait_for(lambda: len(api.status()["machines"]) == WORKERS, "a new sync")
    places = da.ones(12, chunks=1).map_blocks(lambda _: np.array([where()]), dtype=str).compute()
    assert {*places} <= {"1", "2"}
    [closed] = [each for each in api.status()["machines"] if each["id"] == "0"]
    assert closed["state"] == "draining" or closed["cordoned"]


def test_an_idle_cluster_whose_pool_is_taken_gets_it_back(client, service, api, pool, caplog):
    client.register_plugin(plugin_for(service.url, pool=pool))
    wait_for(lambda: pool in service.status()["pools"], "the first sync")
    api.sync([{"id": "another cluster's"}], [])
    assert client.submit(where, "taken").result(timeout=60)
    wait_for(lambda: len(api.status()["machines"]) == WORKERS, "a new sync")

    api.delete_pool()
    client.restart_workers([2])
    wait_for(lambda: len(service.status(pool).get("machines", ())) == WORKERS, "them all")


@pytest.mark.parametrize("ending", ["unregistered", "replaced", "failed"])
def test_no_task_stays_held_when_the_plugin_goes(
    client, service, pool, ending, monkeypatch, caplog
):
    plugin = plugin_for(service.url, pool=pool)
    client.register_plugin(plugin)

    def fail():
        monkeypatch.setattr(dask_tasks.TaskReports, "follow", lambda *_: 1 / 0)

    endings = {
        "unregistered": partial(client.unregister_scheduler_plugin, "raise"),
        "replaced": partial(client.register_plugin, plugin),
        "failed": fail,
    }
    run_all(client, midway=endings[ending])
    assert len(logged(caplog)) == (ending == "failed")


def test_a_dask_that_lacks_the_hooks_is_refused(client, service, monkeypatch):
    monkeypatch.setattr(dask_holds, "_NEEDED", ("a_hook_that_has_gone",))
    with pytest.raises(raise_client.ConfigurationError, match=r"lacks a_hook.*use 20"):
        client.register_plugin(RaisePlugin(service.url))
    assert client.submit(where).result()
