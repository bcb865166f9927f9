"""A real service, and Dask workers in processes of their own."""

import logging
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

import dask
import dask.array as da
import dask.bag
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import (
    CancelledError,
    Client,
    Event,
    LocalCluster,
    Reschedule,
    get_worker,
    wait,
    worker_client,
)

import raise_client
from raise_client._engines import dask_holds, dask_tasks
from raise_client.adapters import _session
from raise_client.dask import RaisePlugin
from support.processes import wait_for

# Dask leaves some sockets to the garbage collector when a worker is killed.
pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
WORKERS = 3
# Long enough that a loaded machine is never taken for an outage.
PATIENT = 60
OVER = ("memory", "released", "waiting")


@pytest.fixture(scope="module")
def cluster():
    settings = {"distributed.scheduler.validate": True, "distributed.worker.profile.enabled": False}
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        dask.config.set(settings),
        LocalCluster(
            n_workers=WORKERS, threads_per_worker=1, resources={"GPU": 1}, **addresses
        ) as local,
    ):
        with Client(local) as client:
            client.run(slowly, 0)  # Importing this module would make a first task very late.
        yield local


@pytest.fixture
def client(cluster, caplog):
    caplog.set_level(logging.INFO, "raise_client")
    with Client(cluster) as client:
        client.wait_for_workers(WORKERS)
        yield client
        plugin = cluster.scheduler.plugins.get("raise")
        if plugin:
            client.sync(plugin.close)
            client.unregister_scheduler_plugin("raise")
    wait_for(lambda: not cluster.scheduler.tasks, "Dask to forget the tasks")


@pytest.fixture
def plug_in(client, service, pool, caplog):
    """For tests in which the service must stay in step throughout."""

    def register(**options):
        client.register_plugin(plugin_for(service.url, pool=pool, **options))
        wait_for(lambda: pool in service.status()["pools"], "the first sync")

    yield register
    assert not logged(caplog, "call")


def plugin_for(url, **options):
    """One that takes even the tests' short tasks."""
    return RaisePlugin(url, **{"timeout": PATIENT, "min_task_seconds": 0, **options})


def logged(caplog, phase=None):
    records = caplog.get_records(phase) if phase else caplog.records
    return [r.getMessage() for r in records if r.name == "raise_client" and r.levelno > 20]


def at_rest(api):
    def is_idle():
        status = api.status()
        is_busy = status["workflows"]["running"] or any(m["queued"] for m in status["machines"])
        return not is_busy and status

    return wait_for(is_idle, "the service to hear that all is done")


def statuses(api):
    return [each["status"] for each in reversed(api.workflows()["workflows"])]


def where(*_, seconds=0.0):
    time.sleep(seconds)
    return str(get_worker().name)


def until(event):
    Event(event).wait()
    return where()


def slowly(value):
    time.sleep(0.02)
    return value


def delayed_sum(client):
    parts = [dask.delayed(slowly)(n) for n in range(30)]
    return client.compute(dask.delayed(sum)(parts)), lambda total: total == 435


def rechunked_array(client):
    numbers = np.arange(144.0).reshape(12, 12)
    rows = da.from_array(numbers, chunks=(1, 12)).map_blocks(slowly, meta=numbers)
    columns = rows.rechunk((12, 2), method="p2p").map_blocks(slowly, meta=numbers)
    return client.compute(columns.sum(axis=0)), partial(np.array_equal, numbers.sum(axis=0))


def shuffled_frame(client):
    frame = pd.DataFrame({"key": np.arange(200) % 7, "value": np.arange(200)})
    parts = dd.from_pandas(frame, npartitions=10).map_partitions(slowly, meta=frame)
    shuffled = parts.shuffle("key", shuffle_method="p2p")
    sums = shuffled.map_partitions(lambda part: part.groupby("key").value.sum())
    expected = frame.groupby("key").value.sum().to_dict()
    return client.compute(sums), lambda series: sorted(series.items()) == sorted(expected.items())


