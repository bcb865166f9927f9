"""An engine for timing `/dispatch`. Its tasks finish when the service expects them to."""

import heapq
import json
import time
from typing import Any

from simulator_client.bench.harness.connection import Connection, Request


class DispatchingEngine:
    """Declares the machines of a new pool, on a virtual clock."""

    def __init__(self, connection: Connection, machines: list[dict[str, Any]]) -> None:
        self._connection, self._cursor = connection, 0
        self._running: list[tuple[float, str, str]] = []
        self._note(connection.post("/dispatch", machines=machines, clock="virtual", time=0))

    def submit(self, workflows: list[dict[str, Any]]) -> None:
        """Send the workflows at the time 0, and offer their roots."""
        ready = [
            {"workflow_id": workflow["id"], "task_id": task["id"]}
            for workflow in workflows
            for task in workflow["tasks"]
            if not task.get("parents")
        ]
        body = {"workflows": workflows, "ready": ready, "after": self._cursor, "time": 0}
        self._note(self._connection.post("/dispatch", **body))

    def report_a_completion(self) -> tuple[float, int]:
        """Return the call's seconds, and how many tasks its answer starts."""
        now, workflow_id, task_id = heapq.heappop(self._running)
        event = {"type": "task_finished", "workflow_id": workflow_id, "task_id": task_id}
        request = Request.of("/dispatch", events=[event], after=self._cursor, time=now)
        started = time.perf_counter()
        body = self._connection.call(request)
        seconds = time.perf_counter() - started
        return seconds, self._note(json.loads(body))

    def _note(self, answer: dict[str, Any]) -> int:
        self._cursor = answer["cursor"]
        for each in answer["assignments"]:
            entry = each["expected_finish"], each["workflow_id"], each["task_id"]
            heapq.heappush(self._running, entry)
        return len(answer["assignments"])
