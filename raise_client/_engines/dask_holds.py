"""Holds a Dask task back, and pins it to a worker.

Dask has no placement callback. A task that is restricted to a worker which does not exist stops in
`no-worker` once it is ready, and goes on when it is restricted to a real one.
"""

import logging
import time
from collections.abc import Iterable
from importlib import metadata
from itertools import count
from typing import NamedTuple

from dask.typing import Key
from distributed.metrics import monotonic
from distributed.scheduler import Scheduler, TaskState, TaskStateState, WorkerState

from raise_client import ConfigurationError

logger = logging.getLogger("raise_client")

OLDEST_TESTED, NEWEST_TESTED = (2025, 1), (2026, 11)

NOWHERE = "raise://nowhere"

_NEEDED = ("transitions", "valid_workers", "unrunnable", "running", "generation", "bandwidth")
_NEEDED_STEPS = {("waiting", "no-worker"), ("no-worker", "processing"), ("no-worker", "released")}
_SMALLEST_MEMORY = 2**24
BARRIER = "shuffle-barrier-"


def require_supported_dask(scheduler: Scheduler) -> None:
    version = metadata.version("distributed")
    tested = "{}.{} to {}.{}".format(*OLDEST_TESTED, *NEWEST_TESTED)
    year_and_month = tuple(int(part) for part in version.split(".")[:2] if part.isdecimal())
    missing = [name for name in _NEEDED if not hasattr(scheduler, name)]
    missing += map(str, _NEEDED_STEPS.difference(getattr(scheduler, "_TRANSITIONS_TABLE", ())))
    if missing or year_and_month < OLDEST_TESTED:
        lacks = f", whose scheduler lacks {', '.join(missing)}" if missing else ""
        raise ConfigurationError(
            "unsupported_dask",
            f"RaisePlugin cannot work with distributed {version}{lacks}; use {tested}",
        )
    if year_and_month > NEWEST_TESTED:
        logger.warning("RaisePlugin is tested with distributed %s, not %s", tested, version)


def unsupported_dask(what: str) -> ConfigurationError:
    return ConfigurationError(
        "unsupported_dask", f"this version of Dask {what}; use one that RaisePlugin is tested with"
    )


def may_be_held(ts: TaskState) -> bool:
    """Return whether the service may place this task.

    Only Dask knows about actors and loose restrictions, and a shuffle sets its own.
    """
    return not (
        ts.actor
        or (ts.loose_restrictions and (ts.worker_restrictions or ts.host_restrictions))
        or any(str(each.key).startswith(BARRIER) for each in (ts, *ts.dependencies))
    )


def _has_large_inputs(ts: TaskState) -> bool:
    return sum(parent.nbytes for parent in ts.dependencies) >= _SMALLEST_MEMORY


class _Restrictions(NamedTuple):
    workers: set[str] | None
    hosts: set[str] | None
    are_loose: bool

    @classmethod
    def of(cls, ts: TaskState) -> "_Restrictions":
        return cls(ts.worker_restrictions, ts.host_restrictions, ts.loose_restrictions)

    def apply_to(self, ts: TaskState) -> None:
        ts.worker_restrictions, ts.host_restrictions, ts.loose_restrictions = self


class Holds:
    """Holds and pins tasks by replacing their restrictions, and later restores the user's own."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._own: dict[TaskState, _Restrictions] = {}
        # When each pinned task is so late that an idle worker may steal it.
        self._pinned_until: dict[TaskState, float] = {}
        self._pins = count()

    def is_held(self, ts: TaskState) -> bool:
        return ts in self._own and ts not in self._pinned_until

    def restricted(self) -> list[TaskState]:
        """Return the held tasks that are ready, and that only some workers may have."""
        return [
            ts
            for ts, own in self._own.items()
            if ts.state == "no-worker"
            if own.workers or own.hosts or ts.resource_restrictions or _has_large_inputs(ts)
        ]

    def hold(self, ts: TaskState) -> None:
        self.release(ts)
        self._own[ts] = _Restrictions.of(ts)
        _Restrictions({NOWHERE}, None, False).apply_to(ts)

    def release(self, ts: TaskState) -> None:
        self._pinned_until.pop(ts, None)
        if own := self._own.pop(ts, None):
            own.apply_to(ts)

    def allowed_workers(self, ts: TaskState, by_resources: bool = True) -> set[WorkerState] | None:
        """Return the workers that a held task's restrictions and inputs allow, or None for any."""
        ours, resources = _Restrictions.of(ts), ts.resource_restrictions
        self._own[ts].apply_to(ts)
        ts.resource_restrictions = resources if by_resources else None
        try:
            valid = self._scheduler.valid_workers(ts)
        finally:
            ours.apply_to(ts)
            ts.resource_restrictions = resources
        if not _has_large_inputs(ts):
            return valid
        size = sum(parent.nbytes for parent in ts.dependencies)
        # Dask fails a task at once on a worker that cannot hold its inputs.
        workers = self._scheduler.running if valid is None else valid
        roomy = {worker for worker in workers if not 0 < (worker.memory_limit or 0) < size}
        return valid if roomy == workers else roomy

    def pin(self, ts: TaskState, worker: WorkerState, until: float) -> None:
        """Send a task to a worker, by a strict restriction: work stealing undoes a loose one."""
        self._pinned_until[ts], ts.worker_restrictions = until, {worker.address}
        # A worker goes by priority, and the service counts on first in, first out.
        priority = ts.priority
        ts.priority = (priority[0] if priority else 0, self._scheduler.generation, next(self._pins))
        try:
            self._move({ts.key: "processing"})
        finally:
            ts.priority = priority

    def hand_back(self, ts: TaskState) -> None:
        self.release(ts)
        if ts.state == "no-worker":
            self._move({ts.key: "processing"})

    def unpin_overdue(self) -> None:
        now, running = time.time(), self._scheduler.running
        for ts, until in list(self._pinned_until.items()):
            if now > until or ts.processing_on not in running:
                self.release(ts)

    def give_back(self, tasks: Iterable[TaskState]) -> None:
        """Let Dask queue and place those of the tasks that are held or pinned."""
        ours = [ts for ts in tasks if ts in self._own]
        for ts in ours:
            self.release(ts)
        self.requeue(ts for ts in ours if ts.state == "no-worker")

    def release_all(self) -> None:
        self.give_back(self._own)

    def requeue(self, ready: Iterable[TaskState]) -> None:
        """Move ready tasks back to `waiting`, the only state in which Dask decides to queue."""
        last_first = sorted(ready, key=lambda ts: ts.priority or (), reverse=True)
        self._move(dict.fromkeys((ts.key for ts in last_first), "waiting"))

    def postpone_timeouts(self) -> None:
        """Keep Dask's `no-workers-timeout` from failing the tasks that are only being held."""
        unrunnable = self._scheduler.unrunnable
        if self._scheduler.no_workers_timeout and self._scheduler.running:
            now = monotonic()
            for ts in [ts for ts in unrunnable if ts in self._own]:
                del unrunnable[ts]  # Dask counts on their being in order of time.
                unrunnable[ts] = now

    def _move(self, steps: dict[Key, TaskStateState]) -> None:
        if steps:
            self._scheduler.transitions(steps, f"raise-{time.time()}")
