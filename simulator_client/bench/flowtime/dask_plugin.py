"""The dask-plugin suite: flowtime and memory with the plugin, beside Dask's own placement."""

import logging
import sys
import time
import urllib.request
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from distributed import Client, wait
from msgspec import structs
from prometheus_client.parser import text_string_to_metric_families

import raise_client
from raise_client.dask import RaisePlugin
from service.core.dag import Dag
from service.core.errors import UnavailableError
from simulator_client.bench.figures import Figure
from simulator_client.bench.flowtime.dask_ordinary import WORKLOADS, seconds_and_peak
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
_SETTLING_SECONDS = 0.3


def _flowtime(
    speeds: tuple[float, ...],
    task_seconds: float | None,
    count: int,
    load: float,
    url: str,
    seed: int,
    is_shadowed: bool = False,
    earlier_workflows: int = 0,
    **plugin: Any,
) -> Result:
    """Run a stream without the plugin and then with it, each after a warm-up on another stream.

    With `task_seconds`, all tasks have that length. The plugin's warm-up follows that many
    `earlier_workflows`.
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
                figures["predicted ratio"] = shadow.gain()["predicted"] / figures["dask"]
        client.register_plugin(RaisePlugin(url, pool=pool, **plugin))
        if earlier_workflows:
            flowtimes(client, stream_of(earlier_workflows, 0.8, seed + 2000))
        flowtimes(client, warm_up)
        before = service.status()["assignments"]
        figures["plugin"] = fmean(flowtimes(client, stream))
        tasks = sum(len(arrival.dag) for arrival in stream.arrivals)
        figures["placed"] = (service.status()["assignments"] - before) / tasks
        figures["by the ensemble"] = _share_by_ensemble(url)
        figures["windows learned"] = service.status()["learner"]["windows"]
    return figures


def _share_by_ensemble(url: str) -> float:
    """Return the share of all the service's assignments whose `policy` was `raise`."""
    with urllib.request.urlopen(f"{url}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    counts = {
        sample.labels["policy"]: sample.value
        for family in families
        for sample in family.samples
        if sample.name == "raise_assignments_total"
    }
    return counts.get("raise", 0.0) / max(1.0, sum(counts.values()))


def _register(client: Client, url: str) -> None:
    """Register the plugin with a new pool, and wait until the pool has the workers."""
    pool = uuid.uuid4().hex
    client.register_plugin(RaisePlugin(url, pool=pool))
    with raise_client.Client(url) as service:
        while pool not in service.status()["pools"]:
            time.sleep(0.05)
    time.sleep(_SETTLING_SECONDS)


def _ordinary(url: str, seed: int) -> Result:
    """Run each workload in four blocks of two runs, whose sides go A, B, B, A.

    A block with the plugin begins with a new one, so half of its runs know nothing of the tasks.
    """
    figures: Result = {}
    with cluster((1.0, 1.0)) as client:
        for name, workload in WORKLOADS.items():
            seconds_and_peak(client, workload(seed))
            runs: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
            first = bool(seed % 2)
            for has_plugin in (first, not first, not first, first):
                if has_plugin:
                    _register(client, url)
                runs[has_plugin] += [seconds_and_peak(client, workload(seed)) for _ in range(2)]
                if has_plugin:
                    client.unregister_scheduler_plugin("raise")
                    time.sleep(_SETTLING_SECONDS)
            for index, what in enumerate(("time", "memory")):
                figures[f"{name}, {what}"] = [
                    fmean(run[index] for run in runs[side]) for side in (False, True)
                ]
    return figures


def _nap(number: int) -> None:
    time.sleep(0.1)