def chained_futures(client):
    total = client.submit(sum, client.map(slowly, range(10)))
    for number in range(10):
        total = client.submit(sum, [total, client.submit(slowly, number)])
    return total, lambda total: total == 90


WORKLOADS = (delayed_sum, rechunked_array, shuffled_frame, chained_futures)


def run_all(client, midway=lambda: None):
    before = client.cluster.scheduler.n_tasks
    started = [workload(client) for workload in WORKLOADS]
    wait_for(lambda: client.cluster.scheduler.n_tasks > before + 20, "some tasks to run")
    was_unfinished = not all(future.done() for future, _ in started)
    midway()
    for workload, (future, is_right) in zip(WORKLOADS, started, strict=True):
        try:
            assert is_right(future.result(timeout=120)), workload.__name__
        except TimeoutError:
            tasks = client.cluster.scheduler.tasks.values()
            stuck = [(ts, ts.worker_restrictions, ts.processing_on) for ts in tasks]
            pytest.fail(f"stuck: {[each for each in stuck if each[0].state not in OVER]}")
    assert was_unfinished


@pytest.mark.parametrize("workload", WORKLOADS)
def test_results_are_right_and_the_service_placed_the_tasks(client, plug_in, api, workload):
    plug_in()
    future, is_right = workload(client)
    assert is_right(future.result(timeout=120))
    status = at_rest(api)
    assert status["assignments"] >= 10
    assert sum(m["observations"] for m in status["machines"]) >= status["assignments"]
    assert status["workflows"]["finished"] >= 1
    held = [ts for ts in client.cluster.scheduler.tasks.values() if ts.worker_restrictions]
    assert all("shuffle_original_restrictions" in ts.annotations for ts in held)


@pytest.mark.parametrize("defer", [True, False])
def test_tasks_run_where_they_are_assigned(client, plug_in, api, defer):
    plug_in(speeds={0: 1, 1: 1e4, 2: 1}, defer=defer)
    with dask.annotate(raise_workload=100, raise_type="probe"):
        graph = [dask.delayed(where)(n, seconds=0.01) for n in range(8)]
    assert client.gather(client.compute(graph)) == ["1"] * 8
    [estimate] = at_rest(api)["estimates"]
    assert estimate["type"] == "probe"
    assert estimate["hint_factor"]


def test_unequal_speeds_are_learned(client, plug_in, api):
    def work(_):
        return where(seconds=0.01 if get_worker().name == 2 else 0.2)

    plug_in()
    places = Counter(client.gather(client.map(work, range(60))))
    speeds = {m["id"]: m["estimated_speed"] for m in at_rest(api)["machines"]}
    assert max(speeds, key=speeds.get) == places.most_common(1)[0][0] == "2"


def test_the_users_restrictions_hold(client, plug_in, api):
    plug_in(speeds={0: 1e4, 1: 1, 2: 1})
    assert {*client.gather(client.map(where, range(6), workers=[1, 2]))} <= {"1", "2"}
    absent = "tcp://127.0.0.1:1"
    assert client.submit(where, "loose", workers=[absent], allow_other_workers=True).result()
    liked = client.map(where, range(12), seconds=0.3, workers=[0], allow_other_workers=True)
    assert len({*client.gather(liked)}) > 1
    assert client.submit(where, "host", workers=["127.0.0.1"]).result()
    assert client.submit(where, "gpu", resources={"GPU": 1}).result()
    assert client.submit(Counter, "ab", actor=True).result().total().result() == 2
    stuck = client.submit(where, "strict", workers=[absent])
    tasks = client.cluster.scheduler.tasks
    wait_for(lambda: stuck.key in tasks, "the task to arrive")
    assert client.submit(where, "later").result()
    wait_for(lambda: tasks[stuck.key].worker_restrictions == {absent}, "Dask to have it back")
    assert tasks[stuck.key].state == "no-worker"


