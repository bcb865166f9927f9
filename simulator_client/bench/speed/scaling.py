"""The scaling suite: at ten times the size, a request may take at most 20 times as long."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from service.storage.journaled_pool import JournaledPool
from service.storage.opening import open_store
from simulator_client.bench.figures import Figure
from simulator_client.bench.frame import Cases, Options
from simulator_client.bench.harness.connection import Connection, Request
from simulator_client.bench.harness.processes import peak_bytes
from simulator_client.bench.harness.servers import NOT_LEARNING, Service
from simulator_client.bench.speed.waiting_line import LINES, dispatch_cost

_TURNS = 3
_RATIO_LIMIT, _MEMORY_LIMIT_MB = 20, 200
# Without snapshots, a restart replays the whole journal.
_FLAGS = (*NOT_LEARNING, "--snapshot-every", str(2**20))

# Sets up a new pool for a given size, and returns the request to time.
Prepare = Callable[[Connection, int], Request]


def _machines(count: int, prefix: str = "m", slots: int = 1) -> list[dict[str, Any]]:
    """Return machines of distinct speeds, fastest first: each one to go is the fastest left."""
    speeds = np.geomspace(64, 8, count).tolist()
    return [{"id": f"{prefix}{n}", "speed": s, "slots": slots} for n, s in enumerate(speeds)]


def _declare(pool: Connection, count: int, slots: int = 1) -> None:
    pool.post("/machines", machines=_machines(count, slots=slots), clock="virtual")


def _sync(pool: Connection, size: int) -> Request:
    _declare(pool, size)
    return Request.of("/sync", machines=_machines(size, "new"), workflows=[])


def _machine_events(event: str, pool: Connection, size: int) -> Request:
    _declare(pool, size)
    events = [{"type": event, "machine_id": machine["id"]} for machine in _machines(size)]
    return Request.of("/events", events=events)


def _batch(machines: int, slots: int, pool: Connection, size: int) -> Request:
    _declare(pool, machines, slots)
    workloads = np.random.default_rng(0).uniform(100, 1000, size).tolist()
    tasks = [{"id": f"t{n}", "workload": workload} for n, workload in enumerate(workloads)]
    pool.post("/workflows", id="w", tasks=tasks)
    asks = [{"workflow_id": "w", "task_id": task["id"]} for task in tasks]
    return Request.of("/assign/batch", tasks=asks)


def _task_events(pool: Connection, size: int) -> Request:
    """Queue the tasks, and report the earlier half, each a tenth slower than was expected."""
    queued = json.loads(pool.call(_batch(10, 1, pool, size)))["assignments"]
    queued.sort(key=lambda each: each["expected_finish"])
    times = {"task_started": "expected_start", "task_finished": "expected_finish"}
    events = [
        {"type": event, "workflow_id": "w", "task_id": each["task_id"], "time": 1.1 * each[field]}
        for each in queued[: size // 2]
        for event, field in times.items()
    ]
    return Request.of("/events", events=sorted(events, key=lambda event: event["time"]))


def growth(name: str, prepare: Prepare, size: int, replays: bool = False) -> Iterator[Figure]:
    """Time a request at `size` and at ten times that, and with `replays` the pool's recovery."""
    seconds = defaultdict(list)
    with Service("SQLite", _FLAGS) as service, closing(open_store(service.data_dir, None)) as store:
        for turn, count in enumerate([size, 10 * size] * _TURNS):
            pool = service.connect(f"turn{turn}")
            seconds[name].append(pool.seconds(prepare(pool, count)))
            if replays:
                started = time.perf_counter()
                JournaledPool(f"turn{turn}", store)
                seconds[f"{name}, replayed"].append(time.perf_counter() - started)
    for what, turns in seconds.items():
        small, large = 1000 * min(turns[::2]), 1000 * min(turns[1::2])
        yield Figure(what, large, "ms", small, _RATIO_LIMIT, note=f"{10 * size:,} beside {size:,}")


def batch_memory(size: int) -> Iterator[Figure]:
    """Measure how far the batch takes a new server's peak memory above what it held before."""
    with Service("SQLite", _FLAGS) as service:
        pool = service.connect()
        request = _batch(size, 1, pool, size)
        before = service.memory()
        seconds = pool.seconds(request)
        added = (peak_bytes(service.process.pid) - before) / 1e6
    name = f"memory of a batch of {size:,} tasks on {size:,} machines"
    yield Figure(name, added, "MB", None, _MEMORY_LIMIT_MB, note=f"it took {seconds:.1f} s")


def cases(_: Options, scale: float = 1) -> Cases:
    timed: dict[str, tuple[Prepare, int, bool]] = {
        "sync that replaces machines": (_sync, 200, True),
        "losing machines": (partial(_machine_events, "machine_lost"), 200, True),
        "draining machines": (partial(_machine_events, "machine_draining"), 200, True),
        "batch on one machine of 2,048 slots": (partial(_batch, 1, 2048), 120, False),
        "events for half of the tasks queued on 10 machines": (_task_events, 1000, False),
    }
    return {
        **{
            name: growth(name, p, round(scale * n), replays)
            for name, (p, n, replays) in timed.items()
        },
        **{
            f"dispatch beside {name}": dispatch_cost(name, line, _FLAGS, scale)
            for name, line in LINES.items()
        },
        "memory": batch_memory(round(scale * 10_000)),
    }
