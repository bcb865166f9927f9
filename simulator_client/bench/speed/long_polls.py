"""What many engines cost a server while they wait in long polls."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from queue import SimpleQueue
from threading import Event
from typing import Any, Literal

from simulator_client.bench.figures import Figure
from simulator_client.bench.harness.connection import Connection
from simulator_client.bench.harness.processes import cpu_seconds, wait_for
from simulator_client.bench.harness.servers import NOT_LEARNING, Service

Layout = Literal["one pool, no tasks", "one full pool", "a full pool each"]

# As long as the adapters wait.
WAIT_SECONDS = 20.0
_IDLE_LIMIT_PERCENT = 5.0
_COMPLETIONS = 20
_SHARED_MACHINES = 40
# No task is overdue during a measurement.
_TASK = {"workload": 3600}
_TASKS_OFFERED = 10


def figures(engines: int, layout: Layout, wait: float = WAIT_SECONDS) -> Iterator[Figure]:
    """Measure the server's CPU time while nothing happens, and for each completion."""
    name = f"{engines} long polls in {layout}"
    # The server's shutdown ends the polls, so the threads are joined after it.
    with ThreadPoolExecutor(engines) as threads, Service("SQLite", NOT_LEARNING) as service:
        pollers, pid = _Pollers(service, engines, layout), service.process.pid
        service.callback(pollers.stop.set)
        # The first waits differ, so that the renewals are spread evenly.
        polls = [
            threads.submit(pollers.poll, n, wait * (n + 1) / engines, wait) for n in range(engines)
        ]
        wait_for(lambda: service.metric("raise_long_polls_open") >= engines - 1, "the polls")

        renewals, before, started = len(pollers.answered), cpu_seconds(pid), time.perf_counter()
        time.sleep(wait / 2)
        seconds = time.perf_counter() - started
        percent = 100 * (cpu_seconds(pid) - before) / seconds
        note = f"{len(pollers.answered) - renewals} renewals in {seconds:.0f} s"
        yield Figure(f"{name}: idle", percent, "% of a core", None, _IDLE_LIMIT_PERCENT, note=note)

        if layout == "one full pool":
            before, started = cpu_seconds(pid), time.perf_counter()
            for _ in range(_COMPLETIONS):
                pollers.finish_a_task()
            seconds = time.perf_counter() - started
            note = f"the next task is handed over after {1000 * seconds / _COMPLETIONS:.0f} ms"
            cost = 1000 * (cpu_seconds(pid) - before) / _COMPLETIONS
            yield Figure(f"{name}: CPU time for a completion", cost, "ms", note=note)
        for poll in polls:
            if poll.done():
                poll.result()


class _Pollers:
    """The engines, in pools with a wall clock."""

    def __init__(self, service: Service, count: int, layout: Layout) -> None:
        is_shared = layout != "a full pool each"
        self._url, self._connection = service.url, service.connect()
        self._pools = ["default" if is_shared else f"p{n}" for n in range(count)]
        self._cursors: list[int] = []
        self._running: list[dict[str, Any]] = []
        self._assigned: SimpleQueue[dict[str, Any]] = SimpleQueue()
        self.answered: list[int] = []
        self.stop = Event()
        machines = [
            {"id": f"m{n}"} for n in range(min(count, _SHARED_MACHINES) if is_shared else 1)
        ]
        for number, pool in enumerate(self._pools):
            offers = 0 if layout == "one pool, no tasks" else _TASKS_OFFERED
            ready = [{"task_id": f"{number}/{n}", "task": _TASK} for n in range(offers)]
            with closing(Connection(self._url, pool)) as connection:
                call = {"engine": f"e{number}", "machines": machines, "ready": ready}
                answer = connection.post("/dispatch", **call)
            self._cursors.append(answer["cursor"])
            self._running += answer["assignments"]

    def poll(self, number: int, first_wait: float, wait: float) -> None:
        """Keep one engine's long poll open until `stop` is set."""
        seconds = first_wait
        with closing(Connection(self._url, self._pools[number])) as connection:
            while not self.stop.is_set():
                call = {"engine": f"e{number}", "after": self._cursors[number], "wait": seconds}
                answer, seconds = connection.post("/dispatch", **call), wait
                self._cursors[number] = answer["cursor"]
                self.answered.append(number)
                for assignment in answer["assignments"]:
                    self._assigned.put(assignment)

    def finish_a_task(self) -> None:
        """Report a completion in the shared pool, and wait until a poll brings the next task."""
        task = self._running.pop(0)
        event = {"type": "task_finished", **{key: task[key] for key in ("workflow_id", "task_id")}}
        number = int(task["task_id"].partition("/")[0])
        call = {"engine": f"e{number}", "after": self._cursors[number], "events": [event]}
        self._connection.post("/dispatch", **call)
        self._running.append(self._assigned.get(timeout=10 * WAIT_SECONDS))