def test_a_higher_priority_runs_first(client, plug_in):
    plug_in()
    blocker = client.submit(until, "priorities", workers=[0])
    low = client.map(lambda _, __: time.time(), range(5), [blocker] * 5, workers=[0])
    high = client.submit(lambda _: time.time(), blocker, workers=[0], priority=9)
    wait_for(lambda: high.key in client.cluster.scheduler.tasks, "the graphs to arrive")
    Event("priorities").set()
    assert high.result() < min(client.gather(low))


def test_a_retry_goes_elsewhere_and_an_error_reaches_the_user(client, plug_in, api):
    def fails_on_the_fast_worker():
        assert get_worker().name != 0, "broken"
        return "done"

    plug_in(speeds={0: 1e4, 1: 1, 2: 1})
    assert client.submit(fails_on_the_fast_worker, retries=1, key="again").result() == "done"
    with pytest.raises(AssertionError, match="broken"):
        client.submit(slowly, client.submit(fails_on_the_fast_worker, key="once")).result()
    assert at_rest(api)["workflows"]["finished"] == 1


def test_a_task_that_asks_for_another_worker_gets_one(client, plug_in):
    def shuns_the_fast_worker():
        if get_worker().name == 0:
            raise Reschedule
        return where()

    plug_in(speeds={0: 1e4, 1: 1, 2: 1})
    assert client.submit(shuns_the_fast_worker).result(timeout=60) != "0"


def test_a_worker_that_cannot_hold_the_inputs_is_passed_over(client, plug_in, monkeypatch):
    plug_in(speeds={0: 1e4, 1: 1, 2: 1})
    [small] = [worker for worker in client.cluster.scheduler.workers.values() if worker.name == 0]
    monkeypatch.setattr(small, "memory_limit", 2**24)
    large = client.submit(bytes, 2**25, workers=[1])
    with dask.annotate(raise_workload=1e3, raise_type="reader"):
        assert client.submit(where, large).result(timeout=60) != "0"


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


def test_tasks_that_submit_tasks_do_not_block_them(client, plug_in, api):
    def fibonacci(n):
        if n < 2:
            return n
        with worker_client() as inner:
            return sum(inner.gather(inner.map(fibonacci, [n - 1, n - 2])))

    plug_in()
    assert client.submit(fibonacci, 6).result(timeout=120) == 8
    at_rest(api)


def test_a_large_graph_keeps_few_results_in_memory(client, plug_in, api):
    plug_in(lookahead=0)  # Any would queue many of these very short tasks.
    peak, tasks = 0, client.cluster.scheduler.tasks
    rows = da.ones((100, 2**18), chunks=(1, -1)).map_blocks(np.copy)
    # Each row is needed until its mean has been through a task with a tiny input.
    total = client.compute((rows + rows.mean(axis=1, keepdims=True)).sum())
    while not total.done():
        states = list(tasks.values())
        peak = max(peak, sum(ts.state == "memory" and ts.nbytes > 2**20 for ts in states))
        time.sleep(0.005)
    assert total.result() == 200 * 2**18
    assert 0 < peak < 30
    assert at_rest(api)["assignments"] > 200


def test_shadow_mode_only_reports(client, plug_in, api):
    plug_in(shadow=True)
    future, is_right = delayed_sum(client)
    assert is_right(future.result())
    wait_for(lambda: api.status()["workflows"]["finished"], "the reports")
    assert api.status()["assignments"] == 0
    gain = api.gain()
    assert gain["tasks"] == 31
    assert gain["lower_bound"] < gain["predicted"]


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


def test_a_second_client_is_an_owner_and_passes_the_firsts_backlog(client, plug_in, api):
    def started(*_):
        at = time.time()
        time.sleep(0.05)
        return at

    plug_in()
    blocker = client.submit(until, "backlog")
    backlog = client.map(started, range(40), [blocker] * 40)
    with Client(client.cluster, name="second", set_as_default=False) as second:
        late = second.submit(started, second.submit(until, "backlog", key="as well"))
        wait_for(lambda: api.status()["assignments"] == 2, "both blockers")
        Event("backlog").set()
        start = late.result(timeout=120)
    assert sum(start < each for each in client.gather(backlog)) > 20
    assert {each["owner"] for each in api.workflows()["workflows"]} == {client.id, "second"}


