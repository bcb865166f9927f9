"""A running service, as a scheduler that the simulated engine can call."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from service.core.errors import SchedulerError
from service.core.reports import Report
from service.core.specs import MachineSpec
from service.scheduling.requests.asks import Ask
from service.scheduling.requests.syncing import EngineState
from service.scheduling.requests.task_states import TaskState
from service.simulation.scenario import Arrival
from service.simulation.scheduler import Placement
from simulator_client.replay.pool_client import PoolClient, plain_fields


class HttpScheduler:
    """Sends each call to the service. A `speedup` paces the scenario against real time."""

    def __init__(self, client: PoolClient, speedup: float | None = None) -> None:
        self._client = client
        self._speedup = speedup
        self._real_time_at_zero: float | None = None
        self.assign_seconds: list[float] = []
        self.answers_by_policy: Counter[str] = Counter()
        self.model_versions: set[int] = set()

    def declare(self, machines: Sequence[MachineSpec], now: float) -> None:
        self._client.call("/machines", {"machines": machines, "clock": "virtual", "time": now})

    def submit(self, arrival: Arrival) -> None:
        self._keep_pace(arrival.time)
        body = {"id": arrival.workflow_id, "tasks": arrival.dag.specs, "time": arrival.time}
        self._client.call("/workflows", body)

    def assign_each(self, asks: Sequence[Ask], now: float) -> Iterator[Placement]:
        for ask in asks:
            try:
                yield self._counted(self._ask("/assign", _ask_body(ask), now))
            except SchedulerError as error:
                if error.code not in ("no_machine_fits", "no_machines"):
                    raise

    def assign_batch(
        self, asks: Sequence[Ask], now: float, defer: bool
    ) -> tuple[list[Placement], float | None]:
        answer = self._ask("/assign/batch", {"tasks": [*map(_ask_body, asks)], "defer": defer}, now)
        again = min((task["offer_again_by"] for task in answer["deferred"]), default=None)
        return [self._counted(assignment) for assignment in answer["assignments"]], again

    def report(self, report: Report) -> list[tuple[str, str]]:
        self._keep_pace(report.time or 0.0)
        answer = self._client.call("/events", {"events": [report]})
        return [(task["workflow_id"], task["task_id"]) for task in answer["place_again"]]

    def sync(self, state: EngineState, now: float) -> None:
        machines = [
            {**plain_fields(m), "draining": m.id in state.draining} for m in state.machines or ()
        ]
        workflows = [
            {**plain_fields(workflow), "tasks": [*map(_task_state_body, workflow.tasks)]}
            for workflow in state.workflows
        ]
        self._client.call("/sync", {"machines": machines, "workflows": workflows, "time": now})

    def _ask(self, path: str, body: dict[str, Any], now: float) -> Any:
        self._keep_pace(now)
        started = time.perf_counter()
        answer = self._client.call(path, {**body, "time": now})
        self.assign_seconds.append(time.perf_counter() - started)
        return answer

    def _counted(self, answer: dict[str, Any]) -> Placement:
        self.answers_by_policy[answer["policy"]] += 1
        if answer["model_version"] is not None:
            self.model_versions.add(answer["model_version"])
        return Placement(*(answer[name] for name in Placement._fields))

    def _keep_pace(self, now: float) -> None:
        if self._speedup is None:
            return
        if self._real_time_at_zero is None:
            self._real_time_at_zero = time.monotonic() - now / self._speedup
        time.sleep(max(0.0, self._real_time_at_zero + now / self._speedup - time.monotonic()))


def _ask_body(ask: Ask) -> dict[str, Any]:
    body: dict[str, Any] = {"workflow_id": ask.workflow_id, "task_id": ask.task_id}
    if ask.spec:
        body["task"] = {k: value for k, value in plain_fields(ask.spec).items() if k != "id"}
    return body


def _task_state_body(state: TaskState) -> dict[str, Any]:
    body = plain_fields(state)
    return {**plain_fields(body.pop("spec")), **body}
