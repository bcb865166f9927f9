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
from service.scheduling.next_engine import next_engine
from service.scheduling.requests.timing import standing_clock

# For this few, the cycle that chooses among them would cost as much as their own.
_FEW_ENGINES = 2
# All are woken if the chosen engine has neither taken a task nor left after this long.
_HANDOVER_SECONDS = 1.0


class LineWaker:
    def __init__(self, pools: OpenPools, policy_of: Callable[[str], Policy]) -> None:
        self._pools, self._long_polls, self._policy_of = pools, pools.long_polls, policy_of
        # The pools for which a cycle has yet to start. It will cover any number of changes.
        self._due: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def note_change(self, name: str, pool: Pool) -> None:
        """Note a change to the pool, or to the engines that wait on it. Any thread may call it."""
        waiting = self._waiting_in_line(name, pool)
        # On a virtual clock, each call has a time of its own.
        if len(waiting) <= _FEW_ENGINES or pool.clock == "virtual":
            self._long_polls.wake(name, waiting)
        else:
            self._long_polls.call_on_the_loop(partial(self._start, name))

    def _waiting_in_line(self, name: str, pool: Pool) -> list[str]:
        return [engine for engine in self._long_polls.engines(name) if engine in pool.line.engines]

    def _start(self, name: str) -> None:
        self._cancel_timer(name)
        if name not in self._due:
            self._due.add(name)
            self._tasks.add(task := asyncio.create_task(self._wake_next(name)))
            task.add_done_callback(self._tasks.discard)

    async def _wake_next(self, name: str) -> None:
        await self._pools.wait_until_idle(name)
        self._due.discard(name)
        try:
            engine, seconds = await self._pools.run_routine(name, self, partial(self._find, name))
        except Exception:
            self._long_polls.wake(name)  # Each then meets the error, and answers with it.
            return
        self._cancel_timer(name)
        self._long_polls.wake_those_with_lookahead(name)
        if engine is not None:
            self._long_polls.wake(name, [engine])
            self._set_timer(name, _HANDOVER_SECONDS, self._long_polls.wake)
        elif seconds is not None:
            self._set_timer(name, max(seconds, SHORTEST_SLEEP), self._look_again)

    def _find(self, name: str) -> tuple[str | None, float | None]:
        """Return the next engine, or else in how many seconds to look again."""
        journal = self._pools.get(name)
        pool, policy = journal.current(), self._policy_of(name)
        now = standing_clock(pool, time.time()).decision_time(None)
        waiting = {*self._waiting_in_line(name, pool)}
        engine, due = next_engine(pool, policy, journal.presence, now, waiting)
        return engine, None if due is None else due - now

    def _look_again(self, name: str) -> None:
        if self._long_polls.engines(name):
            self._start(name)

    def _set_timer(self, name: str, seconds: float, action: Callable[[str], None]) -> None:
        def fire() -> None:
            del self._timers[name]
            action(name)

        self._timers[name] = asyncio.get_running_loop().call_later(seconds, fire)

    def _cancel_timer(self, name: str) -> None:
        if timer := self._timers.pop(name, None):
            timer.cancel()
