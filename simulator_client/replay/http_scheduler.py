"""A running service, as a scheduler that the simulated engine can call."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from service.core.commands import Submission
from service.core.errors import SchedulerError
from service.core.reports import Report
from service.core.specs import MachineSpec, TaskSpec
from service.core.task import TaskKey
from service.scheduling.requests.asks import Ask
from service.scheduling.requests.calls import Call
from service.scheduling.requests.syncing import EngineState
from service.scheduling.requests.task_states import TaskState
from service.simulation.scenario import Arrival
from service.simulation.scheduler import Orders, Placement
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
        body = {"machines": [*map(_spec_body, machines)], "clock": "virtual", "time": now}
        self._client.call("/machines", body)

    def set_shares(self, weights: Mapping[str, float]) -> None:
        self._client.call("/pool", {"shares": dict(weights)})

    def submit(self, arrival: Arrival) -> None:
        self._keep_pace(arrival.time)
        self._client.call("/workflows", _workflow_body(arrival.submission))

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

    def dispatch(self, call: Call) -> Orders:
        body = {
            "engine": call.engine,
            "after": call.after,
            "clock": call.clock,
            "machines": [*map(_spec_body, call.machines)],
            "workflows": [*map(_workflow_body, call.workflows)],
            "events": call.events,
            "ready": [*map(_ask_body, call.ready)],
        }
        answer = self._ask("/dispatch", _given(body), call.time or 0.0)
        return Orders(
            [self._counted(assignment) for assignment in answer["assignments"]],
            answer["cursor"],
            answer["ask_again_by"],
            _task_keys(answer["place_again"]),
            _task_keys(answer["cancel"]),
        )

    def report(self, report: Report) -> list[tuple[str, str]]:
        self._keep_pace(report.time or 0.0)
        answer = self._client.call("/events", {"events": [report]})
        return _task_keys(answer["place_again"])

    def sync(self, state: EngineState, now: float) -> None:
        machines = [
            {**_spec_body(m), "draining": m.id in state.draining} for m in state.machines or ()
        ]
        workflows = [
            {**plain_fields(workflow), "tasks": [*map(_task_state_body, workflow.tasks)]}
            for workflow in state.workflows
        ]
        body = {"machines": machines, "workflows": workflows, "time": now}
        self._client.call("/sync", {**body, **_given({"engine": state.engine})})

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
        ids = answer["workflow_id"], answer["task_id"], answer["machine_id"]
        return Placement(*ids, answer["assignment_id"], tuple(answer.get("gpus") or ()))

    def _keep_pace(self, now: float) -> None:
        if self._speedup is None:
            return
        if self._real_time_at_zero is None:
            self._real_time_at_zero = time.monotonic() - now / self._speedup
        time.sleep(max(0.0, self._real_time_at_zero + now / self._speedup - time.monotonic()))


def _ask_body(ask: Ask) -> dict[str, Any]:
    body: dict[str, Any] = {"workflow_id": ask.workflow_id, "task_id": ask.task_id}
    if ask.spec:
        body["task"] = {k: value for k, value in _spec_body(ask.spec).items() if k != "id"}
    return body


def _task_state_body(state: TaskState) -> dict[str, Any]:
    body = plain_fields(state)
    del body["spec"]
    return {**_spec_body(state.spec), **body}


def _spec_body(spec: TaskSpec | MachineSpec) -> dict[str, Any]:
    body: dict[str, Any] = plain_fields(spec)
    return {**body, "resources": dict(spec.resources)} if spec.resources else body


def _workflow_body(workflow: Submission) -> dict[str, Any]:
    return _given(
        {
            "id": workflow.id,
            "tasks": [*map(_spec_body, workflow.dag.specs)],
            "time": workflow.time,
            "owner": workflow.owner,
            "priority": workflow.priority or None,
            "deadline": workflow.deadline,
        }
    )


def _given(body: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in body.items() if value is not None and value != []}


def _task_keys(tasks: list[dict[str, Any]]) -> list[TaskKey]:
    return [(task["workflow_id"], task["task_id"]) for task in tasks]
