"""Reports Dask's transitions to the service, and applies the service's assignments."""

import time
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

from dask.typing import Key
from distributed.scheduler import Scheduler, TaskState

from raise_client import ConfigurationError, bodies
from raise_client._engines.connection import Connection, Settings
from raise_client._engines.dask_holds import NOWHERE, Holds, may_be_held
from raise_client._engines.dask_workers import Workers
from raise_client._engines.engine_state import Task, Workflow, as_hint

# A larger graph is sent in pieces, so that no request takes long.
_LARGEST_WORKFLOW = 5000
# A task that frees this much memory goes ahead of those that would only fill more.
_LARGE_INPUTS = 2**20
_MEMORY_PRIORITY = 0.5
_HOUSEKEEPING_SECONDS = 0.2
# A pinned task may be stolen once it has waited for twice as long as was expected, and this.
_GRACE_SECONDS = 1.0
# For a worker to hear of a cancellation before its heartbeat counts.
_MESSAGE_SECONDS = 0.1


class DaskEngine:
    """Dask's adapter. One stimulus's tasks are a workflow: a graph, or a lost worker's tasks."""

    name = "Dask"

    def __init__(
        self,
        scheduler: Scheduler,
        settings: Settings,
        speeds: Mapping[str, float],
        is_registered: Callable[[], bool],
    ) -> None:
        self._scheduler = scheduler
        self._is_registered = is_registered
        self.connection = Connection[Key](settings, self)
        self._state = self.connection.state
        self.workers = Workers(scheduler, self._state, speeds)
        self._holds = Holds(scheduler)
        self._numbers = count()
        self._stimulus, self._workflow = "", Workflow[Key](0.0, 0)
        # Each placed task's retries, which go down when it fails.
        self._retries: dict[Key, int] = {}
        # Released tasks, which are cancelled unless Dask takes them up again at once.
        self._released: dict[Task[Key], None] = {}
        # Cancelled tasks that may still be running, and since when.
        self._still_running: dict[Task[Key], float] = {}
        self._next_housekeeping = 0.0

    def follow(self, key: Key, state: str, stimulus: str, details: Mapping[str, Any]) -> None:
        ts, task = self._scheduler.tasks[key], self._state.tasks.get(key)
        if state == "waiting":
            self._wait(ts, task, stimulus)
        elif state == "no-worker":
            if task and self._holds.is_held(ts):
                self._offer(ts, task)
        elif state == "processing":
            self._start(ts, task)
        elif state != "queued":
            self._holds.release(ts)
            if task:
                self._end(ts, task, state, details)
        self.connection.wake()

    def poll(self) -> int:
        if not self._is_registered():
            # Dask does not tell a plugin that it has been unregistered.
            self.connection.stop()
        for task in self._released:
            self._cancel(task)
        self._released.clear()
        for worker in self._scheduler.workers.values():
            for ts in worker.long_running:
                # It has seceded, and its thread is free for the tasks that it waits for.
                if (seceded := self._state.tasks.get(ts.key)) and not seceded.is_settled:
                    self._state.cancel(seceded)
                    self.connection.wake()
        if time.monotonic() > self._next_housekeeping:
            self._next_housekeeping = time.monotonic() + _HOUSEKEEPING_SECONDS
            self._holds.unpin_overdue()
            self._holds.postpone_timeouts()
            self._free_stopped_tasks()
        return self.workers.update()

    def run(self, task: Task[Key], assignment: bodies.Assignment) -> bool:
        ts, worker = self._scheduler.tasks.get(task.key), self.workers.get(assignment["machine_id"])
        if ts is None or ts.state != "no-worker":
            self.connection.ready.discard(task)
            return False
        allowed = self._holds.allowed_workers(ts)
        allowed = self._scheduler.running if allowed is None else allowed
        if worker is None or worker not in allowed:
            self._offer(ts, task)
            return False
        now = time.time()
        self._state.assigned(task, assignment["machine_id"])
        self._holds.pin(ts, worker, 2 * assignment["expected_start"] - now + _GRACE_SECONDS)
        if ts.state == "no-worker":
            raise _unsupported_dask(f"did not send {ts.key!r} to its only allowed worker")
        return True

    def place_locally(self, task: Task[Key]) -> None:
        self.connection.ready.discard(task)
        if ts := self._scheduler.tasks.get(task.key):
            self._holds.hand_back(ts)

    def control_changed(self) -> None:
        if not self.connection.has_control:
            for task in self.connection.ready:
                self.connection.ready.discard(task)
            self._holds.release_all()
            return
        known = [ts for key in self._state.tasks if (ts := self._scheduler.tasks.get(key))]
        for ts in known:
            if ts.state == "waiting" and may_be_held(ts):
                self._holds.hold(ts)
        self._holds.requeue(ts for ts in known if ts.state == "queued")

    def _wait(self, ts: TaskState, task: Task[Key] | None, stimulus: str) -> None:
        if task is None or (task.status == "cancelled" and task.machine_id):
            hints = ts.annotations or {}
            self._state.add_task(
                self._workflow_of(stimulus),
                ts.key,
                hints.get("raise_type", ts.prefix.name),
                hints.get("raise_workload"),
                (parent.key for parent in ts.dependencies),
            )
        else:
            self._released.pop(task, None)
            retries = self._retries.pop(ts.key, ts.retries)
            if task.machine_id and retries > ts.retries:
                self._state.fail(task, task.machine_id)
            elif task.status != "pending":
                self._state.reset(task)
        # A task that raised Reschedule wants another worker, and the service would name the same.
        is_rescheduled = stimulus.startswith("reschedule")
        if self.connection.has_control and may_be_held(ts) and not is_rescheduled:
            self._holds.hold(ts)

    def _workflow_of(self, stimulus: str) -> Workflow[Key]:
        current = self._workflow
        if stimulus != self._stimulus:
            self._workflow = Workflow(self._state.now(), next(self._numbers))
        elif current.sealed or len(current.tasks) >= _LARGEST_WORKFLOW:
            self._workflow = Workflow(current.time, current.number)
        self._stimulus = stimulus
        return self._workflow

    def _offer(self, ts: TaskState, task: Task[Key]) -> None:
        negated_priority, *_, order = ts.priority or (0, 0)
        priority = (-1 if negated_priority > 0 else 1) * (as_hint(abs(negated_priority)) or 0.0)
        frees_memory = sum(parent.nbytes for parent in ts.dependencies) >= _LARGE_INPUTS
        offer: bodies.Offer = {"task_id": task.id}
        if priority or frees_memory:
            offer["priority"] = priority + _MEMORY_PRIORITY * frees_memory
        if inputs := self.workers.inputs_of(ts):
            offer["inputs"] = inputs
        allowed = self._holds.allowed_workers(ts)
        if allowed is not None:
            # With none, the service refuses it, and Dask keeps it until a worker fits.
            offer["candidates"] = sorted(map(self.workers.id_of, allowed)) or [NOWHERE]
        self.connection.ready.add(task, offer, priority, order)

    def _start(self, ts: TaskState, task: Task[Key] | None) -> None:
        if self._holds.is_held(ts):
            raise _unsupported_dask(f"ran {ts.key!r} in spite of its restrictions")
        if task and ts.processing_on:
            if ts.retries:
                self._retries[ts.key] = ts.retries
            if not self._holds.is_pinned(ts):
                self._state.queue(task, self.workers.id_of(ts.processing_on))

    def _end(self, ts: TaskState, task: Task[Key], state: str, details: Mapping[str, Any]) -> None:
        self.connection.ready.discard(task)
        if task.status in ("finished", "cancelled"):
            return
        if state in ("released", "forgotten"):
            self._released[task] = None
            return
        self._released.pop(task, None)
        self._retries.pop(ts.key, None)
        worker = self._scheduler.workers.get(details.get("worker", ""))
        if state == "memory" and worker:
            steps = details.get("startstops") or ()
            ran = next(((s["start"], s["stop"]) for s in steps if s["action"] == "compute"), None)
            self._state.finish(task, self.workers.id_of(worker), ran)
        else:
            # An error with no retry is most often the task's own, and no mark against a worker.
            self._state.cancel(task)

    def _cancel(self, task: Task[Key]) -> None:
        self._retries.pop(task.key, None)
        self._state.cancel(task, still_running=task.machine_id is not None)
        if task.machine_id:
            self._still_running[task] = time.time()

    def _free_stopped_tasks(self) -> None:
        """Free the machine of each cancelled task that a heartbeat shows to have stopped."""
        for task, since in list(self._still_running.items()):
            worker = self.workers.get(task.machine_id)
            if worker is None or (
                worker.last_seen > since + _MESSAGE_SECONDS
                and not worker.metrics.get("task_counts", {}).get("cancelled")
            ):
                del self._still_running[task]
                if task.machine_id:
                    self._state.cancel(task)
                    self.connection.wake()


def _unsupported_dask(what: str) -> ConfigurationError:
    return ConfigurationError(
        "unsupported_dask", f"this version of Dask {what}; use one that RaisePlugin is tested with"
    )
