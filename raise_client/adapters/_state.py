"""A session's record of its engine, and the bookkeeping that each change of it needs."""

import threading
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Generic, cast

from raise_client import bodies
from raise_client.adapters._machines import Machines
from raise_client.adapters._outbox import Outbox
from raise_client.adapters._settings import Settings
from raise_client.adapters._work import Cancel, Key, Start, Task, TaskStatus, Workflow

# Workflows that finish during an outage are kept for the sync, up to this many tasks.
_FINISHED_TASKS_KEPT = 20_000


class EngineState(Generic[Key]):
    """The tasks, machines, offers, orders and outbox. Callers of its methods hold the lock."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # The tasks of the workflows that are not over, by the engine's keys. The latest has a key.
        self.tasks: dict[Key, Task[Key]] = {}
        # Whether an offered task waits for the service. If not, it comes straight back.
        self.has_control = not settings.shadow
        self._lock = threading.RLock()
        self._has_news = threading.Condition(self._lock)
        self._has_orders = threading.Condition(self._lock)
        self._machines = Machines(settings.owns_machines)
        self._workflows: dict[str, Workflow[Key]] = {}
        # The workflows that have finished, and that the service may not know to have.
        self._finished: dict[Workflow[Key], None] = {}
        self._finished_tasks = 0
        self._on_machine: defaultdict[str, set[Task[Key]]] = defaultdict(set)
        self._used_slots = Counter[str]()
        self._offers: dict[Task[Key], bodies.Offer] = {}
        self._orders: dict[Task[Key], Start[Key] | Cancel[Key]] = {}
        # None until the service is synced, since a sync sends everything.
        self._outbox: Outbox[Key] | None = None
        self._last_time = 0.0

    def _set(self, task: Task[Key], status: TaskStatus, machine_id: str | None = None) -> None:
        workflow, was_over = task.workflow, task.workflow.is_over
        workflow.unfinished += task.has_ended - (status in ("finished", "cancelled"))
        workflow.on_machines += (machine_id is not None) - (task.machine_id is not None)
        if task.machine_id is not None:
            self._on_machine[task.machine_id].discard(task)
            self._used_slots[task.machine_id] -= task.description["slots"]
            if not self._on_machine[task.machine_id]:
                del self._on_machine[task.machine_id], self._used_slots[task.machine_id]
        if machine_id is not None:
            self._on_machine[machine_id].add(task)
            self._used_slots[machine_id] += task.description["slots"]
        if machine_id != task.machine_id or machine_id is None:
            task.assignment_id, task.gpus, task.started_at = None, (), None
        task.status, task.machine_id = status, machine_id
        if task.has_ended or isinstance(self._orders.get(task), Start):
            self._orders.pop(task, None)
        if self._offers.pop(task, None) and self._outbox is not None:
            self._outbox.offers.pop(task, None)
        if was_over and not workflow.is_over:
            self._forget_finished([workflow])
            self._workflows[workflow.id] = workflow
            self.tasks.update(workflow.tasks)
        self._retire_if_over(workflow)

    def _retire_if_over(self, workflow: Workflow[Key]) -> None:
        if not (workflow.is_over and self._workflows.get(workflow.id) is workflow):
            return
        del self._workflows[workflow.id]
        for key, task in workflow.tasks.items():
            if self.tasks.get(key) is task:
                del self.tasks[key]
        has_room = self._finished_tasks + len(workflow.tasks) <= _FINISHED_TASKS_KEPT
        if workflow.is_announced and has_room and not workflow.is_cancelled:
            self._finished[workflow] = None
            self._finished_tasks += len(workflow.tasks)

    def _note_received(
        self, sent: Iterable[Workflow[Key]], finished: Iterable[Workflow[Key]]
    ) -> None:
        """Record that the service has these workflows, and knows that those have finished."""
        self._forget_finished(each for each in finished if each.is_over)
        for workflow in sent:
            workflow.is_accepted = True

    def _forget_finished(self, workflows: Iterable[Workflow[Key]]) -> None:
        for workflow in workflows:
            if workflow in self._finished:
                del self._finished[workflow]
                self._finished_tasks -= len(workflow.tasks)

    def _rename(self, workflows: Iterable[Workflow[Key]]) -> None:
        for workflow in workflows:
            workflow.id = f"{workflow.id.rpartition('~')[0] or workflow.id}~{uuid.uuid4().hex[:6]}"
        self._workflows = {each.id: each for each in self._workflows.values()}

    def _order(self, order: Start[Key] | Cancel[Key]) -> None:
        if not isinstance(self._orders.get(order.task), Cancel):
            self._orders[order.task] = order
        self._has_orders.notify_all()

    def _place(self, machine_id: str | None) -> bodies.Event:
        """Return an event's field for a machine, or none if the service would not know it."""
        is_known = machine_id in self._machines.known
        return cast(bodies.Event, {"machine_id": machine_id} if is_known else {})

    def _announce(self, workflow: Workflow[Key]) -> None:
        if not workflow.is_announced:
            workflow.is_announced = True
            self._news().workflows[workflow] = None

    def _report(self, task: Task[Key], event: bodies.Event) -> None:
        self._announce(task.workflow)
        event["task_id"] = task.id
        if task.assignment_id:
            event["assignment_id"] = task.assignment_id
        self._report_workflow(task.workflow, event)

    def _report_workflow(self, workflow: Workflow[Key], event: bodies.Event) -> None:
        if workflow.is_announced:
            self._news().events.append({"time": self._now(), **event, "workflow_id": workflow.id})

    def _news(self) -> Outbox[Key]:
        """Return the outbox, to add to. With none, what is added is dropped: a sync will tell."""
        self._has_news.notify_all()
        return Outbox() if self._outbox is None else self._outbox

    def _now(self) -> float:
        """Return a strictly increasing time, by which the service tells an event from a repeat."""
        self._last_time = max(self._last_time + 1e-6, time.time())
        return self._last_time
