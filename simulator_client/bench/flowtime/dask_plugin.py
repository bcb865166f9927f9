"""The Dask plugin beside Dask's own placing: `python -m simulator_client.bench.flowtime.dask_plugin [WORD ...]`.

Only the cases with one of the words in their names are run. Each finished run is kept in
`build/dask/`, so that a stopped benchmark resumes; delete that folder to start again.
"""

import json
import logging
import sys
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import dask.array.random
from distributed import Client, Scheduler, SchedulerPlugin
from msgspec import structs

import raise_client
from examples.dask_pegasus import SPEEDS, Stream, cluster, flowtimes
from model_store import write_atomically
from raise_cli.output import print_table, remark
from raise_client.dask import RaisePlugin
from service.core.dag import Dag
from simulator_client.replay.local_service import temporary_service
from simulator_client.workloads.sources import DEFAULT_SHAPES

RESULTS = Path("build/dask")
SEEDS = (1, 2, 3, 4, 5)
EQUAL = (1.0, 1.0, 1.0, 1.0)
MEAN_TASK = 0.2
WARM_UP_WORKFLOWS = 8

Figures = dict[str, float]


def _pegasus(count: int, load: float, seed: int) -> Stream:
    return Stream.of(DEFAULT_SHAPES, count, load, SPEEDS, MEAN_TASK, seed)


def _all_alike(
    speeds: tuple[float, ...], seconds: float, count: int, load: float, seed: int
) -> Stream:
    """The same shapes, with every task of one length."""
    stream = Stream.of(DEFAULT_SHAPES, count, load, speeds, seconds, seed)
    arrivals = [
        arrival._replace(dag=Dag(structs.replace(spec, workload=1.0) for spec in arrival.dag.specs))
        for arrival in stream.arrivals
    ]
    return Stream(arrivals, seconds)


def _flowtime(
    speeds: tuple[float, ...],
    stream_of: Callable[[int, float, int], Stream],
    count: int,
    load: float,
    url: str,
    seed: int,
    **options: Any,
) -> Figures:
    """Each side is warmed up on another stream, and the service starts from nothing."""
    warm_up, stream = stream_of(WARM_UP_WORKFLOWS, 0.8, seed + 1000), stream_of(count, load, seed)
    figures, pool = {}, uuid.uuid4().hex
    with cluster(speeds) as client, raise_client.Client(url, pool=pool) as service:
        flowtimes(client, warm_up)
        if is_shadowed := options.pop("shadow", False):
            client.register_plugin(RaisePlugin(url, pool=f"{pool}-shadow", shadow=True))
        figures["dask"] = fmean(flowtimes(client, stream))
        if is_shadowed:
            with raise_client.Client(url, pool=f"{pool}-shadow") as shadow:
                figures["predicted"] = shadow.gain()["predicted"]
        client.register_plugin(RaisePlugin(url, pool=pool, **options))
        flowtimes(client, warm_up)
        before = service.status()["assignments"]
        figures["plugin"] = fmean(flowtimes(client, stream))
        tasks = sum(len(arrival.dag) for arrival in stream.arrivals)
        figures["placed"] = (service.status()["assignments"] - before) / tasks
    return figures


class _PeakBytes(SchedulerPlugin):
    """Of the results that all workers hold, looked at after every transition."""

    name, peak = "peak", 0

    async def start(self, scheduler: Scheduler) -> None:
        self._workers = scheduler.workers

    def transition(self, *args: Any, **kwargs: Any) -> None:
        self.peak = max(self.peak, sum(worker.nbytes for worker in self._workers.values()))


def _peak_mib(client: Client, reduction: Callable[[Any], Any], seed: int) -> tuple[float, float]:
    rng = dask.array.random.default_rng(seed)
    reduction(rng.random((16, 2**18), chunks=(1, 2**18))).compute()
    client.register_plugin(_PeakBytes())
    started = time.perf_counter()
    reduction(rng.random((256, 2**18), chunks=(1, 2**18))).compute()
    seconds = time.perf_counter() - started
    peak = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.plugins["peak"].peak)
    client.unregister_scheduler_plugin("peak")
    return peak / 2**20, seconds


