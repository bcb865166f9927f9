"""Hands plan requests, one at a time, to a child process, so that the event loop stays free."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

import msgspec
from prometheus_client import CollectorRegistry, Gauge, Histogram

from service.core.errors import UnavailableError
from service.planning.request import PlanRequest
from service.runtime.children import Child
from service.settings import Settings

logger = logging.getLogger(__name__)

# The request being planned, and those that wait.
MAX_PENDING = 4
# A child that takes this much longer than the time limit counts as hung.
GRACE_SECONDS = 20.0
# The first start after an install compiles.
STARTUP_SECONDS = 180.0
_ATTEMPTS = 2


class PlanQueue:
    """The pending plan requests, and the child process, which starts at the first request."""

    def __init__(self, settings: Settings, registry: CollectorRegistry) -> None:
        self.pending = 0
        self._settings = settings
        self._one_at_a_time = asyncio.Lock()
        # One long-lived thread: on Linux the child ends with the thread that started it.
        self._thread = ThreadPoolExecutor(1, "planner")
        self._child_lock = threading.Lock()
        self._child: Child | None = None
        self._compiled_methods: set[str] = set()
        self._is_closed = False
        gauge = Gauge("raise_pending_plans", "Plans being made or waiting.", registry=registry)
        gauge.set_function(lambda: self.pending)
        self._duration = Histogram(
            "raise_plan_duration_seconds",
            "Time to answer POST /plan, the wait in its queue included.",
            buckets=(0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 120),
            registry=registry,
        )

    def refuse_if_full(self) -> None:
        if self.pending >= MAX_PENDING:
            raise UnavailableError(
                "planner_busy", f"{MAX_PENDING} plans are already pending; send this one again"
            )

    async def plan(self, request: PlanRequest, has_left: Callable[[], Awaitable[bool]]) -> bytes:
        """Return the answer as JSON, or nothing if the caller has left during the wait."""
        self.refuse_if_full()
        self.pending += 1
        started = time.perf_counter()
        try:
            async with self._one_at_a_time:
                if await has_left():
                    return b""
                return await asyncio.wrap_future(self._thread.submit(self._ask_child, request))
        finally:
            self.pending -= 1
            self._duration.observe(time.perf_counter() - started)

    def close(self) -> None:
        self._is_closed = True
        self._stop_child()
        self._thread.shutdown()

    def _ask_child(self, request: PlanRequest) -> bytes:
        for _ in range(_ATTEMPTS):
            with self._child_lock:
                if self._is_closed:
                    break
                if self._child is None:
                    self._child = Child("service.runtime.planner_process", self._settings)
                    self._compiled_methods = set()
                child = self._child
            is_compiled = self._compiled_methods.issuperset(request.methods)
            child.send(msgspec.json.encode(request))
            if child.receive(GRACE_SECONDS if is_compiled else STARTUP_SECONDS):
                self._compiled_methods.update(request.methods)
                if answer := child.receive(request.time_limit + GRACE_SECONDS):
                    return answer
            if not self._is_closed:
                logger.warning("the planner died or hung; another will take its place")
            self._stop_child()
        raise UnavailableError(
            "planner_failed", "the planner stopped before it answered; the service's log says why"
        )

    def _stop_child(self) -> None:
        with self._child_lock:
            child, self._child = self._child, None
        if child:
            child.stop()
