"""A Dask cluster with workers in processes of their own, and work to run on it."""

import logging
import time
from functools import partial

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import (
    Client,
    Event,
    LocalCluster,
    get_worker,
)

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
