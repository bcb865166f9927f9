"""The answer of a `/dispatch` call that stays open until it has something to return."""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from math import inf

from fastapi import Response
from msgspec import structs
from starlette.types import Receive, Scope, Send

from service.api import views
from service.api.bodies import release_body
from service.api.middleware import stop_timing
from service.api.schemas.answers import DispatchOut
from service.core.errors import NotFoundError
from service.runtime.long_polls import SHORTEST_SLEEP
from service.runtime.quick_callers import has_short_cycle
from service.runtime.scheduler import Scheduler
from service.scheduling.requests import dispatching
from service.scheduling.requests.calls import Call, require_known_cursor
from service.scheduling.requests.timing import standing_clock

# A call looks this often in each `--abandon-after`, which keeps its engine's work alive.
_RENEWALS = 8


class LongPoll(Response):
    """A response that waits before it is sent. By then the route has let go of pool and body."""

    def __init__(
        self, scheduler: Scheduler, name: str, call: Call, answer: DispatchOut, seconds: float
    ) -> None:
        """Start from the call's own, empty answer. The caller still has the pool to itself."""
        super().__init__()
        self._scheduler = scheduler
        self._name = name
        self._call = structs.replace(call, machines=(), workflows=(), tasks=(), events=(), ready=())
        self._answer = answer
        self._deadline = time.monotonic() + seconds
        self._has_news = False
        self._note_state()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stop_timing(scope)
        release_body(scope)
        # The body has been read, so the only message left is the client's going.
        client_gone = asyncio.ensure_future(receive())
        long_polls = self._scheduler.pools.long_polls
        opened = long_polls.open(self._name, self._call.engine, self._call.lookahead)
        with opened as woken, ExitStack() as present:
            client_gone.add_done_callback(lambda _: woken.set())
            try:
                await self._wait(woken, present, lambda: client_gone.done() or long_polls.is_closed)
            finally:
                client_gone.cancel()
                self._note_end()
        answer = Response(self._answer.model_dump_json(), media_type="application/json")
        await answer(scope, receive, send)

    async def _wait(
        self, woken: asyncio.Event, present: ExitStack, must_end: Callable[[], bool]
    ) -> None:
        pools, engine = self._scheduler.pools, self._call.engine
        # If the call ran in a thread, other requests may have come since.
        await pools.ensure_open(self._name)
        journal = pools.get(self._name)
        if journal is not self._journal or journal.state.sequence != self._sequence:
            woken.set()
        while not (self._has_news or must_end()) and time.monotonic() < self._deadline:
            # A pool that has been created or read again has a new record of its engines.
            present.close()
            present.enter_context(self._journal.presence.waiting(engine))
            if await self._sleep(woken) and not must_end():
                await pools.ensure_open(self._name)
                woken.clear()
                if not must_end():
                    is_small = partial(has_short_cycle, lookahead=self._call.lookahead)
                    await pools.run_routine(self._name, (LongPoll, engine), self._poll, is_small)
                    self._scheduler.line_waker.note_poll(self._name, engine, self._has_news)

    async def _sleep(self, woken: asyncio.Event) -> bool:
        """Sleep, and say whether the answer may have changed. If not, the wait is over."""
        left, due = self._deadline - time.monotonic(), self._seconds_until_due()
        with suppress(TimeoutError):
            async with asyncio.timeout(min(left, due)):
                await woken.wait()
        return woken.is_set() or due <= left

    def _seconds_until_due(self) -> float:
        if self._pool.clock == "virtual":
            return inf
        seconds = self._scheduler.settings.abandon_after / _RENEWALS
        if (due := self._answer.ask_again_by) is not None:
            seconds = min(seconds, due - time.time() - self._pool.clock_offsets.service)
        return max(seconds, SHORTEST_SLEEP)

    def _poll(self) -> None:
        scheduler, name = self._scheduler, self._name
        if self._sequence and name not in scheduler.pools:
            raise NotFoundError(
                "unknown_pool",
                f"pool {name!r} was deleted or lost during the wait; POST /sync makes it again",
            )
        with scheduler.transaction(name) as transaction:
            # The store may have come back with less than it had.
            require_known_cursor(transaction.pool, self._call)
            result = dispatching.poll(transaction, scheduler.policy(name), self._call, time.time())
        scheduler.record_decisions(name, result.assignments)
        self._has_news = not result.is_empty
        ignored, self._answer = self._answer.ignored, views.dispatched(result)
        self._answer.ignored = ignored
        self._note_state()

    def _note_state(self) -> None:
        """Remember what the latest answer was worked out from."""
        self._journal = self._scheduler.pools.get(self._name)
        self._pool, self._sequence = self._journal.current(), self._journal.state.sequence

    def _note_end(self) -> None:
        """Count the wait's end as a call. Those behind it must learn when it could fall silent."""
        now = standing_clock(self._pool, time.time()).decision_time(None)
        self._journal.presence.note_call(self._call.engine, now)
        if self._call.engine in self._pool.line.engines:
            waker, own = self._scheduler.line_waker, self._answer.ask_again_by
            # The changes that this call was not woken for may have brought that time forward.
            if not self._has_news and (due := waker.look_again_by(self._name)) is not None:
                self._answer.ask_again_by = due if own is None else min(own, due)
            waker.note_end(self._name, self._pool, self._call.engine)
