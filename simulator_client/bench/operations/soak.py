"""Memory and store size over a long replay: `python -m simulator_client.bench.operations.soak [ASSIGNMENTS [REDIS_URL]]`.

The server has its default settings, so the learner is on. Give it a Redis that is empty.
"""

import sys
from contextlib import closing, suppress
from pathlib import Path

import psutil
import redis

from raise_cli.output import print_table, remark
from raise_cli.scenario_flags import ScenarioFlags
from service.runtime import learner_process as worker
from service.simulation import engine
from service.storage.base import Store
from service.storage.opening import open_store
from simulator_client.replay.http_scheduler import HttpScheduler
from simulator_client.replay.local_service import temporary_service
from simulator_client.replay.pool_client import PoolClient

ASSIGNMENTS = 300_000
ROWS = 10
# A little below the default shapes' mean size.
_TASKS_A_WORKFLOW = 28
POOL = "soak"
_MIB = 2**20


def _sizes(server: psutil.Process, data_dir: Path, redis_url: str | None) -> dict[str, float]:
    sizes = {"server": server.memory_info().rss, "learner": 0, "snapshots' process": 0}
    for child in server.children():
        with suppress(psutil.Error):
            # One that is just ending has no command line.
            is_learner = worker.__name__ in child.cmdline()
            sizes["learner" if is_learner else "snapshots' process"] = child.memory_info().rss
    if redis_url:
        with redis.Redis.from_url(redis_url) as client:
            sizes["store"] = client.info("memory")["used_memory"]
    else:
        sizes["store"] = sum(file.stat().st_size for file in data_dir.glob("journal.*"))
    return {name: size / _MIB for name, size in sizes.items()}


def _oldest_entry(store: Store) -> int:
    return store.entries(POOL, 0, 1)[0][0]


def soak(assignments: int, redis_url: str | None, *flags: str) -> list[dict[str, float]]:
    """For each tenth of the run, the largest sizes in MiB, and the counts at its end."""
    count = -(-assignments // _TASKS_A_WORKFLOW)
    scenario = ScenarioFlags(workflows=count, rates=[36], seed=1).scenario()
    flags += ("--redis-url", redis_url) if redis_url else ()
    rows: list[dict[str, float]] = []
    peaks: dict[str, float] = {}
    with (
        temporary_service(flags=flags) as (url, pid, data_dir),
        closing(PoolClient(url, POOL)) as client,
        closing(open_store(data_dir, redis_url)) as store,
    ):
        scheduler, server = HttpScheduler(client), psutil.Process(pid)

        def look() -> None:
            for name, size in _sizes(server, data_dir, redis_url).items():
                peaks[name] = max(peaks.get(name, 0), size)
            done = scheduler.answers_by_policy.total()
            if len(rows) < ROWS and done >= scenario.task_count * (len(rows) + 1) / ROWS:
                windows = client.call("/status")["learner"]["windows"]
                counts = {"windows": windows, "oldest entry": _oldest_entry(store)}
                rows.append({"assignments": done, **peaks, **counts})
                peaks.clear()
                remark(str({name: round(value) for name, value in rows[-1].items()}))

        engine.run(scenario, scheduler, look)
    return rows


if __name__ == "__main__":
    table = soak(int(sys.argv[1]) if sys.argv[1:] else ASSIGNMENTS, [*sys.argv, None, None][2])
    print_table([*table[0]], [[f"{value:,.0f}" for value in row.values()] for row in table])
