"""The console suite: what views, forecasts and commands cost in a large pool."""

import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from simulator_client.bench.figures import LIMIT_MS, Figure, ms
from simulator_client.bench.frame import Cases, Options
from simulator_client.bench.harness.connection import Connection, Request
from simulator_client.bench.harness.dispatching_engine import DispatchingEngine
from simulator_client.bench.harness.processes import PYTHON_MODULE
from simulator_client.bench.harness.servers import NOT_LEARNING, Service

_GIB = 2**30
_REPEATS, _CALLS = 7, 1000
_VIEW_LIMIT_MS = _COMMAND_LIMIT_MS = 1000.0
_REFRESH_SECONDS = 2.0
# The requests of each of the console's views.
_VIEWS = {
    "overview": ["/overview", "/attention?wait=0"],
    "workflows": ["/workflows?sort=finish&wait=0"],
    "the largest workflow": [
        "/workflows/large?limit=100&wait=0",
        "/workflows/large?status=not_started&limit=3&wait=0",
        "/timeline?workflow_id=large&wait=0",
    ],
    "machines": ["/machines"],
    "a machine": ["/machines/m0"],
}


def cases(options: Options) -> Cases:
    sizes = ((100, 10_000), (1000, 100_000))
    return {f"{tasks:,} tasks": figures(machines, tasks) for machines, tasks in sizes}


class BusyPool:
    """A full pool. Half of its tasks are one workflow's, and the others' have 100 each."""

    def __init__(self, connection: Connection, machine_count: int, task_count: int) -> None:
        machines = [
            {"id": f"m{n}", "speed": 1 + n % 3, "slots": 8, "resources": {"memory": 32 * _GIB}}
            for n in range(machine_count)
        ]
        self._engine = DispatchingEngine(connection, machines)
        sizes = {f"w{n}": 100 for n in range(task_count // 200)} | {"large": task_count // 2}
        rng = np.random.default_rng(0)
        for number, (name, size) in enumerate(sizes.items()):
            tasks: list[dict[str, Any]] = [
                {"id": f"t{n}", "workload": work, "slots": 2, "resources": {"memory": 4 * _GIB}}
                for n, work in enumerate(rng.uniform(100, 1000, size - 1).tolist())
            ]
            tasks.append({"id": "join", "workload": 10, "parents": [t["id"] for t in tasks]})
            self._engine.submit([{"id": name, "owner": f"team{number % 5}", "tasks": tasks}])

    def seconds_for_a_completion(self) -> float:
        return self._engine.report_a_completion()[0]


def figures(machines: int, tasks: int, calls: int = _CALLS) -> Iterator[Figure]:
    size = f"{machines:,} machines, {tasks:,} tasks"
    with Service("SQLite", NOT_LEARNING) as service, closing(Connection(service.url)) as engine:
        pool = BusyPool(engine, machines, tasks)
        quiet = [pool.seconds_for_a_completion() for _ in range(calls)]

        started = time.perf_counter()
        _seconds_for(service, _VIEWS["workflows"])
        forecasting = [pool.seconds_for_a_completion() for _ in range(calls)]
        engine.close()  # The server would drop it during the wait. It opens again by itself.
        while not service.metric("raise_forecasts_total"):
            time.sleep(0.5)
        seconds = time.perf_counter() - started
        outcome = "made" if service.metric("raise_forecasts_total", outcome="made") else "FAILED"
        memory = max(child.memory_info().rss for child in service.process.children()) / 2**20
        note = f"{outcome}; its process has {memory:,.0f} MiB"
        yield Figure(f"{size}: the first forecast", seconds, "s", note=note)

        for view, paths in _VIEWS.items():
            times = [_seconds_for(service, paths) for _ in range(_REPEATS)]
            yield Figure(
                f"{size}: requests of the view of {view}", ms(times), "ms", None, _VIEW_LIMIT_MS
            )

        stop = threading.Event()
        reader = threading.Thread(target=_keep_reading, args=(service, stop))
        reader.start()
        try:
            watched = [pool.seconds_for_a_completion() for _ in range(calls)]
        finally:
            stop.set()
            reader.join()
        for during, times in (("a forecast", forecasting), ("that and all five views", watched)):
            note = (
                f"without, {ms(quiet, 99):.1f} ms; the median is {ms(times) / ms(quiet):.2f} times "
                f"its own, and the slowest {ms(times, 100):.0f} ms"
            )
            name = f"{size}: /dispatch during {during}, p99"
            yield Figure(name, ms(times, 99), "ms", None, LIMIT_MS, note=note)

        command = _ms_to_run([*PYTHON_MODULE, "raise_cli", "why", "w0", "--url", service.url])
        note = f"an empty Python takes {_ms_to_run([sys.executable, '-c', '']):.0f} ms"
        yield Figure(f"{size}: the command why", command, "ms", None, _COMMAND_LIMIT_MS, note=note)


def _seconds_for(service: Service, paths: list[str]) -> float:
    with closing(Connection(service.url)) as connection:
        return sum(connection.seconds(Request(path)) for path in paths)


def _keep_reading(service: Service, stop: threading.Event) -> None:
    """Refresh each view as often as an open console does."""
    while True:
        for paths in _VIEWS.values():
            _seconds_for(service, paths)
            if stop.wait(_REFRESH_SECONDS / len(_VIEWS)):
                return


def _ms_to_run(command: list[str]) -> float:
    times = []
    for _ in range(_REPEATS):
        started = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - started)
    return ms(times)
