"""Decides when a pool needs a new forecast of its finishes, and has a child process make it.

The child reads the pool from the store, so a forecast takes nothing from the event loop and cannot
change the pool.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple
from weakref import WeakKeyDictionary

import msgspec

from service.core.finishes import Finishes, terms_of
from service.core.workflow import Workflow
from service.logs import about
from service.models.served import ServedModels
from service.runtime.children import Child
from service.runtime.forecast_messages import Done, Failed, ForecastRequest, Part, Reply
from service.settings import Settings
from service.storage.journaled_pool import JournaledPool

logger = logging.getLogger(__name__)

# A pool with more unfinished tasks is not simulated.
MAX_TASKS = 250_000
# By default, how long a read waits: if it has no usable forecast, and if it has a recent one.
_LONG_WAIT, _SHORT_WAIT = 5.0, 0.5
_RECENT_SECONDS = 30.0
# On a wall clock, a forecast of an unchanged pool holds for this long.
_CURRENT_SECONDS = 5.0
# Unread deadlines are checked this often, and with at most this share of a core.
_DEADLINE_SECONDS, _DEADLINE_SHARE = 10.0, 0.1
# More requests could fill the pipe to a child that has stopped, and so block the event loop.
_POOLS_AT_ONCE = 8
# A child that says nothing for this long is idle or hung, and is ended.
_SILENT_SECONDS = 300.0
_RETRY_SECONDS = 10.0
# Until a pool's own have been timed: for each unfinished task, the seconds to the first result.
_FIRST_SECONDS_PER_TASK = 0.001


class PoolForecast(NamedTuple):
    finishes: Finishes
    # The journal entry and the pool's time that it starts from.
    sequence: int
    as_of: float
    # By this server's monotonic clock.
    asked_at: float

    def covers(self, workflow: Workflow) -> bool:
        finish = self.finishes.get(workflow.id)
        return finish is not None and finish.terms == terms_of(workflow)

    def is_current(self, journal: JournaledPool) -> bool:
        is_fresh = time.monotonic() - self.asked_at < _CURRENT_SECONDS
        is_same = self.sequence == journal.state.sequence
        return is_same and (is_fresh or journal.current().clock == "virtual")


NO_FORECAST = PoolForecast({}, -1, 0.0, -inf)


@dataclass
class _PoolState:
    latest: PoolForecast = NO_FORECAST
    # Of the latest request: when it was made and when it ended, and the pool's unfinished tasks.
    asked_at: float = -inf
    ended_at: float = -inf
    tasks: int = 0
    has_failed: bool = False
    # To the first result, and to the final one.
    seconds_per_task: dict[bool, float] = field(
        default_factory=lambda: dict.fromkeys((False, True), _FIRST_SECONDS_PER_TASK)
    )
    next_deadline_check: float = 0.0

    def has_rested(self, share: float) -> bool:
        """Say whether a new forecast would keep the pool within that share of a core."""
        took = self.ended_at - self.asked_at if self.ended_at > self.asked_at else 0.0
        return time.monotonic() >= self.ended_at + took * (1 / share - 1)


class Forecaster:
    """Keeps each pool's latest forecast. Only the event loop's thread may call it."""

    def __init__(self, settings: Settings, models: ServedModels | None) -> None:
        self._settings = settings
        self._models = models
        self._states: WeakKeyDictionary[JournaledPool, _PoolState] = WeakKeyDictionary()
        self._pending: dict[str, _PoolState] = {}
        self._child: Child | None = None
        self._news = asyncio.Event()
        self.outcomes = {"made": 0, "failed": 0}

    def latest(self, journal: JournaledPool) -> PoolForecast:
        return state.latest if (state := self._states.get(journal)) else NO_FORECAST

    async def refresh(
        self, journal: JournaledPool, wanted: Iterable[Workflow], wait: float | None
    ) -> None:
        """Start a forecast if the latest is out of date, and wait up to `wait` seconds for it.

        By default it waits only if the forecast should come soon, and longer if the latest is old
        or lacks one of the `wanted` workflows. The pool may have changed by the time it returns.
        """
        if not self._can_forecast(journal) or self.latest(journal).is_current(journal):
            return
        state = self._states.setdefault(journal, _PoolState())
        started, sequence, wanted = time.monotonic(), journal.state.sequence, list(wanted)
        takes_first_result = False
        if wait is None:
            is_recent = started - state.latest.asked_at < _RECENT_SECONDS
            is_covered = all(map(state.latest.covers, wanted))
            wait = _SHORT_WAIT if is_recent and is_covered else _LONG_WAIT
            tasks = journal.current().unfinished_tasks
            if tasks * state.seconds_per_task[True] > wait:
                takes_first_result = not is_covered
                is_soon = takes_first_result and tasks * state.seconds_per_task[False] <= wait
                wait = wait if is_soon else 0.0
        request = self._request_for(journal)
        if wait or state.has_rested(share=0.5):
            self._ask(request, state, journal.current().unfinished_tasks)
        with suppress(TimeoutError):
            async with asyncio.timeout(wait):
                while self._pending and not state.has_failed:
                    await self._news.wait()
                    if state.latest.sequence >= sequence and state.ended_at > started:
                        return
                    if takes_first_result and all(map(state.latest.covers, wanted)):
                        return
                    self._ask(request, state, state.tasks)

    def poll(self, journals: Iterable[JournaledPool]) -> None:
        """Forecast the pools that have a deadline ahead, since an alert needs no reader."""
        now = time.monotonic()
        for journal in filter(self._can_forecast, journals):
            state, pool = self._states.setdefault(journal, _PoolState()), journal.current()
            if now >= state.next_deadline_check and state.has_rested(_DEADLINE_SHARE):
                state.next_deadline_check = now + _DEADLINE_SECONDS
                has_deadline = any(each.deadline is not None for each in pool.running.values())
                if has_deadline and not state.latest.is_current(journal):
                    self._ask(self._request_for(journal), state, pool.unfinished_tasks)

    def stop(self) -> None:
        child, self._child = self._child, None
        if child:
            child.stop()

    def _can_forecast(self, journal: JournaledPool) -> bool:
        pool = journal.current()
        is_on = not self._settings.no_forecasts
        return is_on and bool(pool.running) and pool.unfinished_tasks <= MAX_TASKS

    def _request_for(self, journal: JournaledPool) -> ForecastRequest:
        served = self._models.loaded(journal.name) if self._models else None
        model = (served.model.version, served.overruled) if served else (None, frozenset())
        return ForecastRequest(journal.name, journal.time_to_show(), *model)

    def _ask(self, request: ForecastRequest, state: _PoolState, tasks: int) -> None:
        now = time.monotonic()
        if request.pool in self._pending or len(self._pending) >= _POOLS_AT_ONCE:
            return
        if state.has_failed and now < state.ended_at + _RETRY_SECONDS:
            return
        state.asked_at, state.tasks, state.has_failed = now, tasks, False
        self._pending[request.pool] = state
        if self._child is None:
            try:
                self._child = Child("service.runtime.forecast_process", self._settings)
            except OSError as error:
                logger.warning("no forecasts: %s", error, extra=about("forecast_failed"))
                self._end(request.pool, has_failed=True)
                return
            arguments = self._child, asyncio.get_running_loop()
            threading.Thread(target=self._read, args=arguments, daemon=True).start()
        self._child.send(msgspec.json.encode(request))

    def _read(self, child: Child, loop: asyncio.AbstractEventLoop) -> None:
        """In a thread, gather the child's replies and pass them to the event loop."""
        decoder: msgspec.json.Decoder[Reply] = msgspec.json.Decoder(Reply)
        gathered: dict[str, Finishes] = {}
        with suppress(RuntimeError):  # The event loop has closed.
            while line := child.receive(_SILENT_SECONDS):
                match reply := decoder.decode(line):
                    case Part():
                        gathered.setdefault(reply.pool, {}).update(reply.finishes)
                    case Done() | Failed():
                        loop.call_soon_threadsafe(self._take, reply, gathered.pop(reply.pool, {}))
            loop.call_soon_threadsafe(self._note_child_ended, child)

    def _take(self, reply: Done | Failed, finishes: Finishes) -> None:
        if isinstance(reply, Failed):
            self._end(reply.pool, has_failed=True)
            return
        state = self._pending[reply.pool]
        seconds = (time.monotonic() - state.asked_at) / max(state.tasks, 100)
        if state.latest.asked_at > -inf:  # The first forecast includes reading the whole pool.
            state.seconds_per_task[reply.is_final] = seconds
            state.seconds_per_task[False] = min(state.seconds_per_task.values())
        if reply.is_final:
            state.latest = PoolForecast(finishes, reply.sequence, reply.as_of, state.asked_at)
            self._end(reply.pool, has_failed=False)
            return
        # A first result only fills gaps, or each range would change back and forth.
        known = state.latest.finishes
        kept = {
            id: old
            for id, new in finishes.items()
            if (old := known.get(id, new)).terms == new.terms
        }
        state.latest = state.latest._replace(finishes=finishes | kept, as_of=reply.as_of)
        self._announce()

    def _note_child_ended(self, child: Child) -> None:
        if self._child is child:
            self.stop()
            if self._pending:
                extra = about("forecast_failed")
                logger.warning("the forecast process died or hung; another will start", extra=extra)
            for name in list(self._pending):
                self._end(name, has_failed=True)

    def _end(self, name: str, has_failed: bool) -> None:
        state = self._pending.pop(name)
        state.ended_at, state.has_failed = time.monotonic(), has_failed
        self.outcomes["failed" if has_failed else "made"] += 1
        self._announce()

    def _announce(self) -> None:
        news, self._news = self._news, asyncio.Event()
        news.set()
