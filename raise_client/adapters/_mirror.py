"""The reports that an adapter makes, which keep the mirror of its engine's state."""

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from raise_client import bodies
from raise_client.adapters._machines import fits
from raise_client.adapters._state import EngineState
from raise_client.adapters._values import (
    as_description,
    as_hint,
    as_id,
    as_priority,
    as_resources,
    as_slots,
)
from raise_client.adapters._work import Cancel, Key, Start, Task, Workflow

_EARLIEST_DEADLINE, _LATEST_DEADLINE = 1e9, 1e10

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


class Mirror(EngineState[Key]):
    """The half of `Session` that records. Any thread may call it, and no call waits for I/O."""

    def batch(self) -> AbstractContextManager[object]:
        """Return a context in which all reports go to the service in one call.

        Report a task's end and offer its children in one, so that they compete for its machine.
        """
        return self._lock

    @property
    def workflows(self) -> list[Workflow[Key]]:
        """The workflows that are not over."""
        with self._lock:
            return list(self._workflows.values())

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
            slots = self._used_slots[name] + task.description["slots"] * (task.machine_id != name)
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
        if deadline is not None and not _EARLIEST_DEADLINE < deadline < _LATEST_DEADLINE:
            raise ValueError(f"the deadline {deadline!r} is not a Unix time in seconds")
        is_named = id is not None
        id, now = uuid.uuid4().hex[:16] if id is None else as_id(id), self._now()
        if id in self._workflows:
            raise ValueError(f"the workflow {id!r} is still running; give the new one another id")
        arrival = now if time is None else min(time, now)
        owner = None if owner is None else as_id(owner)
        workflow = Workflow[Key](id, arrival, owner, as_priority(priority), deadline, open)
        workflow.is_named = is_named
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
        given |= {"resources": resources or {}, "labels": labels, "candidates": candidates}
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
            if still_running and self._may_be_assigned_unseen(task):
                self._cancel_task(task, still_running=False)
            elif task.status != "finished":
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
            offer["candidates"] = [*map(as_id, candidates)]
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

    def _may_be_assigned_unseen(self, task: Task[Key]) -> bool:
        """Say whether the service may keep room for a task that the engine has not started."""
        is_untaken = task.status == "assigned" and isinstance(self._orders.get(task), Start)
        return is_untaken or task.status == "offered"

    def _cancel_task(self, task: Task[Key], still_running: bool) -> None:
        still_running = still_running and not self._may_be_assigned_unseen(task)
        self._orders.pop(task, None)
        if task.has_ended and (still_running or not task.machine_id):
            return
        still_running = still_running and task.machine_id is not None
        self._report(task, {"type": "task_cancelled", "still_running": still_running})
        self._set(task, "cancelled", task.machine_id if still_running else None)
