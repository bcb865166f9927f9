"""Decides when a pool needs a new forecast of its finishes, and keeps the latest.

A child process reads the pool from the store and simulates it, so a forecast takes nothing from the
event loop and cannot change the pool.
"""

import asyncio
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

from service.core.finishes import Finishes, terms_of
from service.core.pool import Pool
from service.core.workflow import Workflow
from service.models.served import ServedModels
from service.runtime.forecast_child import ForecastChild
from service.runtime.forecast_messages import Done, Failed, ForecastRequest
from service.scheduling.stalls import Stalls
from service.settings import Settings
from service.storage.journaled_pool import JournaledPool

# The seconds for which a read waits for a new forecast.
Wait = float | Literal["auto"]

# A pool with more unfinished tasks is not simulated.
MAX_TASKS = 250_000
# With "auto", how long a read waits: if the latest forecast will not do for it, and if it will.
_LONG_WAIT, _SHORT_WAIT = 5.0, 0.5
_RECENT_SECONDS = 30.0
# On a wall clock, a forecast of an unchanged pool holds for this long.
_CURRENT_SECONDS = 5.0
# The share of the time for which a pool is simulated, for readers who do not wait.
_READERS_SHARE = 0.5
# Unread deadlines are checked this often, and for at most this share of the time.
_DEADLINE_SECONDS, _DEADLINE_SHARE = 10.0, 0.1
# This bounds the child's memory.
_POOLS_AT_ONCE = 8
_RETRY_SECONDS = 10.0
# Until a pool's own forecasts have been timed.
_SECONDS_PER_TASK = 0.001
# A smaller pool's time is mostly overhead, and says little of the time for each task.
_FEWEST_TASKS_TIMED = 100


def _setup_of(pool: Pool) -> object:
    """Return what operators change, and every workflow's forecast rests on."""
    return [each.spec for each in pool.fleet.machines if each.takes_work], pool.owners.weights


class PoolForecast(NamedTuple):
    finishes: Finishes
    # The journal entry and the pool's time that it starts from.
    sequence: int
    as_of: float
    setup: object
    # By this server's monotonic clock.
    asked_at: float
    is_final: bool = True

    def is_current(self, journal: JournaledPool) -> bool:
        is_fresh = time.monotonic() - self.asked_at < _CURRENT_SECONDS
        is_same = self.is_final and self.sequence == journal.state.sequence
        return is_same and (is_fresh or journal.current().clock == "virtual")

    def has_setup_of(self, pool: Pool) -> bool:
        return self.setup == _setup_of(pool)

    def will_do_for(self, pool: Pool, wanted: Sequence[Workflow]) -> bool:
        """Say whether it is recent, and only the progress of tasks has changed since."""
        finishes = self.finishes
        return (
            time.monotonic() - self.asked_at < _RECENT_SECONDS
            and self.has_setup_of(pool)
            and all(w.id in finishes and finishes[w.id].terms == terms_of(w) for w in wanted)
        )


NO_FORECAST = PoolForecast({}, -1, 0.0, None, -inf)


class _Question(NamedTuple):
    """A request, and what the server keeps of the pool as it was then."""

    request: ForecastRequest
    tasks: int
    setup: object


@dataclass
class _PoolState:
    latest: PoolForecast = NO_FORECAST
    # The newest reader's. Its answer serves all the readers who wait.
    next_question: _Question | None = None
    # Of the latest request: when it was made and when it ended, and the pool as it was then.
    asked_at: float = -inf
    ended_at: float = -inf
    tasks: int = 0
    setup: object = None
    has_failed: bool = False
    # Whether a reader needs its first result, whose ranges are rougher than the final one's.
    takes_first_result: bool = False
    # For each unfinished task, the seconds to those two results.
    first_pace: float = _SECONDS_PER_TASK
    final_pace: float = _SECONDS_PER_TASK
    next_deadline_check: float = 0.0

    def has_rested(self, share: float) -> bool:
        """Say whether a new forecast would keep the pool within that share of the time."""
        took = self.ended_at - self.asked_at if self.ended_at > self.asked_at else 0.0
        return time.monotonic() >= self.ended_at + took * (1 / share - 1)

    def automatic_wait(self, tasks: int, will_do: bool) -> tuple[float, bool]:
        """Return how long a read should wait, and whether that is for the final result."""
        limit = _SHORT_WAIT if will_do else _LONG_WAIT
        if tasks * self.final_pace <= limit:
            return limit, True
        return (limit if not will_do and tasks * self.first_pace <= limit else 0.0), False


