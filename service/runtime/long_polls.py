"""The `/dispatch` calls that are open because they have nothing to return yet."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class LongPolls:
    """Wakes the calls that wait on a pool. Any thread may call `wake`."""

    def __init__(self) -> None:
        self.is_closed = False
        # By pool and by engine: each call's event, and the loop that it belongs to.
        self._calls: dict[str, dict[str, dict[asyncio.Event, asyncio.AbstractEventLoop]]] = {}

    def __len__(self) -> int:
        return sum(len(calls) for engines in self._calls.values() for calls in engines.values())

    @property
    def pools(self) -> list[str]:
        return list(self._calls)

    @contextmanager
    def open(self, pool: str, engine: str) -> Iterator[asyncio.Event]:
        """Yield an event that is set whenever the call should look at its pool again."""
        woken, engines = asyncio.Event(), self._calls.setdefault(pool, {})
        engines.setdefault(engine, {})[woken] = asyncio.get_running_loop()
        try:
            yield woken
        finally:
            del engines[engine][woken]
            if not engines[engine]:
                del engines[engine]
            if not engines:
                del self._calls[pool]

    def wake(self, pool: str, engines: Iterable[str | None] | None = None) -> None:
        """Wake the calls of these engines, or all of the pool's."""
        if not (waiting := self._calls.get(pool)):
            return
        for engine in list(waiting if engines is None else engines):
            for woken, loop in waiting.get(engine or "", {}).copy().items():
                loop.call_soon_threadsafe(woken.set)

    def close(self) -> None:
        """End every wait, and allow no new one, so that a shutdown is quick."""
        self.is_closed = True
        for pool in self.pools:
            self.wake(pool)
