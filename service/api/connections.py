"""Drops a connection that stalls or floods before a request has reached the app."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from service.api.bodies import STALL_SECONDS

# Room for a path with the longest id, percent-encoded.
_MAX_HEAD_BYTES = 2**17


class LimitedProtocol(HttpToolsProtocol):
    """Limits the time and size of a request's head. Uvicorn itself limits neither."""

    _head_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_after(self.timeout_keep_alive)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)  # It cancels the timer.
        if self.transport.is_closing():
            return
        cycle = self.cycle
        is_in_head = cycle is None or cycle.scope is not self.scope
        self._head_bytes = self._head_bytes + len(data) if is_in_head else 0
        if cycle is None or cycle.response_complete:
            if self._head_bytes > _MAX_HEAD_BYTES:
                self.send_400_response(f"the headers are over {_MAX_HEAD_BYTES // 2**10} KiB")
            else:
                # This is a part of a head, or the rest of a body that has been refused.
                self._close_after(STALL_SECONDS)

    def _close_after(self, seconds: float) -> None:
        self.timeout_keep_alive_task = self.loop.call_later(
            seconds, self.timeout_keep_alive_handler
        )
