"""The mirror of an engine's state: what an adapter reports, and what the service lacks of it."""

import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

from raise_client import bodies
from raise_client.adapters._machines import Machines, fits
from raise_client.adapters._outbox import Outbox
from raise_client.adapters._settings import Settings
from raise_client.adapters._values import (
    as_description,
    as_hint,
    as_id,
    as_priority,
    as_resources,
    as_slots,
)
from raise_client.adapters._work import Cancel, Key, Start, Task, TaskStatus, Workflow

# Workflows that finish during an outage are kept for the sync, up to this many tasks.
_FINISHED_TASKS_KEPT = 20_000

_Self = TypeVar("_Self", bound="Mirror[Any]")
_Result = TypeVar("_Result")
_Arguments = ParamSpec("_Arguments")


def locked(
    method: Callable[Concatenate[_Self, _Arguments], _Result],
) -> Callable[Concatenate[_Self, _Arguments], _Result]:
    @wraps(method)
    def with_lock(self: _Self, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with self._lock:
            return method(self, *args, **kwargs)

    return with_lock


class Mirror(Generic[Key]):
    """The half of `Session` that records. Any thread may call it, and no call waits for I/O."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # The tasks of the workflows that are not over, by the engine's keys.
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
        self._offers: dict[Task[Key], bodies.Offer] = {}
        self._orders: dict[Task[Key], Start[Key] | Cancel[Key]] = {}
        # None until the service is synced, since a sync sends everything.
        self._outbox: Outbox[Key] | None = None
        self._last_time = 0.0

    def batch(self) -> AbstractContextManager[object]:
        """Return a context in which all reports go to the service in one call.

        Report a task's end and offer its children in one, so that they compete for its machine.
        """
        return self._lock

    @property
    def machines(self) -> dict[str, bodies.Machine]:
        """The engine's machines and, unless it owns them all, the pool's as they were last read."""
        with self._lock:
            return dict(self._machines.known)

    @property
    def closed_machines(self) -> frozenset[str]:
        """The machines that an operator had drained or cordoned when the pool was last read."""
        with self._lock:
            return frozenset(self._machines.closed_by_operator)

    @locked
    def set_machine(self, machine: bodies.Machine, *, draining: bool = False) -> None:
        """Add a machine, or describe it anew. It costs nothing to repeat what is known."""
        machine = machine.copy()
        machine["slots"] = as_slots(machine.get("slots", 1))
        machine["resources"] = as_resources(machine.get("resources", {}))
        if self._machines.set(machine, draining):
            self._news().has_machine_news = True

    @locked
    def lose_machine(self, machine_id: str) -> list[Task[Key]]:
        """Remove a machine, and return its unfinished tasks, which are pending again."""
        held = list(self._on_machine.get(machine_id, ()))
        for task in held:
            (self.cancelled if task.has_ended else self.reset)(task)
        if self._machines.lose(machine_id):
            self._news().has_machine_news = True
        return [task for task in held if not task.has_ended]

    @locked
    def least_busy_machine(self, task: Task[Key]) -> str | None:
        """Return a machine for a task that the engine must place itself, or None if none fits."""
        machines = self._machines

        def rank(machine: bodies.Machine) -> tuple[bool, int, float]:
            name = machine["id"]
            is_closed = name in machines.draining or name in machines.closed_by_operator
            tasks = {task, *self._on_machine.get(name, ())}
            slots = sum(each.description["slots"] for each in tasks)
            return is_closed, task.failed_on.count(name), slots / machine["slots"]

        fitting = [each for each in machines.known.values() if fits(task.description, each)]
        return min(fitting, key=rank)["id"] if fitting else None

    @locked
    def add_workflow(
        self,
        id: str | None = None,
        *,
        owner: str | None = None,
        priority: float = 0.0,
        deadline: float | None = None,
        open: bool = False,
        time: float | None = None,
    ) -> Workflow[Key]:
        """Begin a workflow, under a random id if none is given. `time` is when it arrived.

        Add all of its tasks before you offer or report one, unless it is `open`.
        """
        id, now = uuid.uuid4().hex[:16] if id is None else as_id(id), self._now()
        if id in self._workflows:
            raise ValueError(f"the workflow {id!r} is still running; give the new one another id")
        arrival = now if time is None else min(time, now)
        owner = None if owner is None else as_id(owner)
        workflow = Workflow[Key](id, arrival, owner, as_priority(priority), deadline, open)
        self._workflows[id] = workflow
        return workflow

    @locked
    def add_task(
        self,
        workflow: Workflow[Key],
        key: Key,
        *,
        id: str | None = None,
        parents: Iterable[Key] = (),
        type: str | None = None,
        workload: float | None = None,
        size: float | None = None,
        slots: int = 1,
        resources: Mapping[str, Any] | None = None,
        labels: Sequence[str] = (),
        candidates: Sequence[str] | None = None,
    ) -> Task[Key]:
        """Add a task under the engine's own `key`. Parents outside the workflow are left out.

        The other arguments are the API's. A hint or an amount that is not a number is left out.
        """
        if workflow.is_cancelled or (workflow.is_announced and not workflow.open):
            raise ValueError(f"the workflow {workflow.id!r} is closed, and takes no more tasks")
        if key in workflow.tasks:
            raise ValueError(f"the workflow {workflow.id!r} already has the task {key!r}")
        task_id = as_id(key if id is None else id)
        while task_id in workflow.by_id:
            task_id += f"#{len(workflow.tasks)}"
        given = bodies.TaskDescription(type=type, workload=workload, size=size, slots=slots)
        given |= {"resources": resources or {}, "labels": [*labels], "candidates": candidates}
        task = Task(workflow, key, task_id, as_description(given), tuple(parents))
        self.tasks[key] = workflow.tasks[key] = workflow.by_id[task_id] = task
        workflow.unfinished += 1
        if workflow.is_sent:
            self._news().tasks.setdefault(workflow, []).append(task)
        return task

    @locked
    def announce(self, workflow: Workflow[Key]) -> None:
        """Tell the service of a workflow now, and not only with its first offer or report.

        After a restart, announce each workflow that goes on: the first sync cancels the others.
        """
        self._announce(workflow)

    @locked
    def close_workflow(self, workflow: Workflow[Key]) -> None:
        """Say that an open workflow gets no more tasks. It finishes with its last."""
        if workflow.open:
            workflow.open = False
            self._report_workflow(workflow, {"type": "workflow_closed"})
            self._retire_if_over(workflow)

    @locked
    def cancel_workflow(self, workflow: Workflow[Key], *, still_running: bool = False) -> None:
        """End a workflow that will not finish, for good. It does not count in flowtime.

        With `still_running`, each task keeps its machine until it is reported again.
        """
        if self._workflows.get(workflow.id) is not workflow:
            return
        workflow.open, workflow.is_cancelled = False, True
        event: bodies.Event = {"type": "workflow_cancelled", "still_running": still_running}
        self._report_workflow(workflow, event)
        for task in workflow.tasks.values():
            if task.status != "finished":
                self._set(task, "cancelled", task.machine_id if still_running else None)
        self._retire_if_over(workflow)

    @locked
    def offer(
        self,
        task: Task[Key],
        *,
        priority: float = 0.0,
        size: float | None = None,
        candidates: Sequence[str] | None = None,
        inputs: Sequence[bodies.Input] = (),
    ) -> None:
        """Say that a task is ready. A `Start` or a `Cancel` for it follows, whatever happens.

        A task that has a machine, or has ended, is reset first. The arguments are the API's.
        """
        if task.workflow.is_cancelled:
            self._order(Cancel(task))
            return
        if task.status != "offered":
            self.reset(task)
        if not self.has_control:
            self._order(Start(task))
            return
        offer: bodies.Offer = {"task_id": task.id}
        if priority:
            offer["priority"] = as_priority(priority)
        if (size := as_hint(size)) is not None:
            offer["size"] = size
        if candidates:
            offer["candidates"] = candidates
        if inputs:
            offer["inputs"] = inputs
        if self._offers.get(task) != offer:
            self._announce(task.workflow)
            self._set(task, "offered")
            self._offers[task] = self._news().offers[task] = offer

    @locked
    def placed(self, task: Task[Key], machine_id: str) -> None:
        """Report a machine that the engine chose for a task."""
        if not (task.has_ended or task.machine_id == machine_id):
            task.assignment_id = None
            if machine_id in self._machines.known:
                self._report(task, {"type": "task_queued", "machine_id": machine_id})
            else:
                self.reset(task)
            self._set(task, "assigned", machine_id)

    @locked
    def started(self, task: Task[Key]) -> None:
        """Report that a task which has a machine now runs. This is optional."""
        if task.status == "assigned":
            if task.machine_id in self._machines.known:
                self._report(task, {"type": "task_started", **self._place(task.machine_id)})
            task.status, task.started_at = "running", self._now()
            self._orders.pop(task, None)

    @locked
    def finished(
        self,
        task: Task[Key],
        machine_id: str | None = None,
        *,
        started_at: float | None = None,
        run_time: float | None = None,
    ) -> None:
        """Report a task's success. Give `run_time` if the engine hears of ends late."""
        if task.has_ended:
            self.cancelled(task)  # It frees the machine of a cancelled task.
            return
        task.ran_on, now = machine_id or task.machine_id, self._now()
        event: bodies.Event = {"type": "task_finished", "time": now, **self._place(task.ran_on)}
        start = task.started_at
        if started_at is not None:
            start = event["started_at"] = min(max(started_at, task.workflow.time), now)
        end = now
        if run_time is not None:
            event["run_time"] = run_time = max(0.0, run_time)
            start = max(now - run_time, task.workflow.time) if start is None else start
            end = min(start + run_time, now)
        self._report(task, event)
        self._set(task, "finished")
        task.started_at, task.finished_at = start, end

    @locked
    def failed(self, task: Task[Key], machine_id: str | None = None) -> None:
        """Report a failed attempt, which counts against its machine. Then offer or cancel it."""
        if task.has_ended:
            self.cancelled(task)
            return
        if machine_id := machine_id or task.machine_id:
            task.failed_on += (machine_id,)
            self._report(task, {"type": "task_failed", **self._place(machine_id)})
            self._set(task, "pending")
        else:
            self.reset(task)

    @locked
    def reset(self, task: Task[Key]) -> None:
        """Make a task pending again, through no fault of its machine."""
        if task.workflow.is_cancelled:
            self.cancelled(task)
            return
        if task.status != "pending":
            self._report(task, {"type": "task_reset"})
        self._set(task, "pending")

    @locked
    def skipped(self, task: Task[Key]) -> None:
        """Report that a task need not run. Its workflow can still finish."""
        self._cancel_task(task, still_running=False)

    @locked
    def cancelled(self, task: Task[Key], *, still_running: bool = False) -> None:
        """Report that a task will not finish. A closed workflow that ends so counts as cancelled.

        With `still_running`, the task keeps its machine until it is reported again.
        """
        workflow = task.workflow
        if not (task.has_ended or workflow.open) and workflow.unfinished == 1:
            self.cancel_workflow(workflow, still_running=True)
        self._cancel_task(task, still_running)

    def _cancel_task(self, task: Task[Key], still_running: bool) -> None:
        self._orders.pop(task, None)
        if task.has_ended and (still_running or not task.machine_id):
            return
        still_running = still_running and task.machine_id is not None
        self._report(task, {"type": "task_cancelled", "still_running": still_running})
        self._set(task, "cancelled", task.machine_id if still_running else None)

    def _set(self, task: Task[Key], status: TaskStatus, machine_id: str | None = None) -> None:
        workflow, was_over = task.workflow, task.workflow.is_over
        workflow.unfinished += task.has_ended - (status in ("finished", "cancelled"))
        workflow.on_machines += (machine_id is not None) - (task.machine_id is not None)
        if task.machine_id is not None:
            self._on_machine[task.machine_id].discard(task)
            if not self._on_machine[task.machine_id]:
                del self._on_machine[task.machine_id]
        if machine_id is not None:
            self._on_machine[machine_id].add(task)
        if machine_id != task.machine_id or machine_id is None:
            task.assignment_id, task.gpus, task.started_at = None, (), None
        task.status, task.machine_id = status, machine_id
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

    def _forget_finished(self, workflows: Iterable[Workflow[Key]]) -> None:
        for workflow in workflows:
            if workflow in self._finished:
                del self._finished[workflow]
                self._finished_tasks -= len(workflow.tasks)

    def _order(self, order: Start[Key] | Cancel[Key]) -> None:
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
