"""Finds Redis's primary by asking its Sentinels."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle
from typing import Any, NamedTuple

import redis

from service.logs import about
from service.storage.base import StoreError
from service.storage.redis_url import RedisUrl

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_CHECKS = 0.1


class _Answer(NamedTuple):
    # It goes up with each failover, and so tells which of two Sentinels is out of date.
    epoch: int
    primary: tuple[str, int]
    sentinel: int


class Sentinels:
    """Keeps `primary` up to date from a thread, once `follow` is called.

    After a failover the old primary can take writes for some seconds, and then loses them. redis-py
    asks the Sentinels only when a connection fails, which is too late for that.
    """

    def __init__(self, url: RedisUrl) -> None:
        self._name = url.primary_name
        self._clients: list[Any] = [
            redis.Redis.from_pool(
                redis.ConnectionPool(**url.sentinel_options, host=host, port=port)
            )
            for host, port in url.sentinels
        ]
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        try:
            self._answer = self._newest_answer()
        except StoreError:
            self.close()
            raise

    @property
    def primary(self) -> tuple[str, int]:
        return self._answer.primary

    def follow(self, on_change: Callable[[], None]) -> None:
        self._thread = threading.Thread(
            target=self._watch, args=(on_change,), name="sentinels", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join()
        for client in self._clients:
            client.close()

    def _watch(self, on_change: Callable[[], None]) -> None:
        """Ask them in turn, since one that is cut off from the others learns of no failover."""
        sentinels = cycle(range(len(self._clients)))
        while not self._stopping.wait(_SECONDS_BETWEEN_CHECKS):
            with suppress(StoreError):
                answer, known = self._ask(next(sentinels)), self._answer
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
            state = call("SENTINEL", "MASTER", self._name)
            # The address in the state changes later than this one, once every replica has moved.
            host, port = call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._name)
        except redis.AuthenticationError:
            raise StoreError("it needs the right ?sentinel_password= in the URL") from None
        except redis.RedisError as error:
            is_unknown = "No such master" in str(error)
            reason = f"it has no primary named {self._name!r}" if is_unknown else str(error)
            raise StoreError(reason.rstrip(".")) from error
        epoch = int(state[state.index(b"config-epoch") + 1])
        return _Answer(epoch, (host.decode(), int(port)), sentinel)
