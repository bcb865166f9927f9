"""Holding a Dask task back, and pinning it to a worker.

Dask has no placement callback. A task that is restricted to a worker which does not exist stops in
`no-worker` once it is ready, and goes on when it is restricted to a real one.
"""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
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
_BARRIER = "shuffle-barrier-"


def require_a_known_dask(scheduler: Scheduler) -> None:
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


def may_be_held(ts: TaskState) -> bool:
    """Only Dask counts resources, keeps actors and weighs a mere preference for some workers.

    A shuffle sets restrictions of its own.
    """
    return not (
        ts.actor
        or ts.resource_restrictions
        or (ts.loose_restrictions and (ts.worker_restrictions or ts.host_restrictions))
        or any(str(each.key).startswith(_BARRIER) for each in (ts, *ts.dependencies))
    )


class _Restrictions(NamedTuple):
    workers: set[str] | None
    hosts: set[str] | None
    are_loose: bool

    @classmethod
    def of(cls, ts: TaskState) -> "_Restrictions":
        return cls(ts.worker_restrictions, ts.host_restrictions, ts.loose_restrictions)

    def put_on(self, ts: TaskState) -> None:
        ts.worker_restrictions, ts.host_restrictions, ts.loose_restrictions = self


class Holds:
    """Remembers the user's own restrictions, and puts them back."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._own: dict[TaskState, _Restrictions] = {}
        # When each pinned task is so late that an idle worker may steal it.
        self._pinned_until: dict[TaskState, float] = {}
        self._pins = count()

    def is_held(self, ts: TaskState) -> bool:
        return ts in self._own and ts not in self._pinned_until

    def is_pinned(self, ts: TaskState) -> bool:
        return ts in self._pinned_until

    def hold(self, ts: TaskState) -> None:
        self.let_go(ts)
        self._own[ts] = _Restrictions.of(ts)
        _Restrictions({NOWHERE}, None, False).put_on(ts)

    def let_go(self, ts: TaskState) -> None:
        self._pinned_until.pop(ts, None)
        if own := self._own.pop(ts, None):
            own.put_on(ts)

    def allowed_workers(self, ts: TaskState) -> set[WorkerState] | None:
        """For a held task, by the user's restrictions and its inputs' size. None is any."""
        with self._own_restrictions(ts):
            valid = self._scheduler.valid_workers(ts)
        size = sum(parent.nbytes for parent in ts.dependencies)
        if size < _SMALLEST_MEMORY:
            return valid
        # Dask fails a task at once on a worker that cannot hold its inputs.
        workers = self._scheduler.running if valid is None else valid
        roomy = {worker for worker in workers if not 0 < (worker.memory_limit or 0) < size}
        return valid if roomy == workers else roomy

    def pin(self, ts: TaskState, worker: WorkerState, until: float) -> None:
        """Strictly, because work stealing undoes a loose restriction."""
        self._pinned_until[ts], ts.worker_restrictions = until, {worker.address}
        # A worker goes by priority, and the service counts on first in, first out.
        priority = ts.priority
        ts.priority = (priority[0] if priority else 0, self._scheduler.generation, next(self._pins))
        try:
            self._move({ts.key: "processing"})
        finally:
            ts.priority = priority

    def hand_back(self, ts: TaskState) -> None:
        self.let_go(ts)
        if ts.state == "no-worker":
            self._move({ts.key: "processing"})

    def unpin_the_stuck(self) -> None:
        now, running = time.time(), self._scheduler.running
        for ts, until in list(self._pinned_until.items()):
            if now > until or ts.processing_on not in running:
                self.let_go(ts)

    def let_go_of_all(self) -> None:
        ready = [ts for ts in self._own if ts.state == "no-worker"]
        for ts in list(self._own):
            self.let_go(ts)
        self.start_over(ready)

    def start_over(self, ready: Iterable[TaskState]) -> None:
        """By way of `waiting`, since Dask decides only there which tasks to queue."""
        last_first = sorted(ready, key=lambda ts: ts.priority or (), reverse=True)
        self._move(dict.fromkeys((ts.key for ts in last_first), "waiting"))

    def put_off_timeouts(self) -> None:
        """Dask can be set to fail tasks that stay in `no-worker`. Ours do have workers."""
        unrunnable = self._scheduler.unrunnable
        if self._scheduler.no_workers_timeout and self._scheduler.running:
            now = monotonic()
            for ts in [ts for ts in unrunnable if ts in self._own]:
                del unrunnable[ts]  # Dask counts on their being in order of time.
                unrunnable[ts] = now

    def _move(self, steps: dict[Key, TaskStateState]) -> None:
        self._scheduler.transitions(steps, f"raise-{time.time()}")

    @contextmanager
    def _own_restrictions(self, ts: TaskState) -> Iterator[None]:
        ours = _Restrictions.of(ts)
        self._own[ts].put_on(ts)
        try:
            yield
        finally:
            ours.put_on(ts)
