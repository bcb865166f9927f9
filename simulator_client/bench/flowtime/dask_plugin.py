"""The dask-plugin suite: flowtime and memory with the plugin, beside Dask's own placement."""

import logging
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import dask.array.random
from distributed import Client, Scheduler, SchedulerPlugin
from msgspec import structs

import raise_client
from raise_client.dask import RaisePlugin
from service.core.dag import Dag
from service.core.errors import UnavailableError
from simulator_client.bench.figures import Figure
from simulator_client.bench.frame import Cases, Options, Result
from simulator_client.replay.local_service import temporary_service
from simulator_client.workloads.sources import DEFAULT_SHAPES

# The example builds the graphs and the cluster. It is in a checkout, and not in a wheel.
_CHECKOUT = Path(__file__).parents[3]
if not (_CHECKOUT / "examples" / "dask_pegasus.py").is_file():
    raise UnavailableError("missing_file", "this suite needs a checkout, with its examples folder")
sys.path.append(str(_CHECKOUT))
from examples.dask_pegasus import SPEEDS, Stream, cluster, flowtimes  # noqa: E402

_EQUAL = (1.0, 1.0, 1.0, 1.0)
_MEAN_TASK_SECONDS = 0.2
_WARM_UP_WORKFLOWS = 8


def _flowtime(
    speeds: tuple[float, ...],
    task_seconds: float | None,
    count: int,
    load: float,
    url: str,
    seed: int,
    is_shadowed: bool = False,
    defer: bool = True,
) -> Result:
    """Run a stream without the plugin and then with it, each after a warm-up on another stream.

    With `task_seconds`, all tasks have that length.
    """

    def stream_of(count: int, load: float, seed: int) -> Stream:
        stream = Stream.of(
            DEFAULT_SHAPES, count, load, speeds, task_seconds or _MEAN_TASK_SECONDS, seed
        )
        if task_seconds is None:
            return stream
        arrivals = [
            each._replace(dag=Dag(structs.replace(spec, workload=1.0) for spec in each.dag.specs))
            for each in stream.arrivals
        ]
        return Stream(arrivals, task_seconds)

    warm_up, stream = stream_of(_WARM_UP_WORKFLOWS, 0.8, seed + 1000), stream_of(count, load, seed)
    figures, pool = {}, uuid.uuid4().hex
    with cluster(speeds) as client, raise_client.Client(url, pool=pool) as service:
        flowtimes(client, warm_up)
        if is_shadowed:
            client.register_plugin(RaisePlugin(url, pool=f"{pool}-shadow", shadow=True))
        figures["dask"] = fmean(flowtimes(client, stream))
        if is_shadowed:
            with raise_client.Client(url, pool=f"{pool}-shadow") as shadow:
                figures["predicted"] = shadow.gain()["predicted"]
        client.register_plugin(RaisePlugin(url, pool=pool, defer=defer))
        flowtimes(client, warm_up)
        before = service.status()["assignments"]
        figures["plugin"] = fmean(flowtimes(client, stream))
        tasks = sum(len(arrival.dag) for arrival in stream.arrivals)
        figures["placed"] = (service.status()["assignments"] - before) / tasks
    return figures


class _PeakBytes(SchedulerPlugin):
    """Tracks the peak size of the results that all workers hold."""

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


def _memory(reduction: Callable[[Any], Any], url: str, seed: int) -> Result:
    with cluster(_EQUAL) as client:
        alone, alone_seconds = _peak_mib(client, reduction, seed)
        client.register_plugin(RaisePlugin(url, pool=uuid.uuid4().hex))
        ours, our_seconds = _peak_mib(client, reduction, seed)
    return {"dask": alone, "plugin": ours, "time": our_seconds / alone_seconds}


def _column_sums(array: Any) -> Any:
    return array.sum(axis=0)


def _mean_product(array: Any) -> Any:
    return (array[::2] * array[1::2]).mean()


class _Case(NamedTuple):
    # Takes the service's URL and a seed.
    run: Callable[[str, int], Result]
    seeds: int = 5
    # Seeds that run side by side. More would saturate two cores, and measure that.
    at_once: int = 1
    unit: str = "s"


_BUSY = partial(_flowtime, SPEEDS, None, 24, 0.8)
_CASES = {
    "unequal, load 0.3": _Case(partial(_flowtime, SPEEDS, None, 10, 0.3), at_once=3),
    "unequal, load 0.8": _Case(_BUSY, at_once=2),
    "equal, 100 ms, load 0.3": _Case(partial(_flowtime, _EQUAL, 0.1, 8, 0.3), at_once=2),
    "equal, 100 ms, load 0.8": _Case(partial(_flowtime, _EQUAL, 0.1, 16, 0.8)),
    "memory, column sums": _Case(partial(_memory, _column_sums), unit="MiB"),
    "memory, mean product": _Case(partial(_memory, _mean_product), unit="MiB"),
    "no deferring, load 0.8": _Case(partial(_BUSY, defer=False), 2, 2),
    "shadow, load 0.8": _Case(partial(_BUSY, is_shadowed=True), 2, 2),
    **{
        f"short, {name}, {ms} ms": _Case(partial(_flowtime, speeds, ms / 1000, 12, 0.3), seeds=1)
        for name, speeds in (("unequal", SPEEDS), ("alike", _EQUAL))
        for ms in (10, 25, 50)
    },
}


def cases(options: Options) -> Cases:
    return {name: _figure(name, case, options) for name, case in _CASES.items()}


def _figure(name: str, case: _Case, options: Options) -> Iterator[Figure]:
    with temporary_service() as (url, _, _):
        seeds = options.seeds(range(1, case.seeds + 1))
        jobs = {(name, seed): partial(_run_quietly, case, url, seed) for seed in seeds}
        runs = list(options.run_all(name, jobs, case.at_once).values())
    means = {what: fmean(run[what] for run in runs) for what in runs[0]}
    alone, ours = means.pop("dask"), means.pop("plugin")
    by_seed = " ".join(f"{run['plugin'] / run['dask']:.2f}" for run in runs)
    rest = ", ".join(f"{what} {value:.3f}" for what, value in means.items())
    yield Figure(name, ours, case.unit, alone, note=f"beside Dask; by seed {by_seed}; {rest}")


def _run_quietly(case: _Case, url: str, seed: int) -> Result:
    logging.disable(logging.INFO)
    return case.run(url, seed)
