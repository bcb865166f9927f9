"""Which engines still call `/dispatch`. It is kept in memory only, so a call need write nothing."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf

DEFAULT_ENGINE_TIMEOUT = 30.0
# Past this many, the engines that are silent are forgotten.
_ENGINES_KEPT = 1000


class Presence:
    """One pool's engines, by when each last called. Times are on the pool's clock.

    After a restart or a takeover, every engine counts as having called with the first that does.
    """

    def __init__(self, timeout: float = DEFAULT_ENGINE_TIMEOUT, abandon_after: float = inf) -> None:
        self._timeout = timeout
        self.abandon_after = abandon_after
        self.opened_at = inf
        self._first_call = inf
        self._last_calls: dict[str, float] = {}
        self._open_calls: Counter[str] = Counter()
        self._next_renewals: dict[str, float] = {}

    def note_call(self, engine: str, now: float) -> None:
        self._first_call = min(self._first_call, now)
        if engine not in self._last_calls and len(self._last_calls) >= _ENGINES_KEPT:
            self._last_calls = {e: t for e, t in self._last_calls.items() if self.is_live(e, now)}
            self._next_renewals.clear()
        self._last_calls[engine] = max(now, self._last_calls.get(engine, now))

    @contextmanager
    def waiting(self, engine: str) -> Iterator[None]:
        """Count the engine as present while one of its calls waits for an answer."""
        self._open_calls[engine] += 1
        try:
            yield
        finally:
            self._open_calls -= Counter([engine])

    def silent_from(self, engine: str, now: float) -> float:
        """Return the earliest that the engine can lose its turn."""
        if engine in self._open_calls:
            return now + self._timeout
        return self._last_calls.get(engine, min(self._first_call, now)) + self._timeout

    def is_live(self, engine: str, now: float) -> bool:
        return now < self.silent_from(engine, now)

    def is_silent(self, engine: str, now: float) -> bool:
        """Say whether to show it as silent. Unlike a decision, this cannot await a first call."""
        if self._first_call == inf:
            return now >= self.opened_at + self._timeout
        return not self.is_live(engine, now)

    def is_renewal_due(self, engine: str, now: float) -> bool:
        """Say, a few times in each `abandon_after`, that the engine's work must be kept alive."""
        if now < self._next_renewals.get(engine, -inf):
            return False
        self._next_renewals[engine] = now + self.abandon_after / 8
        return True
