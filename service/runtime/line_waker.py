"""Wakes the long polls of engines that have tasks waiting, when they could get one.

Each poll that is woken runs a cycle. So where many wait, one cycle first finds whose turn it is.
"""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from service.core.pool import Pool
from service.policies.base import Policy
from service.runtime.long_polls import SHORTEST_SLEEP
from service.runtime.open_pools import OpenPools
from service.runtime.quick_callers import has_short_cycle
from service.scheduling.next_engine import NextEngine, next_engine
from service.scheduling.requests.timing import standing_clock

# For this few, the cycle that chooses among them would cost as much as their own.
_FEW_ENGINES = 2


class LineWaker:
    def __init__(self, pools: OpenPools, policy_of: Callable[[str], Policy]) -> None:
        self._pools, self._long_polls, self._policy_of = pools, pools.long_polls, policy_of
        # The pools for which a cycle has yet to start. It will cover any number of changes.
        self._due: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        # Until a pool's next change: the engine that was woken, or else when to look again.
        self._chosen: dict[str, str] = {}
        self._timers: dict[str, tuple[float, asyncio.TimerHandle]] = {}

    def note_change(self, name: str, pool: Pool) -> None:
        """Note a change to the pool. Any thread may call it."""
        if not self._wake_if_few(name, pool):
            self._long_polls.call_on_the_loop(partial(self._start, name))

    def note_end(self, name: str, pool: Pool, engine: str) -> None:
        """Note that the long poll of an engine with tasks waiting has ended."""
        if not self._wake_if_few(name, pool) and self._chosen.get(name) == engine:
            self._start(name)

    def note_poll(self, name: str, engine: str, has_news: bool) -> None:
        """Wake all engines if the chosen one got nothing, so that no room is left unused."""
        if self._chosen.get(name) == engine:
            del self._chosen[name]
            if not has_news:
                self._long_polls.wake(name)

    def look_again_by(self, name: str) -> float | None:
        """Return when the passing of time alone could give a waiting engine a task, if it could."""
        return self._timers[name][0] if name in self._timers else None

    def _wake_if_few(self, name: str, pool: Pool) -> bool:
        waiting = self._waiting_in_line(name, pool)
        # On a virtual clock each call has a time of its own, so no one cycle can stand for all.
        if are_few := len(waiting) <= _FEW_ENGINES or pool.clock == "virtual":
            self._long_polls.wake(name, waiting)
        return are_few

    def _waiting_in_line(self, name: str, pool: Pool) -> list[str]:
        return [engine for engine in self._long_polls.engines(name) if engine in pool.line.engines]

    def _start(self, name: str) -> None:
        self._forget_outcome(name)
        if name not in self._due:
            self._due.add(name)
            self._tasks.add(task := asyncio.create_task(self._wake_next(name)))
            task.add_done_callback(self._tasks.discard)

    async def _wake_next(self, name: str) -> None:
        await self._pools.wait_until_idle(name)
        self._due.discard(name)
        try:
            (engine, due), now = await self._pools.run_routine(
                name, self, partial(self._find, name), has_short_cycle
            )
        except Exception:
            self._long_polls.wake(name)  # Each then meets the error, and answers with it.
            return
        self._forget_outcome(name)
        self._long_polls.wake_those_with_lookahead(name)
        if engine is not None and engine not in self._long_polls.engines(name):
            self._start(name)  # It left during the cycle.
        elif engine is not None:
            self._chosen[name] = engine
            self._long_polls.wake(name, [engine])
        elif due is not None:
            loop, seconds = asyncio.get_running_loop(), max(due - now, SHORTEST_SLEEP)
            self._timers[name] = due, loop.call_later(seconds, self._start, name)

    def _find(self, name: str) -> tuple[NextEngine, float]:
        """Return the next engine, and the time on the pool's clock."""
        journal = self._pools.get(name)
        pool, policy = journal.current(), self._policy_of(name)
        now = standing_clock(pool, time.time()).decision_time(None)
        if not (waiting := {*self._waiting_in_line(name, pool)}):
            return NextEngine(None), now
        return next_engine(pool, policy, journal.presence, now, waiting), now

    def _forget_outcome(self, name: str) -> None:
        self._chosen.pop(name, None)
        if name in self._timers:
            self._timers.pop(name)[1].cancel()