class Forecaster:
    """Only the event loop's thread may call it, but for `latest`."""

    def __init__(self, settings: Settings, models: ServedModels | None) -> None:
        self._is_on = not settings.no_forecasts
        self._models = models
        self._states: WeakKeyDictionary[JournaledPool, _PoolState] = WeakKeyDictionary()
        self._pending: dict[str, _PoolState] = {}
        self._child = ForecastChild(settings, self._take)
        self._news = asyncio.Event()
        self.outcomes = {"made": 0, "failed": 0}
        self.stop = self._child.stop

    def latest(self, journal: JournaledPool) -> PoolForecast:
        state = self._states.get(journal)
        return state.latest if state and self._can_forecast(journal) else NO_FORECAST

    async def refresh(self, journal: JournaledPool, wanted: Iterable[Workflow], wait: Wait) -> None:
        """Start a forecast if the latest is out of date, and wait up to `wait` seconds for it.

        With "auto" it waits only for one that should come soon, and longer if the latest will not
        do for the `wanted` workflows. The pool may have changed by the time it returns.
        """
        if not self._can_forecast(journal) or self.latest(journal).is_current(journal):
            return
        state, pool = self._states.setdefault(journal, _PoolState()), journal.current()
        will_do = state.latest.will_do_for(pool, list(wanted))
        state.takes_first_result |= not will_do
        seconds, needs_final = (
            state.automatic_wait(pool.unfinished_tasks, will_do) if wait == "auto" else (wait, True)
        )
        if not (
            seconds or (state.has_rested(_READERS_SHARE) and journal.name not in self._pending)
        ):
            return
        # The pool must not be read after an `await`, so this question serves for a later turn too.
        sequence, started = journal.state.sequence, time.monotonic()
        state.next_question = self._question_for(journal)
        self._ask(state, state.next_question)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._pending and not state.has_failed:
                    await self._news.wait()
                    has_ended = state.latest.is_final and state.ended_at > started
                    if state.latest.sequence >= sequence and (has_ended or not needs_final):
                        return
                    self._ask(state, state.next_question)

    def poll(self, journals: Iterable[JournaledPool]) -> None:
        """Forecast the pools that have a deadline, since an alert needs no reader."""
        now = time.monotonic()
        for journal in filter(self._can_forecast, journals):
            state, pool = self._states.setdefault(journal, _PoolState()), journal.current()
            if now >= state.next_deadline_check and state.has_rested(_DEADLINE_SHARE):
                state.next_deadline_check = now + _DEADLINE_SECONDS
                has_deadline = any(each.deadline is not None for each in pool.running.values())
                if has_deadline and not state.latest.is_current(journal):
                    self._ask(state, self._question_for(journal))

    def _can_forecast(self, journal: JournaledPool) -> bool:
        pool = journal.current()
        return self._is_on and bool(pool.running) and pool.unfinished_tasks <= MAX_TASKS

    def _question_for(self, journal: JournaledPool) -> _Question:
        served = self._models.loaded(journal.name) if self._models else None
        model = (served.model.version, served.overruled) if served else (None, frozenset())
        pool, now = journal.current(), journal.time_to_show()
        stalled = Stalls(pool, journal.presence, now).ids()
        request = ForecastRequest(journal.name, journal.state.sequence, now, stalled, *model)
        return _Question(request, pool.unfinished_tasks, _setup_of(pool))

    def _ask(self, state: _PoolState, question: _Question) -> None:
        (request, tasks, setup), now = question, time.monotonic()
        if request.pool in self._pending or len(self._pending) >= _POOLS_AT_ONCE:
            return
        if not state.has_failed or now >= state.ended_at + _RETRY_SECONDS:
            state.asked_at, state.tasks, state.setup, state.has_failed = now, tasks, setup, False
            self._pending[request.pool] = state
            self._child.ask(request)

    def _take(self, reply: Done | Failed, finishes: Finishes) -> None:
        state, now = self._pending[reply.pool], time.monotonic()
        if isinstance(reply, Done):
            # A pool's first forecast also has to read it, and perhaps to start the process.
            if state.ended_at > -inf:
                pace = (now - state.asked_at) / max(state.tasks, _FEWEST_TASKS_TIMED)
                state.first_pace = min(state.first_pace, pace) if reply.is_final else pace
                state.final_pace = pace if reply.is_final else max(state.final_pace, pace)
            if reply.is_final or state.takes_first_result:
                moment = reply.sequence, reply.as_of, state.setup, state.asked_at
                state.latest = PoolForecast(finishes, *moment, is_final=reply.is_final)
        if isinstance(reply, Failed) or reply.is_final:
            del self._pending[reply.pool]
            state.ended_at, state.has_failed = now, isinstance(reply, Failed)
            state.takes_first_result = False
            self.outcomes["failed" if state.has_failed else "made"] += 1
        news, self._news = self._news, asyncio.Event()
        news.set()