def _second_client(url: str, seed: int) -> Result:
    """Time one task of a second client, behind the first one's 150 on two workers."""

    def seconds_behind_backlog(first: Client, second: Client) -> float:
        backlog = [first.submit(_nap, number, pure=False) for number in range(150)]
        time.sleep(0.4 + 0.02 * (seed % 5))
        started = time.perf_counter()
        second.submit(_nap, -1, pure=False).result()
        seconds = time.perf_counter() - started
        wait(backlog)
        return seconds

    with cluster((1.0, 1.0)) as first, Client(first.cluster, set_as_default=False) as second:
        first.run(_nap, 0)  # The workers import this module.
        alone = seconds_behind_backlog(first, second)
        _register(first, url)
        return {"dask": alone, "plugin": seconds_behind_backlog(first, second)}


class _Case(NamedTuple):
    # Takes the service's URL and a seed.
    run: Callable[[str, int], Result]
    seeds: int = 5
    # Seeds that run side by side. More would saturate two cores, and measure that.
    at_once: int = 1
    # The service's.
    flags: tuple[str, ...] = ()
    target: float | None = None


_BUSY = partial(_flowtime, SPEEDS, None, 24, 0.8)
_CASES = {
    "unequal, load 0.3": _Case(partial(_flowtime, SPEEDS, None, 10, 0.3), at_once=3, target=0.6),
    "unequal, load 0.8": _Case(_BUSY, at_once=2, target=0.6),
    # The learner begins at 2,048 decisions, which the usual warm-up does not reach.
    "learning, load 0.8": _Case(partial(_BUSY, earlier_workflows=72), at_once=2, target=0.6),
    "by the rule, load 0.8": _Case(_BUSY, at_once=2, flags=("--policy", "eft")),
    "equal, 100 ms, load 0.8": _Case(partial(_flowtime, _EQUAL, 0.1, 16, 0.8), at_once=2),
    "second client": _Case(_second_client, at_once=2, target=0.2),
    "shadow, load 0.8": _Case(partial(_BUSY, is_shadowed=True), 2, 2),
    **{
        f"short, {name}, {ms} ms": _Case(
            partial(_flowtime, speeds, ms / 1000, 12, 0.3, min_task_seconds=0.0), seeds=1
        )
        for name, speeds in (("unequal", SPEEDS), ("alike", _EQUAL))
        for ms in (10, 25, 50)
    },
}


def cases(options: Options) -> Cases:
    figures: Cases = {name: _figure(name, case, options) for name, case in _CASES.items()}
    return {"ordinary work": _ordinary_figures(options), **figures}


def _runs(name: str, case: _Case, options: Options) -> list[Result]:
    with temporary_service(flags=case.flags) as (url, _, _):
        seeds = options.seeds(range(1, case.seeds + 1))
        jobs = {(name, seed): partial(_run_quietly, case, url, seed) for seed in seeds}
        return list(options.run_all(name, jobs, case.at_once).values())


def _beside_dask(
    name: str, unit: str, pairs: list[list[float]], target: float | None, rest: str = ""
) -> Figure:
    alone, ours = (fmean(side) for side in zip(*pairs, strict=True))
    by_seed = " ".join(f"{with_plugin / without:.2f}" for without, with_plugin in pairs)
    return Figure(name, ours, unit, alone, target, note=f"beside Dask; by seed {by_seed}{rest}")


def _figure(name: str, case: _Case, options: Options) -> Iterator[Figure]:
    runs = _runs(name, case, options)
    pairs = [[run.pop("dask"), run.pop("plugin")] for run in runs]
    rest = "".join(f"; {what} {fmean(run[what] for run in runs):.3f}" for what in runs[0])
    yield _beside_dask(name, "s", pairs, case.target, rest)


def _ordinary_figures(options: Options) -> Iterator[Figure]:
    runs = _runs("ordinary work", _Case(_ordinary), options)
    for name in runs[0]:
        unit, target = ("s", 1.1) if name.endswith("time") else ("MiB", 1.2)
        yield _beside_dask(name, unit, [run[name] for run in runs], target)


def _run_quietly(case: _Case, url: str, seed: int) -> Result:
    logging.disable(logging.INFO)
    logging.getLogger("distributed.shuffle").setLevel(logging.ERROR)
    return case.run(url, seed)
