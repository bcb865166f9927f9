"""A running service, as a scheduler that the simulated engine can call."""

import http.client
import json
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlencode, urlsplit

from service.core.dag import Dag
from service.core.errors import InvalidInputError, SchedulerError, UnavailableError
from service.core.events import MachineSpec
from service.simulation.scenario import Arrival

_TIMEOUT_SECONDS = 30.0
# Repeats are safe, so a replay rides out a restart of the service or its store.
_RETRY_SECONDS = 20.0
_RETRY_PAUSE_SECONDS = 0.2


class PoolClient:
    """JSON over one kept-alive connection. `http.client` adds the least to measured latency."""

    def __init__(self, url: str, pool: str, api_key: str | None = None) -> None:
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("it must start with http:// or https://")
            secure = parts.scheme == "https"
            kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
            port = parts.port or kind.default_port
            self._connection = kind(parts.hostname, port, timeout=_TIMEOUT_SECONDS)
        except (ValueError, http.client.InvalidURL) as error:
            raise InvalidInputError("invalid_url", f"cannot use the URL {url!r}: {error}") from None
        self.pool = pool
        self._url = url
        self._prefix = parts.path.rstrip("/")
        self._query = urlencode({"pool": pool})
        self._headers = {"Content-Type": b"application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}".encode()
        self._has_answered = False

    def close(self) -> None:
        self._connection.close()

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """POST the body, or GET without one. A refusal raises with the service's own code."""
        give_up_at = time.monotonic() + _RETRY_SECONDS
        while True:
            try:
                return self._call_once(path, body)
            except UnavailableError:
                if not self._has_answered or time.monotonic() > give_up_at:
                    raise
                time.sleep(_RETRY_PAUSE_SECONDS)

    def _call_once(self, path: str, body: dict[str, Any] | None) -> Any:
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        try:
            target = f"{self._prefix}{path}?{self._query}"
            self._connection.request(method, target, data, self._headers)
            response = self._connection.getresponse()
            text = response.read()
        except (OSError, http.client.HTTPException) as error:
            self._connection.close()
            raise UnavailableError(
                "unreachable",
                f"no answer from {self._url} ({error}); "
                "start the service with `raise-scheduler serve`, or mend --url",
            ) from error
        self._has_answered = True
        kind = UnavailableError if response.status in (502, 503, 504) else SchedulerError
        try:
            answer = json.loads(text)
            if response.status == 200:
                return answer
            code, detail = answer["code"], answer["detail"]
        except (ValueError, KeyError, TypeError):
            code, detail = "unexpected_answer", f"is {self._url} a raise-scheduler service?"
        raise kind(code, f"{method} {path} got {response.status}: {detail}")


def workflow_body(workflow_id: str, dag: Dag) -> dict[str, Any]:
    tasks = [
        {"id": spec.id, "workload": spec.workload, "type": spec.type, "parents": spec.parents}
        for spec in dag.specs
    ]
    return {"id": workflow_id, "tasks": tasks}


class HttpScheduler:
    """With a `speedup`, it keeps the scenario's time at that multiple of real time."""

    def __init__(self, client: PoolClient, speedup: float | None = None) -> None:
        self._client = client
        self._speedup = speedup
        self._real_time_at_zero: float | None = None
        self.assign_seconds: list[float] = []
        self.answers_by_policy: Counter[str] = Counter()
        self.model_versions: set[int] = set()

    def declare(self, machines: Sequence[MachineSpec]) -> None:
        listed = [{"id": machine.id, "speed": machine.speed} for machine in machines]
        self._client.call("/machines", {"machines": listed, "clock": "virtual"})

    def submit(self, arrival: Arrival) -> None:
        self._keep_pace(arrival.time)
        body = workflow_body(arrival.workflow_id, arrival.dag)
        self._client.call("/workflows", {**body, "time": arrival.time})

    def assign(
        self, workflow_id: str, task_ids: list[str], now: float
    ) -> Iterator[tuple[str, str]]:
        for task_id in task_ids:
            body = {"workflow_id": workflow_id, "task_id": task_id, "time": now}
            started = time.perf_counter()
            answer = self._client.call("/assign", body)
            self.assign_seconds.append(time.perf_counter() - started)
            self.answers_by_policy[answer["policy"]] += 1
            if answer["model_version"] is not None:
                self.model_versions.add(answer["model_version"])
            yield task_id, answer["machine_id"]

    def finish(self, workflow_id: str, task_id: str, now: float) -> None:
        self._keep_pace(now)
        event = {"type": "task_finished", "workflow_id": workflow_id, "task_id": task_id}
        self._client.call("/events", {"events": [{**event, "time": now}]})

    def _keep_pace(self, now: float) -> None:
        if self._speedup is None:
            return
        if self._real_time_at_zero is None:
            self._real_time_at_zero = time.monotonic() - now / self._speedup
        time.sleep(max(0.0, self._real_time_at_zero + now / self._speedup - time.monotonic()))
