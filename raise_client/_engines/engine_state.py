"""The engine's machines and tasks, and an outbox of the changes that the service lacks."""

import time
import uuid
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from math import isfinite
from numbers import Real
from typing import Any, Generic, TypeVar

from raise_client import bodies

# What the engine calls a task.
Key = TypeVar("Key", bound=Hashable)

MAX_SLOTS = 4096
_LONGEST_ID = 200
_LARGEST_HINT = 1e18
_EVENTS_PER_REQUEST = 1000
# With more requests than this waiting, sending the whole state is the quicker way.
_MAX_OUTBOX = 2000


def as_id(name: object) -> str:
    return str(name).encode(errors="backslashreplace").decode()[:_LONGEST_ID] or "''"


def as_hint(value: object) -> float | None:
    """Return the value as a workload or a speed, or None if the service would refuse it."""
    if isinstance(value, Real) and isfinite(value) and 0 <= float(value) <= _LARGEST_HINT:
        return float(value)
    return None


def _new_workflow_id() -> str:
    return uuid.uuid4().hex[:16]


@dataclass(eq=False)
class Workflow(Generic[Key]):
    time: float
    # Workflows of one number share a place in the ready queue.
    number: int
    id: str = field(default_factory=_new_workflow_id)
    tasks: dict[Key, "Task[Key]"] = field(default_factory=dict)
    by_id: dict[str, "Task[Key]"] = field(default_factory=dict)
    unsettled: int = 0
    # The service hears of it only when one of its tasks is offered or placed.
    announced: bool = False
    # It has been sent, or is over, and takes no more tasks.
    sealed: bool = False

    def body(self, describe: Callable[["Task[Key]"], object]) -> dict[str, Any]:
        self.sealed = True
        return {"id": self.id, "time": self.time, "tasks": [*map(describe, self.tasks.values())]}


@dataclass(eq=False, slots=True)
class Task(Generic[Key]):
    workflow: Workflow[Key]
    key: Key
    id: str
    type: str
    workload: float | None
    parents: tuple[Key, ...]
    status: bodies.SyncedStatus = "pending"
    # For a cancelled task, the machine that it may still be running on.
    machine_id: str | None = None
    finished_at: float | None = None

    @property
    def is_settled(self) -> bool:
        return self.status == "finished" or (self.status == "cancelled" and not self.machine_id)

    def description(self) -> bodies.Task:
        tasks = self.workflow.tasks
        parents = [tasks[key].id for key in self.parents if key in tasks]
        return {"id": self.id, "type": self.type, "workload": self.workload, "parents": parents}

    def state(self) -> dict[str, object]:
        progress = {"machine_id": self.machine_id, "finished_at": self.finished_at}
        return {**self.description(), "status": self.status, **progress}


# A route, and the body to send there.
Request = tuple[str, dict[str, Any]]


