"""Finds Redis's primary by asking its Sentinels."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import redis

from service.logs import about
from service.storage.backends.redis_url import RedisUrl
from service.storage.base import StoreError

logger = logging.getLogger(__name__)

# A Sentinel takes at least 0.1 s from SENTINEL FAILOVER to the promotion.
_SECONDS_BETWEEN_CHECKS = 0.05
# A promotion takes about a second. One that is stuck can last for minutes.
_MAX_PAUSE_SECONDS = 4.0
_PROMOTING_STATES = (b"select_slave", b"send_slaveof_noone", b"wait_promotion")


class _Answer(NamedTuple):
    # The epoch goes up with each failover, and so tells which of two Sentinels is out of date.
    epoch: int
    primary: tuple[str, int]
    sentinel: int
    is_promoting: bool


class Sentinels:
    """Keeps `primary` up to date, with a thread for each Sentinel, once `follow` is called.

    After a failover the old primary can take writes for some seconds, and then loses them. redis-py
    asks the Sentinels only when a connection fails, which is too late for that.
    """

    def __init__(self, url: RedisUrl) -> None:
        self._name, options = url.primary_name, url.sentinel_options
        self._clients: list[Any] = [
            redis.Redis.from_pool(redis.ConnectionPool(**options, host=host, port=port))
            for host, port in url.sentinels
        ]
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        # By Sentinel: when to stop waiting for its promotion of a replica, or 0 if there is none.
        self._pause_ends = [0.0] * len(self._clients)
        try:
            self._answer = self._newest_answer()
        except StoreError:
            self.close()
            raise

    @property
    def primary(self) -> tuple[str, int]:
        return self._answer.primary

    @property
    def is_failing_over(self) -> bool:
        """Whether a replica is being promoted, so that a write to `primary` might be lost."""
        return time.monotonic() < max(self._pause_ends)

    def follow(self, on_change: Callable[[], None]) -> None:
        """Watch every Sentinel, since only the one that leads a failover knows of it in time."""
        for sentinel in range(len(self._clients)):
            thread = threading.Thread(
                target=self._watch, args=(sentinel, on_change), name="sentinel", daemon=True
            )
            thread.start()
            self._threads.append(thread)

    def close(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        for client in self._clients:
            client.close()

    def _watch(self, sentinel: int, on_change: Callable[[], None]) -> None:
        while not self._stopping.wait(_SECONDS_BETWEEN_CHECKS):
            with suppress(StoreError):
                answer = self._ask(sentinel)
                # The connections must move before the pause ends.
                self._adopt_if_newer(answer, on_change)
                if not answer.is_promoting:
                    self._pause_ends[sentinel] = 0.0
                elif not self._pause_ends[sentinel]:
                    self._pause_ends[sentinel] = time.monotonic() + _MAX_PAUSE_SECONDS

    def _adopt_if_newer(self, answer: _Answer, on_change: Callable[[], None]) -> None:
        with self._lock:
            known = self._answer
            # A Sentinel may also take back its own answer, as when it is set up anew.
            if answer.epoch > known.epoch or answer.sentinel == known.sentinel:
                self._answer = answer
            if self.primary != known.primary:
                on_change()
                logger.warning(
                    "Redis's primary is now %s:%d", *self.primary, extra=about("store_moved")
                )

    def _newest_answer(self) -> _Answer:
        answers, failures = [], []
        for sentinel in range(len(self._clients)):
            try:
                answers.append(self._ask(sentinel))
            except StoreError as error:
                failures.append(f"Sentinel {sentinel + 1}: {error}")
        if not answers:
            raise StoreError(f"cannot find Redis's primary; {'; '.join(failures)}")
        return max(answers)

    def _ask(self, sentinel: int) -> _Answer:
        call = self._clients[sentinel].execute_command
        try:
            fields = call("SENTINEL", "MASTER", self._name)
            state = dict(zip(fields[::2], fields[1::2], strict=True))
            host, port = state[b"ip"], state[b"port"]
            if step := state.get(b"failover-state"):
                # The address in the state changes only once every replica has moved.
                host, port = call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._name)
        except redis.AuthenticationError:
            raise StoreError("it needs the right ?sentinel_password= in the URL") from None
        except redis.RedisError as error:
            is_unknown = "No such master" in str(error)
            reason = f"it has no primary named {self._name!r}" if is_unknown else str(error)
            raise StoreError(reason.rstrip(".")) from error
        # An ordered failover starts at once. Any other first needs an election, which may fail.
        is_ordered = step == b"wait_start" and b"o_down" not in state[b"flags"]
        is_promoting = is_ordered or step in _PROMOTING_STATES
        epoch = int(state[b"config-epoch"])
        return _Answer(epoch, (host.decode(), int(port)), sentinel, is_promoting)
