"""The memory suite: whether memory and the store's size level off in a long replay."""

from collections.abc import Iterator
from contextlib import closing, suppress

import psutil

from service.core.state import FINISHED_TASKS_KEPT
from service.simulation import engine
from service.simulation.scenario import Scenario
from service.storage.opening import open_store
from simulator_client.bench.figures import Figure, Table
from simulator_client.bench.flowtime.scenarios import papers_workflows
from simulator_client.bench.frame import Cases, Options
from simulator_client.bench.harness.servers import Service, available_stores
from simulator_client.files.machines import paper_machines
from simulator_client.replay.http_scheduler import HttpScheduler
from simulator_client.replay.pool_client import PoolClient
from simulator_client.workloads.arrivals import poisson_arrivals

POOL, ROWS = "memory", 10
# A little over 300,000 tasks.
_WORKFLOWS = 10_715
# How much the server may grow once the pool is full, and by what factor the others may.
_SERVER_GROWTH_MIB, _OTHERS_GROWTH = 4, 1.25

Row = dict[str, float]


def cases(options: Options) -> Cases:
    return {store: _on_store(store, options) for store in available_stores(options.remark)}


def _on_store(store: str, options: Options) -> Iterator[Figure | Table]:
    with Service(store) as service:
        rows = replay(service, options)
    cells = [[f"{value:,.0f}" for value in row.values()] for row in rows]
    yield Table([*rows[0]], cells)
    yield from growth(store, rows, FINISHED_TASKS_KEPT)


def replay(service: Service, options: Options) -> list[Row]:
    """Replay a stream. For each tenth of it, return the peak sizes in MiB and the last counts."""
    arrivals = poisson_arrivals(
        papers_workflows(Options()), options.workflows or _WORKFLOWS, [36], 1
    )
    scenario = Scenario(paper_machines(6, 4), arrivals)
    tasks, rows, peaks = scenario.task_count, list[Row](), Row()
    with (
        closing(PoolClient(service.url, POOL)) as client,
        closing(
            open_store(service.data_dir, service.redis.url if service.redis else None)
        ) as store,
    ):
        scheduler = HttpScheduler(client)

        def sample() -> None:
            for name, size in _bytes_used(service).items():
                peaks[name] = max(peaks.get(name, 0), size / 2**20)
            done = scheduler.answers_by_policy.total()
            if len(rows) < ROWS and done >= tasks * (len(rows) + 1) / ROWS:
                windows = client.call("/status")["learner"]["windows"]
                counts = {"windows": windows, "oldest entry": store.entries(POOL, 0, 1)[0][0]}
                rows.append({"assignments": done, **peaks, **counts})
                peaks.clear()
                options.remark(str({name: round(value) for name, value in rows[-1].items()}))

        engine.run(scenario, scheduler, sample)
    return rows


def growth(store: str, rows: list[Row], full_after: int) -> Iterator[Figure]:
    """Compare each peak after the pool has filled with the peak until then.

    A run that ends before `full_after` assignments gives no figures.
    """
    filling = 1 + sum(row["assignments"] < full_after for row in rows)
    for part in ("server", "learner", "snapshots' process", "store") if rows[filling:] else ():
        before, after = (
            max(row[part] for row in some) for some in (rows[:filling], rows[filling:])
        )
        name = f"growth of the {part} once the pool is full, on {store}"
        if part == "server":
            yield Figure(name, after - before, "MiB", target=_SERVER_GROWTH_MIB)
        elif before:
            yield Figure(name, after, "MiB", before, _OTHERS_GROWTH)


def _bytes_used(service: Service) -> Row:
    sizes: Row = {"server": service.memory(), "learner": 0, "snapshots' process": 0}
    children, learner = service.process.children(), service.learner()
    for child in children:
        with suppress(psutil.Error):
            sizes["learner" if child == learner else "snapshots' process"] = child.memory_info().rss
    if service.redis:
        sizes["store"] = service.redis.call("INFO")["used_memory"]
    else:
        sizes["store"] = sum(file.stat().st_size for file in service.data_dir.glob("journal.*"))
    return sizes
