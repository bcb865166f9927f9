"""The `/dispatch` calls that are open because they have nothing to return yet."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

# A time to look again that keeps being due must not keep the event loop busy.
SHORTEST_SLEEP = 0.01


class LongPolls:
    """Wakes the calls that wait on a pool. Any thread may call `wake`."""

    def __init__(self) -> None:
        self.is_closed = False
        # By pool and by engine: each call's event, and its lookahead.
        self._calls: dict[str, dict[str, dict[asyncio.Event, float]]] = {}
        self._loop: asyncio.AbstractEventLoop | None = None

    def __len__(self) -> int:
        return sum(len(calls) for engines in self._calls.values() for calls in engines.values())

    @property
    def pools(self) -> list[str]:
        return list(self._calls)

    def engines(self, pool: str) -> list[str]:
        return list(self._calls.get(pool, ()))

    @contextmanager
    def open(self, pool: str, engine: str, lookahead: float) -> Iterator[asyncio.Event]:
        """Yield an event that is set whenever the call should look at its pool again."""
        woken, engines = asyncio.Event(), self._calls.setdefault(pool, {})
        self._loop = asyncio.get_running_loop()
        engines.setdefault(engine, {})[woken] = lookahead
        try:
            yield woken
        finally:
            del engines[engine][woken]
            if not engines[engine]:
                del engines[engine]
            if not engines:
                del self._calls[pool]

    def wake(self, pool: str, engines: Iterable[str] | None = None) -> None:
        """Wake the calls of these engines, or all of the pool's."""
        if not (waiting := self._calls.get(pool)):
            return
        for engine in list(waiting if engines is None else engines):
            for woken in list(waiting.get(engine, ())):
                self.call_on_the_loop(woken.set)

    def wake_those_with_lookahead(self, pool: str) -> None:
        """Only the event loop's thread may call this."""
        waiting = self._calls.get(pool, {})
        self.wake(pool, [engine for engine, calls in waiting.items() if any(calls.values())])

    def call_on_the_loop(self, action: Callable[[], None]) -> None:
        """Have the event loop of the open calls run the action."""
        assert self._loop
        self._loop.call_soon_threadsafe(action)

    def close(self) -> None:
        """End every wait, and allow no new one, so that a shutdown is quick."""
        self.is_closed = True
        for pool in self.pools:
            self.wake(pool)
