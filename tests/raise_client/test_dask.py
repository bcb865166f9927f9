"""Dask's tasks, placed by a real service."""

import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import dask
import dask.array as da
import dask.bag
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import (
    Client,
    Event,
    Reschedule,
    get_worker,
    worker_client,
)

from support.dask_runs import (
    WORKERS,
    WORKLOADS,
    at_rest,
    delayed_sum,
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


def test_the_example_draws_both_runs(service, tmp_path):
    script = Path(__file__).resolve().parents[2] / "examples" / "dask_pegasus.py"
    flags = ["--url", service.url, "--workflows", "2", "--mean-task", "0.01"]
    printed = subprocess.check_output([sys.executable, script, *flags], cwd=tmp_path, text=True)
    assert printed.count("mean flowtime") == 2
    assert (tmp_path / "dask-pegasus.png").read_bytes().startswith(b"\x89PNG")
