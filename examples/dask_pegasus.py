"""Pegasus workflows as sleeping tasks on a local Dask cluster, with and without the plugin.

    ./scripts/run serve                          # in one terminal
    .venv/bin/python examples/dask_pegasus.py    # in another: prints both, and draws them

Give workflow files, folders or shapes to use those. `--help` lists the flags.
"""

import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import typer
from dask.delayed import Delayed, delayed
from distributed import Client, LocalCluster, get_worker, wait
from matplotlib.figure import Figure

import raise_client
from raise_client.dask import RaisePlugin
from service.core.dag import Dag
from service.simulation.scenario import Arrival
from simulator_client.workloads.arrivals import poisson_arrivals
from simulator_client.workloads.sources import DEFAULT_SHAPES, Runtimes, load_workflows

SPEEDS = (4.0, 2.0, 1.0, 0.5)


@dataclass(frozen=True)
class Stream:
    arrivals: list[Arrival]
    # A task sleeps for its workload times this, over its worker's speed.
    seconds_a_workload: float

    @classmethod
    def of(
        cls,
        sources: Sequence[str],
        count: int,
        load: float,
        speeds: Sequence[float],
        mean_task: float,
        seed: int,
    ) -> "Stream":
        """Draw a stream. `mean_task` is seconds at speed 1, and `load` is work over capacity."""
        dags = load_workflows(sources, Runtimes(), print)
        work = fmean(each.dag.total_work for each in dags)
        scale = mean_task * fmean(len(each.dag) for each in dags) / work
        rate = load * sum(speeds) / (work * scale)
        return cls(poisson_arrivals(dags, count, [3600 * rate], seed), scale)


def sleep(seconds: float, *parents: float) -> float:
    """Sleep for less on a faster worker. Neither Dask nor the service is told the speeds."""
    time.sleep(seconds / getattr(get_worker(), "true_speed", 1.0))
    return time.time()


def last_tasks(dag: Dag, seconds_a_workload: float) -> list[Delayed]:
    """Build an ordinary graph, with keys that begin with the types, and return its sinks."""
    tasks: dict[int, Delayed] = {}
    for at in dag.order:
        tasks[at] = delayed(sleep)(
            dag.workloads[at] * seconds_a_workload,
            *(tasks[parent] for parent in dag.parents[at]),
            dask_key_name=f"{dag.specs[at].type or 'task'}-{uuid.uuid4().hex}",
        )
    return [task for at, task in tasks.items() if not dag.children[at]]


@contextmanager
def cluster(speeds: Sequence[float]) -> Iterator[Client]:
    """Start a cluster that has a worker process of one thread for each speed."""
    options: dict[str, Any] = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=len(speeds), threads_per_worker=1, **options) as local,
        Client(local) as client,
    ):
        client.run(lambda dask_worker: setattr(dask_worker, "true_speed", speeds[dask_worker.name]))
        yield client


def flowtimes(client: Client, stream: Stream) -> list[float]:
    """Run the stream, and return the seconds from each graph's submission to its end."""
    graphs = [last_tasks(arrival.dag, stream.seconds_a_workload) for arrival in stream.arrivals]
    start, submitted = time.time(), []
    for arrival, graph in zip(stream.arrivals, graphs, strict=True):
        time.sleep(max(0.0, start + arrival.time - time.time()))
        submitted.append((time.time(), client.compute(graph)))
    wait([future for _, futures in submitted for future in futures])
    return [max(client.gather(futures)) - at for at, futures in submitted]


def draw(results: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    each, means = figure.subplots(1, 2, width_ratios=(3, 1), sharey=True)
    for name, seconds in results.items():
        each.plot(seconds, "o-", markersize=4, linewidth=0.8, label=name)
        means.bar_label(means.bar(name, fmean(seconds)), fmt="%.2f s")
    each.set(xlabel="workflow, in order of arrival", ylabel="flowtime (s)", ylim=(0, None))
    each.legend()
    means.set(xlabel="mean")
    figure.savefig(path, dpi=120)


def main(
    sources: Annotated[list[str] | None, typer.Argument(metavar="[WORKFLOW]...")] = None,
    url: str = "http://127.0.0.1:8000",
    workflows: Annotated[int, typer.Option(min=1)] = 20,
    load: Annotated[float, typer.Option(min=0.01)] = 0.5,
    mean_task: Annotated[float, typer.Option(min=1e-4, help="Seconds at speed 1.")] = 0.2,
    out: Path = Path("dask-pegasus.png"),
) -> None:
    pool = "dask-example"
    with raise_client.Client(url, retries=0) as service:
        service.status()  # Without the service, the plugin would quietly leave it all to Dask.
    stream = Stream.of(sources or DEFAULT_SHAPES, workflows, load, SPEEDS, mean_task, seed=0)
    warm_up = Stream.of(
        sources or DEFAULT_SHAPES, min(workflows, 8), 0.8, SPEEDS, mean_task, seed=1000
    )
    with cluster(SPEEDS) as client:
        flowtimes(client, warm_up)
        results = {"Dask": flowtimes(client, stream)}
        client.register_plugin(RaisePlugin(url, pool=pool))
        flowtimes(client, warm_up)  # The service learns the speeds and workloads.
        results["RaisePlugin"] = flowtimes(client, stream)
    for name, seconds in results.items():
        print(f"{name}: mean flowtime {fmean(seconds):.2f} s")
    draw(results, out)
    print(f"drew {out}")


if __name__ == "__main__":
    try:
        typer.run(main)
    except raise_client.RaiseError as error:
        raise SystemExit(f"error: {error}; start the service with ./scripts/run serve") from None
