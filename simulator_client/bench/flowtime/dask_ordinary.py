"""Ordinary array, dataframe and shuffle work on Dask, with its time and peak memory."""

import time
from collections.abc import Callable
from typing import Any

import dask.array.random
import dask.datasets
from distributed import Client, Scheduler, SchedulerPlugin


def _random(seed: int, shape: tuple[int, int], chunks: tuple[int, int]) -> Any:
    return dask.array.random.default_rng(seed).random(shape, chunks=chunks)


def _rows(seed: int) -> Any:
    return _random(seed, (256, 2**18), (1, 2**18))


def _frame(seed: int, days: int, days_in_a_partition: int) -> Any:
    return dask.datasets.timeseries(
        "2000-01-01",
        f"2000-{1 + days // 30:02}-01",
        partition_freq=f"{days_in_a_partition}D",
        dtypes={"id": int, "x": float, "y": float},
        seed=seed,
    )


def _mean_product(seed: int) -> Any:
    rows = _rows(seed)
    return (rows[::2] * rows[1::2]).mean()


def _matrix_product(seed: int) -> Any:
    matrix = _random(seed, (3000, 3000), (1000, 1000))
    return (matrix @ matrix.T).mean()


def _anomalies(seed: int) -> Any:
    array = _random(seed, (24, 2**23), (1, 2**23))
    return (array - array.mean(axis=1, keepdims=True)).std()


def _shuffle(seed: int, days_in_a_partition: int) -> Any:
    shuffled = _frame(seed, 90, days_in_a_partition).shuffle("id", shuffle_method="p2p")
    # Dask's optimiser would drop a shuffle that only a reduction follows.
    return shuffled.map_partitions(len).sum()


# Each takes a seed, and returns a collection to compute.
WORKLOADS: dict[str, Callable[[int], Any]] = {
    "sum of squares": lambda seed: (_random(seed, (4000, 4000), (250, 250)) ** 2).sum(),
    "column sums": lambda seed: _rows(seed).sum(axis=0),
    "mean product": _mean_product,
    "matrix product": _matrix_product,
    "large chunks": _anomalies,
    "group by": lambda seed: _frame(seed, 120, 1).groupby("id").x.mean(),
    "shuffle": lambda seed: _shuffle(seed, 2),
    "shuffle of large partitions": lambda seed: _shuffle(seed, 10),
}


class _PeakBytes(SchedulerPlugin):
    """Tracks the peak size of the results that all workers hold."""

    name, peak = "peak", 0

    async def start(self, scheduler: Scheduler) -> None:
        self._workers = scheduler.workers

    def transition(self, *args: Any, **kwargs: Any) -> None:
        self.peak = max(self.peak, sum(worker.nbytes for worker in self._workers.values()))


def seconds_and_peak(client: Client, collection: Any) -> tuple[float, float]:
    """Compute a collection on an empty cluster, and return the seconds and the peak MiB."""
    while client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
        time.sleep(0.02)
    client.register_plugin(_PeakBytes())
    started = time.perf_counter()
    collection.compute()
    seconds = time.perf_counter() - started
    peak = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.plugins["peak"].peak)
    client.unregister_scheduler_plugin("peak")
    return seconds, peak / 2**20
