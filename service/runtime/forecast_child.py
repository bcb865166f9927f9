"""The server's side of the forecast process, which starts at a request and ends when it is idle."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec

from service.core.finishes import Finishes
from service.logs import about
from service.runtime.children import Child
from service.runtime.forecast_messages import Done, Failed, ForecastRequest, Part, Reply
from service.settings import Settings

logger = logging.getLogger(__name__)

# A child that says nothing for this long is idle or hung, and is ended.
_SILENT_SECONDS = 300.0


class ForecastChild:
    """Each request ends in a final `Done` or in `Failed`. Those come on the event loop."""

    def __init__(
        self, settings: Settings, on_reply: Callable[[Done | Failed, Finishes], None]
    ) -> None:
        self._settings = settings
        self._on_reply = on_reply
        self._child: Child | None = None
        self._open_requests: set[str] = set()
        # A write to a child that has stopped would block the event loop.
        self._writer = ThreadPoolExecutor(1, "forecast-requests")

    def ask(self, request: ForecastRequest) -> None:
        loop = asyncio.get_running_loop()
        self._open_requests.add(request.pool)
        if self._child is None:
            try:
                self._child = Child("service.runtime.forecast_process", self._settings)
            except OSError as error:
                logger.warning("no forecasts: %s", error, extra=about("forecast_failed"))
                loop.call_soon(self._pass_on, Failed(request.pool), {})
                return
            threading.Thread(target=self._read, args=(self._child, loop), daemon=True).start()
        self._writer.submit(self._child.send, msgspec.json.encode(request))

    def stop(self) -> None:
        self._end_child()
        self._writer.shutdown()

    def _read(self, child: Child, loop: asyncio.AbstractEventLoop) -> None:
        """In a thread, gather the child's replies and pass them to the event loop."""
        decoder: msgspec.json.Decoder[Reply] = msgspec.json.Decoder(Reply)
        gathered: dict[str, Finishes] = {}
        with suppress(RuntimeError):  # The event loop has closed.
            while line := child.receive(_SILENT_SECONDS):
                match reply := decoder.decode(line):
                    case Part():
                        gathered.setdefault(reply.pool, {}).update(reply.finishes)
                    case Done() | Failed():
                        finishes = gathered.pop(reply.pool, {})
                        loop.call_soon_threadsafe(self._pass_on, reply, finishes)
            loop.call_soon_threadsafe(self._note_ended, child)

    def _pass_on(self, reply: Done | Failed, finishes: Finishes) -> None:
        if isinstance(reply, Failed) or reply.is_final:
            self._open_requests.remove(reply.pool)
        self._on_reply(reply, finishes)

    def _note_ended(self, child: Child) -> None:
        if self._child is not child:
            return
        self._end_child()
        if self._open_requests:
            extra = about("forecast_failed")
            logger.warning("the forecast process died or hung; another will start", extra=extra)
        for pool in list(self._open_requests):
            self._pass_on(Failed(pool), {})

    def _end_child(self) -> None:
        child, self._child = self._child, None
        if child:
            child.stop()
