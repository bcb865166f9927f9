"""Hands plan requests, one at a time, to a child process, so that the event loop stays free."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec

from service.core.errors import UnavailableError
from service.planning.request import PlanRequest
from service.runtime import planner_process as worker
from service.runtime.children import start_module

logger = logging.getLogger(__name__)

# The one being planned, and those that wait.
MAX_PENDING = 4
# A child that takes this much longer than the time limit counts as hung.
GRACE_SECONDS = 20.0
# The first start after an install compiles.
STARTUP_SECONDS = 180.0
_ATTEMPTS = 2


class _Child:
    """It ends when its standard input does, so it cannot outlive the server."""

    def __init__(self) -> None:
        self._process = start_module(worker.__name__)
        assert self._process.stdin
        assert self._process.stdout
        self._requests, self._answers = self._process.stdin, self._process.stdout
        self._prepared: set[str] = set()

    def plan(self, request: PlanRequest) -> bytes | None:
        """None if the child has died or hung. It is then of no more use."""
        is_prepared = self._prepared.issuperset(request.methods)
        line = msgspec.json.encode(request) + b"\n"
        if self._exchange(line, GRACE_SECONDS if is_prepared else STARTUP_SECONDS):
            self._prepared.update(request.methods)
            if answer := self._exchange(b"", request.time_limit + GRACE_SECONDS):
                return answer
        return None

    def _exchange(self, line: bytes, seconds: float) -> bytes | None:
        watchdog = threading.Timer(seconds, self._process.kill)
        watchdog.daemon = True
        watchdog.start()
        try:
            self._requests.write(line)
            self._requests.flush()
            reply = self._answers.readline()
        except (OSError, ValueError):  # ValueError: the pipe was closed by `stop`.
            return None
        finally:
            watchdog.cancel()
        return reply if reply.endswith(b"\n") else None

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            self._requests.close()
        self._answers.close()


class PlanQueue:
    """The child starts at the first request."""

    def __init__(self) -> None:
        self.pending = 0
        self._turn = asyncio.Lock()
        # One thread, which lasts: on Linux the child ends with the thread that started it.
        self._thread = ThreadPoolExecutor(1, "planner")
        self._starting = threading.Lock()
        self._child: _Child | None = None
        self._closed = False

    def refuse_if_full(self) -> None:
        if self.pending >= MAX_PENDING:
            raise UnavailableError(
                "planner_busy", f"{MAX_PENDING} plans are already pending; send this one again"
            )

    async def plan(
        self, request: PlanRequest, is_abandoned: Callable[[], Awaitable[bool]]
    ) -> bytes:
        """The answer as JSON. It is empty if the caller left while it waited."""
        self.refuse_if_full()
        self.pending += 1
        try:
            async with self._turn:
                if await is_abandoned():
                    return b""
                return await asyncio.wrap_future(self._thread.submit(self._ask, request))
        finally:
            self.pending -= 1

    def close(self) -> None:
        self._closed = True
        self._stop_child()
        self._thread.shutdown()

    def _ask(self, request: PlanRequest) -> bytes:
        for _ in range(_ATTEMPTS):
            with self._starting:
                if self._closed:
                    break
                child = self._child = self._child or _Child()
            if answer := child.plan(request):
                return answer
            if not self._closed:
                logger.warning("the planner died or hung; another will take its place")
            self._stop_child()
        raise UnavailableError(
            "planner_failed", "the planner stopped before it answered; the service's log says why"
        )

    def _stop_child(self) -> None:
        with self._starting:
            child, self._child = self._child, None
        if child:
            child.stop()