def test_resources_are_declared_and_held(client, plug_in, api):
    plug_in()
    holders = client.map(until, ["gpus"] * (WORKERS + 1), resources={"GPU": 1}, pure=False)
    wait_for(lambda: api.status()["tasks_waiting"] == 1, "all but one to start")
    machines = api.status()["machines"]
    assert [(m["resources"], m["free_resources"]["GPU"]) for m in machines] == [({"GPU": 1}, 0)] * 3
    Event("gpus").set()
    assert len({*client.gather(holders)}) == WORKERS
    assert at_rest(api)["assignments"] == WORKERS + 1


def test_short_tasks_are_left_to_dask(client, plug_in, api):
    plug_in(min_task_seconds=100)
    assert da.ones(100, chunks=2).sum().compute() == 100
    assert statuses(api) == []
    # Nothing is known of this function, so the service has its graph until the first has run.
    assert client.gather(client.map(slowly, range(150))) == [*range(150)]
    assert 0 < at_rest(api)["assignments"] < 150
    assert client.gather(client.map(slowly, range(-9, 0))) == [*range(-9, 0)]
    assert statuses(api) == ["finished"]


def test_a_collection_is_taken_over_once_its_tasks_prove_long(client, plug_in, api):
    plug_in(min_task_seconds=0.002)
    ones = da.ones(150, chunks=1)
    assert ones.map_blocks(slowly, meta=np.ones(0)).sum(split_every=150).compute() == 150
    assert 0 < at_rest(api)["assignments"] < 150
    assert statuses(api) == ["finished"]


def test_long_tasks_with_large_results_are_left_to_dask(client, plug_in, api):
    plug_in(min_task_seconds=0.002)
    rows = (da.ones((20, 2**20), chunks=(1, -1)) + 1).map_blocks(slowly, meta=np.ones((0, 0)))
    assert (rows - rows.mean(axis=1, keepdims=True)).max().compute() == 0
    assert statuses(api) == []


def hinted_array():
    ones = da.ones(4, chunks=1)
    with dask.annotate(raise_workload=7, raise_type="probe"):
        hinted = ones.map_blocks(slowly, meta=np.ones(0))
    return (hinted + 0).sum().compute()


def hinted_bag():
    ones = dask.bag.from_sequence([1] * 4, npartitions=4)
    with dask.annotate(raise_workload=7, raise_type="probe"):
        hinted = ones.map(slowly)
    return hinted.sum().compute()


def hinted_frame():
    frame = pd.DataFrame({"one": [1] * 4})
    total = dd.from_pandas(frame, npartitions=4).map_partitions(slowly, meta=frame).one.sum()
    with dask.annotate(raise_workload=7, raise_type="probe"):
        return total.compute()


@pytest.mark.filterwarnings("ignore:Dask annotations")
@pytest.mark.parametrize("compute", [hinted_array, hinted_bag, hinted_frame])
def test_hints_on_collections_reach_the_service(client, plug_in, api, compute):
    plug_in(min_task_seconds=100)
    assert compute() == 4
    assert dask.config.serialize(dask.config.global_config)  # As SSHCluster does.
    wait_for(lambda: statuses(api) == ["finished"], "the reports")
    tasks = api.workflow(api.workflows()["workflows"][0]["id"])["tasks"]
    assert Counter((each["type"], each["workload"]) for each in tasks)["probe", 7] >= 4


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


def test_the_example_draws_both_runs(service, tmp_path):
    script = Path(__file__).resolve().parents[2] / "examples" / "dask_pegasus.py"
    flags = ["--url", service.url, "--workflows", "2", "--mean-task", "0.01"]
    printed = subprocess.check_output([sys.executable, script, *flags], cwd=tmp_path, text=True)
    assert printed.count("mean flowtime") == 2
    assert (tmp_path / "dask-pegasus.png").read_bytes().startswith(b"\x89PNG")