def _memory(reduction: Callable[[Any], Any], url: str, seed: int) -> Figures:
    with cluster(EQUAL) as client:
        alone, alone_seconds = _peak_mib(client, reduction, seed)
        client.register_plugin(RaisePlugin(url, pool=uuid.uuid4().hex))
        ours, our_seconds = _peak_mib(client, reduction, seed)
    return {"dask": alone, "plugin": ours, "time": our_seconds / alone_seconds}


def _column_sums(array: Any) -> Any:
    return array.sum(axis=0)


def _mean_product(array: Any) -> Any:
    return (array[::2] * array[1::2]).mean()


def _alike(
    speeds: tuple[float, ...], seconds: float, count: int, load: float
) -> "partial[Figures]":
    return partial(_flowtime, speeds, partial(_all_alike, speeds, seconds), count, load)


class Case(NamedTuple):
    run: Callable[[str, int], Figures]
    seeds: int = 5
    # Seeds that run side by side. More would saturate two cores, and measure that.
    at_once: int = 1


_BUSY = (SPEEDS, _pegasus, 24, 0.8)
CASES = {
    "unequal, load 0.3": Case(partial(_flowtime, SPEEDS, _pegasus, 10, 0.3), at_once=3),
    "unequal, load 0.8": Case(partial(_flowtime, *_BUSY), at_once=2),
    "equal, 100 ms, load 0.3": Case(_alike(EQUAL, 0.1, 8, 0.3), at_once=2),
    "equal, 100 ms, load 0.8": Case(_alike(EQUAL, 0.1, 16, 0.8)),
    "memory, column sums": Case(partial(_memory, _column_sums)),
    "memory, mean product": Case(partial(_memory, _mean_product)),
    "no deferring, load 0.8": Case(partial(_flowtime, *_BUSY, defer=False), 2, 2),
    "shadow, load 0.8": Case(partial(_flowtime, *_BUSY, shadow=True), 2, 2),
    **{
        f"short, {name}, {ms} ms": Case(_alike(speeds, ms / 1000, 12, 0.3), seeds=1)
        for name, speeds in (("unequal", SPEEDS), ("alike", EQUAL))
        for ms in (10, 25, 50)
    },
}


def _kept_run(url: str, name: str, seed: int) -> Figures:
    path = RESULTS / f"{name}-{seed}.json"
    if not path.exists():
        logging.disable(logging.INFO)
        figures = CASES[name].run(url, seed)
        remark(f"{name}, seed {seed}: {figures}")
        write_atomically(path, json.dumps(figures).encode())
    return dict(json.loads(path.read_text()))


def _row(name: str, runs: list[Figures]) -> tuple[str, ...]:
    means = {figure: fmean(run[figure] for run in runs) for figure in runs[0]}
    alone, ours = means.pop("dask"), means.pop("plugin")
    each = " ".join(f"{run['plugin'] / run['dask']:.2f}" for run in runs)
    rest = ", ".join(f"{figure} {value:.3f}" for figure, value in means.items())
    return name, f"{alone:.3f}", f"{ours:.3f}", f"{ours / alone:.3f}", each, rest


def main(words: list[str]) -> None:
    RESULTS.mkdir(parents=True, exist_ok=True)
    rows = []
    with temporary_service() as (url, _, _):
        for name, (_, seeds, at_once) in CASES.items():
            if not words or any(word in name for word in words):
                with ProcessPoolExecutor(at_once, get_context("spawn")) as processes:
                    runs = processes.map(partial(_kept_run, url, name), SEEDS[:seeds])
                    rows.append(_row(name, list(runs)))
    print_table(("seconds, or MiB", "Dask", "plugin", "ratio", "by seed", ""), rows)


if __name__ == "__main__":
    main(sys.argv[1:])
