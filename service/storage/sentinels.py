"""Finds Redis's primary by asking its Sentinels."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import redis

from service.logs import about
from service.storage.base import StoreError
from service.storage.redis_url import RedisUrl

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_CHECKS = 0.1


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
            self.primary = self._ask()
        except StoreError:
            self.close()
            raise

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
        while not self._stopping.wait(_SECONDS_BETWEEN_CHECKS):
            # While no Sentinel answers, the primary cannot change either.
            with suppress(StoreError):
                if (primary := self._ask()) != self.primary:
                    self.primary = primary
                    on_change()
                    logger.warning(
                        "Redis's primary is now %s:%d", *primary, extra=about("store_moved")
                    )

    def _ask(self) -> tuple[str, int]:
        """Return the first answer. The Sentinel that gave it is the first to be asked next time."""
        reasons = []
        for place, client in enumerate(self._clients):
            try:
                address = client.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._name)
            except redis.AuthenticationError:
                reasons.append("one needs the URL's option sentinel_password, or another value")
                continue
            except redis.RedisError as error:
                reasons.append(str(error).rstrip("."))
                continue
            if address:
                self._clients.insert(0, self._clients.pop(place))
                return address[0].decode(), int(address[1])
            reasons.append(f"one watches no primary named {self._name!r}")
        raise StoreError(f"no Sentinel names Redis's primary: {'; '.join(dict.fromkeys(reasons))}")
