"""Reports the transitions of the Dask tasks that the service follows, and offers the ready ones."""

import time
from collections.abc import Mapping
from typing import Any

from dask.typing import Key
from distributed.scheduler import Scheduler, TaskState

from raise_client._engines.dask_graphs import LARGE_RESULT, Graph
from raise_client._engines.dask_holds import Holds, unsupported_dask
from raise_client._engines.dask_workers import Workers, resources_of
from raise_client.adapters import Session, Task, Workflow

# Where results are large, a task that uses results goes ahead of those that would only make more.
_MEMORY_PRIORITY = 0.5
# For a worker to hear of a cancellation before its heartbeat counts.
_MESSAGE_SECONDS = 0.1


class TaskReports:
    def __init__(
        self, scheduler: Scheduler, session: Session[Key], workers: Workers, holds: Holds
    ) -> None:
        self._scheduler = scheduler
        self._session = session
        self._workers = workers
        self._holds = holds
        # Each placed task's retries, which go down when it fails.
        self._retries: dict[Key, int] = {}
        # Held tasks that have become ready since the last `flush`.
        self._ready: dict[TaskState, None] = {}
        # Cancelled tasks that may still be running, and since when.
        self._still_running: dict[Task[Key], float] = {}

    def add(self, workflow: Workflow[Key], tasks: Mapping[Key, TaskState]) -> None:
        """Describe a graph's unfinished tasks, and report those that are on workers already."""
        for ts in sorted(tasks.values(), key=dask_order):
            hints = ts.annotations or {}
            self._session.add_task(
                workflow,
                ts.key,
                parents=[parent.key for parent in ts.dependencies],
                type=hints.get("raise_type") or ts.prefix.name,
                workload=hints.get("raise_workload"),
                resources=resources_of(ts),
            )
        for ts in tasks.values():
            self._report_placing(ts, workflow.tasks[ts.key])

    def follow(self, ts: TaskState, task: Task[Key], details: Mapping[str, Any]) -> None:
        """Report a task's new state. A released task may run after all, and is not reported."""
        if ts.state == "waiting":
            retries = self._retries.pop(ts.key, ts.retries)
            if task.machine_id and retries > ts.retries:
                self._session.failed(task)
            else:
                self._session.reset(task)
        elif ts.state == "no-worker":
            self._ready[ts] = None
        elif ts.state == "processing":
            if self._holds.is_held(ts):
                raise unsupported_dask(f"ran {ts.key!r} in spite of its restrictions")
            self._report_placing(ts, task)
        elif ts.state in ("memory", "erred"):
            self._retries.pop(ts.key, None)
            worker = self._scheduler.workers.get(details.get("worker", ""))
            if ts.state == "memory" and worker:
                start, seconds = timing_of(details) or (None, None)
                machine_id = self._workers.id_of(worker)
                self._session.finished(task, machine_id, started_at=start, run_time=seconds)
            else:
                # An error with no retry is most often the task's own, and no mark against a worker.
                self._session.cancelled(task)

    def cancel(self, task: Task[Key]) -> None:
        self._retries.pop(task.key, None)
        self._session.cancelled(task, still_running=True)
        if task.machine_id:
            self._still_running.setdefault(task, time.time())

    def offer_again(self, ts: TaskState) -> None:
        self._ready[ts] = None

    def flush(self, graphs: Mapping[Key, Graph]) -> None:
        """Offer the tasks that have become ready. The order of offers breaks the service's ties."""
        ready, self._ready = self._ready, {}
        for ts in sorted(ready, key=dask_order):
            task = self._session.tasks.get(ts.key)
            if task and ts.state == "no-worker" and self._holds.is_held(ts):
                self._offer(ts, task, graphs[ts.key])

    def free_threads(self) -> None:
        """Report the tasks that have given up their threads without a transition."""
        for worker in self._scheduler.workers.values():
            for ts in worker.long_running:
                # It has seceded, and its thread is free for the tasks that it waits for.
                if (seceded := self._session.tasks.get(ts.key)) and not seceded.has_ended:
                    self._session.skipped(seceded)
        for task, since in list(self._still_running.items()):
            holder = self._workers.get(task.machine_id)
            if holder is None or (
                holder.last_seen > since + _MESSAGE_SECONDS
                and not holder.metrics.get("task_counts", {}).get("cancelled")
            ):
                del self._still_running[task]
                if task.has_ended:
                    self._session.cancelled(task)

    def _offer(self, ts: TaskState, task: Task[Key], graph: Graph) -> None:
        # The service knows the workers' resources, so those need no list of candidates.
        is_described = resources_of(ts) == (ts.resource_restrictions or {})
        allowed = self._holds.allowed_workers(ts, by_resources=not is_described)
        if allowed is not None and not allowed:
            # Dask keeps it until a worker fits.
            self._session.reset(task)
            self._holds.hand_back(ts)
            return
        frees_memory = bool(ts.dependencies) and (
            graph.has_large_results or sum(each.nbytes for each in ts.dependencies) >= LARGE_RESULT
        )
        self._session.offer(
            task,
            priority=_MEMORY_PRIORITY * frees_memory - (ts.priority[0] if ts.priority else 0),
            inputs=self._workers.inputs_of(ts),
            candidates=sorted(map(self._workers.id_of, allowed or ())),
        )

    def _report_placing(self, ts: TaskState, task: Task[Key]) -> None:
        if ts.processing_on:
            if ts.retries:
                self._retries[ts.key] = ts.retries
            self._session.placed(task, self._workers.id_of(ts.processing_on))


def dask_order(ts: TaskState) -> tuple[float, ...]:
    return ts.priority or ()


def timing_of(details: Mapping[str, Any]) -> tuple[float, float] | None:
    """Return when a finished task began to compute, and for how many seconds it did."""
    for step in details.get("startstops") or ():
        if step["action"] == "compute":
            return step["start"], step["stop"] - step["start"]
    return None
