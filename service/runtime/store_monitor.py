"""Tracks whether the store takes writes. While it does not, requests are refused at once."""

import logging
import threading
import time
from contextlib import suppress

from service.logs import about
from service.runtime.leases import Leases
from service.storage.base import Store, StoreError

logger = logging.getLogger(__name__)

_SECONDS_WHILE_UP, _SECONDS_WHILE_DOWN = 1.0, 0.1
# A store that has just filled up can still have room for a few bytes.
_BYTES_TO_RECOVER = 2**18
_SECONDS_BETWEEN_WARNINGS = 60.0


class StoreMonitor:
    """Probes the store from a thread, which also renews the leases while a long request runs."""

    def __init__(self, store: Store, leases: Leases) -> None:
        self._store = store
        self._leases = leases
        self._failure: str | None = None
        self.outages = 0
        self._woken, self._is_stopping = threading.Event(), False
        self._risks: list[str] = []
        self._next_warning = 0.0
        with suppress(StoreError):
            self._warn_of_risks()
            self.probe()
        self._thread = threading.Thread(target=self._watch, name="store-monitor", daemon=True)
        self._thread.start()

    @property
    def is_up(self) -> bool:
        return self._failure is None

    def require_up(self) -> None:
        if failure := self._failure:
            raise StoreError(failure)

    def probe(self) -> None:
        """Try a write now, and raise StoreError if it fails. This may block."""
        with self:
            self._store.probe(0 if self.is_up else _BYTES_TO_RECOVER)

    def __enter__(self) -> None:
        """Begin a use of the store, which marks it as down if it raises StoreError."""

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        # Its subclasses are about one pool, and come from a store that works.
        if type(error) is StoreError:
            was_up, self._failure = self.is_up, error.detail
            if was_up:
                self.outages += 1
                logger.error("%s; answering 503 until it is back", error, extra=about("store_down"))
                self._woken.set()

    def stop(self) -> None:
        self._is_stopping = True
        self._woken.set()
        self._thread.join()
        self._leases.leave()

    def _watch(self) -> None:
        while True:
            self._woken.wait(_SECONDS_WHILE_UP if self.is_up else _SECONDS_WHILE_DOWN)
            self._woken.clear()
            if self._is_stopping:
                return
            was_down = not self.is_up
            with suppress(StoreError), self:
                self._leases.heartbeat()
                self.probe()
                if was_down or time.monotonic() >= self._next_warning:
                    self._warn_of_risks()
                if was_down:
                    self._failure = None
                    logger.info("the store is back", extra=about("store_up"))

    def _warn_of_risks(self) -> None:
        """Log the store's unsafe settings, once each. They can change, as at a failover."""
        risks = self._store.risks()
        for risk in risks:
            if risk not in self._risks:
                logger.warning("%s", risk, extra=about("store_unsafe"))
        self._risks, self._next_warning = risks, time.monotonic() + _SECONDS_BETWEEN_WARNINGS