class EngineState(Generic[Key]):
    """Records each change. Until the service is synced there is no outbox: `/sync` sends it all."""

    def __init__(self) -> None:
        self.machines: dict[str, bodies.Machine] = {}
        self.draining: set[str] = set()
        # The tasks of the workflows that are not over.
        self.tasks: dict[Key, Task[Key]] = {}
        self._announced: dict[Workflow[Key], None] = {}
        self._unsent: list[Workflow[Key]] = []
        self._outbox: list[Request] | None = None
        self._last_time = 0.0

    @property
    def is_synced(self) -> bool:
        return self._outbox is not None

    @property
    def has_outbox(self) -> bool:
        return bool(self._outbox)

    @property
    def is_idle(self) -> bool:
        """Whether there are no tasks, and nothing to report but new machines."""
        return not self.tasks and all(path == "/machines" for path, _ in self._outbox or ())

    def now(self) -> float:
        """Return a strictly increasing time, by which the service tells an event from a repeat."""
        self._last_time = max(self._last_time + 1e-6, time.time())
        return self._last_time

    def take_outbox(self) -> list[Request]:
        requests = [("/workflows", workflow.body(Task.description)) for workflow in self._unsent]
        requests += self._outbox or ()
        self._outbox, self._unsent = [], []
        return requests

    def take_sync_request(self) -> Request:
        """Return the request that sends the whole state, and start an empty outbox."""
        self._outbox, self._unsent = [], []
        machines = [{**m, "draining": name in self.draining} for name, m in self.machines.items()]
        workflows = [workflow.body(Task.state) for workflow in self._announced]
        return "/sync", {"machines": machines, "workflows": workflows, "time": self.now()}

    def require_sync(self) -> None:
        self._outbox, self._unsent = None, []

    def rename_workflows(self) -> None:
        """Give the workflows new ids, since a cancelled one can never run again under its own."""
        for workflow in self._announced:
            workflow.id = _new_workflow_id()

    def set_machine(self, machine: bodies.Machine, is_draining: bool = False) -> None:
        name = machine["id"]
        if self.machines.get(name) != machine or (name in self.draining and not is_draining):
            self.machines[name] = machine
            self.draining.discard(name)
            self._post("/machines", {"machines": [machine], "time": self.now()})
        if is_draining and name not in self.draining:
            self.draining.add(name)
            self._report({"type": "machine_draining", "machine_id": name})

    def lose_machine(self, name: str) -> None:
        if self.machines.pop(name, None):
            self.draining.discard(name)
            for task in [t for t in self.tasks.values() if t.machine_id == name]:
                if task.status == "cancelled":
                    self.cancel(task)
                elif task.status != "finished":
                    self.reset(task)
            self._report({"type": "machine_lost", "machine_id": name})

    def add_task(
        self,
        workflow: Workflow[Key],
        key: Key,
        kind: object,
        workload: object = None,
        parents: Iterable[Key] = (),
    ) -> Task[Key]:
        task_id = as_id(key)
        while task_id in workflow.by_id:
            task_id += f"#{len(workflow.tasks)}"
        task = Task(workflow, key, task_id, as_id(kind), as_hint(workload), tuple(parents))
        self.tasks[key] = workflow.tasks[key] = workflow.by_id[task_id] = task
        workflow.unsettled += 1
        return task

    def announce(self, workflow: Workflow[Key]) -> None:
        if not workflow.announced:
            workflow.announced, self._announced[workflow] = True, None
            if self.is_synced:
                self._unsent.append(workflow)

    def assigned(self, task: Task[Key], machine_id: str) -> None:
        """Record a placement by the service, which needs no report."""
        self._set(task, "assigned", machine_id)

    def queue(self, task: Task[Key], machine_id: str) -> None:
        """Record and report a placement that the engine chose."""
        self._report_on(task, {"type": "task_queued", "machine_id": machine_id})
        self._set(task, "assigned", machine_id)

    def finish(
        self, task: Task[Key], machine_id: str, ran: tuple[float, float] | None = None
    ) -> None:
        """Record and report a task's end. `ran` is when it really started and stopped."""
        event: bodies.Event = {"type": "task_finished", "machine_id": machine_id}
        task.finished_at = event["time"] = self.now()
        if ran:
            event["run_time"] = max(0.0, ran[1] - ran[0])
            event["started_at"] = min(max(ran[0], task.workflow.time), task.finished_at)
        self._report_on(task, event)
        self._set(task, "finished", machine_id)

    def fail(self, task: Task[Key], machine_id: str) -> None:
        """Record and report a failure that will be retried."""
        self._report_on(task, {"type": "task_failed", "machine_id": machine_id})
        self._set(task, "pending", None)

    def reset(self, task: Task[Key]) -> None:
        if task.workflow.announced:
            self._report_on(task, {"type": "task_reset"})
        task.finished_at = None
        self._set(task, "pending", None)

    def cancel(self, task: Task[Key], still_running: bool = False) -> None:
        if task.workflow.announced or task.workflow.unsettled > 1:
            self._report_on(task, {"type": "task_cancelled", "still_running": still_running})
        self._set(task, "cancelled", task.machine_id if still_running else None)

    def _set(self, task: Task[Key], status: bodies.SyncedStatus, machine_id: str | None) -> None:
        workflow, was_settled = task.workflow, task.is_settled
        task.status, task.machine_id = status, machine_id
        workflow.unsettled += was_settled - task.is_settled
        if not workflow.unsettled:
            workflow.sealed = True
            self._announced.pop(workflow, None)
            for key, each in workflow.tasks.items():
                if self.tasks.get(key) is each:
                    del self.tasks[key]

    def _report_on(self, task: Task[Key], event: bodies.Event) -> None:
        self.announce(task.workflow)
        self._report({**event, "workflow_id": task.workflow.id, "task_id": task.id})

    def _report(self, event: bodies.Event) -> None:
        event.setdefault("time", self.now())
        last = self._outbox[-1] if self._outbox else None
        if last and last[0] == "/events" and len(last[1]["events"]) < _EVENTS_PER_REQUEST:
            last[1]["events"].append(event)
        else:
            self._post("/events", {"events": [event]})

    def _post(self, path: str, body: dict[str, Any]) -> None:
        if self._outbox is not None:
            self._outbox.append((path, body))
            if len(self._outbox) > _MAX_OUTBOX:
                self.require_sync()
