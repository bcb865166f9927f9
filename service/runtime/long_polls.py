"""The `/dispatch` calls that are open because they have nothing to return yet."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple


class _Waiter(NamedTuple):
    engine: str
    loop: asyncio.AbstractEventLoop
    woken: asyncio.Event


class LongPolls:
    """Wakes the calls that wait on a pool. Any thread may call `wake`."""

    def __init__(self) -> None:
        self.is_closed = False
        self._waiters: dict[str, set[_Waiter]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._waiters.values()))

    @property
    def pools(self) -> list[str]:
        return list(self._waiters)

    @contextmanager
    def open(self, pool: str, engine: str) -> Iterator[asyncio.Event]:
        """Yield an event that is set whenever the call should look at its pool again."""
        waiter = _Waiter(engine, asyncio.get_running_loop(), asyncio.Event())
        self._waiters.setdefault(pool, set()).add(waiter)
        try:
            yield waiter.woken
        finally:
            self._waiters[pool].remove(waiter)
            if not self._waiters[pool]:
                del self._waiters[pool]

    def wake(self, pool: str, concerns: Callable[[str], bool] = lambda engine: True) -> None:
        """Wake the pool's calls, or only those of the engines that a change `concerns`."""
        for engine, loop, woken in list(self._waiters.get(pool, ())):
            if concerns(engine):
                loop.call_soon_threadsafe(woken.set)

    def close(self) -> None:
        """End every wait, and allow no new one, so that a shutdown is quick."""
        self.is_closed = True
        for pool in self.pools:
            self.wake(pool)
