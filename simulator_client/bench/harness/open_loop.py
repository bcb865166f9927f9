"""An engine that calls `/dispatch` at a fixed rate, however slowly it is answered."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from simulator_client.bench.harness.connection import Connection

_MACHINES, _TASKS_WAITING = 40, 100


class OpenLoopEngine:
    """Keeps a small pool full. Each call reports a completion, offers a task and gets one."""

    def __init__(self, connection: Connection, calls_a_second: float) -> None:
        self._connection, self._cursor = connection, 0
        self._gap = 1 / calls_a_second
        self._numbers, self._seconds = count(), count()
        self._running: deque[str] = deque()
        machines = [{"id": f"m{n}", "speed": 1} for n in range(_MACHINES)]
        self._call(_MACHINES + _TASKS_WAITING, machines=machines, clock="virtual")

    def waits_during(self, work: Callable[[], object]) -> tuple[list[float], float]:
        """Return the wait of each call that fell due while `work` ran, and the work's seconds.

        A wait counts from when the call was due. So a stall shows in every call that it delays,
        and not only in the one that was open.
        """

        def work_and_end() -> float:
            work()
            return time.perf_counter()

        waits: list[float] = []
        with ThreadPoolExecutor(1) as thread:
            started, ended = time.perf_counter(), thread.submit(work_and_end)
            for due in count(started, self._gap):
                time.sleep(max(0.0, due - time.perf_counter()))
                if ended.done() and due > ended.result():
                    break
                self._report_a_completion()
                waits.append(time.perf_counter() - due)
        return waits, ended.result() - started

    def _report_a_completion(self) -> None:
        name = self._running.popleft()
        self._call(1, events=[{"type": "task_finished", "workflow_id": name, "task_id": name}])

    def _call(self, offers: int, **parts: object) -> None:
        task = {"workload": _MACHINES}
        ready = [{"task_id": f"t{next(self._numbers)}", "task": task} for _ in range(offers)]
        answer = self._connection.post(
            "/dispatch", ready=ready, after=self._cursor, time=next(self._seconds), **parts
        )
        self._cursor = answer["cursor"]
        self._running += (each["task_id"] for each in answer["assignments"])
