"""Reads every request's body, and refuses one that is too large, too deep or too slow."""

import asyncio
import time
from contextlib import ExitStack

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.api.errors import answer_error
from service.api.json_shape import MAX_DEPTH, JsonShape
from service.core.errors import InvalidInputError, SchedulerError, UnavailableError

MAX_BODY_BYTES = 64 * 2**20
# For the routes whose bodies FastAPI parses, on the event loop.
MAX_PLAN_BYTES = 2**20
STALL_SECONDS = 20.0

_LOWER_LIMITS = {
    "/plan": (MAX_PLAN_BYTES, "use `plan FILE`"),
    **{f"/models/{order}": (MAX_PLAN_BYTES, "see /docs") for order in ("pin", "unpin", "rollback")},
}
_MIN_BYTES_PER_SECOND = 2**16
# Large bodies share a budget of bytes, from their arrival until their answers.
_LARGE_BYTES, _LARGE_BYTES_IN_ALL = 2**20, 4 * MAX_BODY_BYTES
# A parsed body takes many times its size, so only a few huge ones are worked on at a time.
_HUGE_BYTES, _HUGE_AT_ONCE = 2**22, 2
_RELEASE = "raise.release_body"


def release_body(scope: Scope) -> None:
    """Give back the body's share of the limits before the answer, as a long poll does."""
    scope[_RELEASE]()


class BodyReader:
    """Middleware that passes a body on only when it is whole and within the limits."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._huge_slots = asyncio.Semaphore(_HUGE_AT_ONCE)
        self._bytes_held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        with ExitStack() as held:
            try:
                unread = [{"type": "http.request", "body": await self._read(scope, receive, held)}]
            except SchedulerError as error:
                refusal = await answer_error(Request(scope), error)
                await refusal(scope, receive, send)
                return

            scope[_RELEASE] = held.close

            async def receive_whole() -> Message:
                return unread.pop() if unread else await receive()

            async def release_and_send(message: Message) -> None:
                held.close()  # A client that reads its answer slowly must not hold up others.
                await send(message)

            await self._app(scope, receive_whole, release_and_send if self._bytes_held else send)

    async def _read(self, scope: Scope, receive: Receive, held: ExitStack) -> bytes:
        """Return the whole body. Its share of the limits is released when `held` closes."""
        _check_size(scope, float(dict(scope["headers"]).get(b"content-length", 0)))
        parts: list[bytes] = []
        shape, size, seconds_left, has_more = JsonShape(), 0, STALL_SECONDS, True
        while has_more:
            started = time.monotonic()
            part, has_more = await _next_part(receive, seconds_left)
            # Waiting uses up the allowance, and bytes that arrive earn it back.
            earned = len(part) / _MIN_BYTES_PER_SECOND - (time.monotonic() - started)
            seconds_left = min(seconds_left + earned, STALL_SECONDS)
            _check_size(scope, size + len(part))
            # A body in one part with so few brackets is small and shallow enough.
            if size or has_more or part.count(b"[") + part.count(b"{") > MAX_DEPTH:
                shape.add(part)
            parts.append(part)
            size += len(part)
            if size > _LARGE_BYTES:
                self._reserve(len(part), held)
        if size > _HUGE_BYTES:
            await self._huge_slots.acquire()
            held.callback(self._huge_slots.release)
        return b"".join(parts)

    def _reserve(self, size: int, held: ExitStack) -> None:
        if self._bytes_held + size > _LARGE_BYTES_IN_ALL:
            raise UnavailableError(
                "server_busy", "the server has too many large bodies in progress; send it again"
            )
        self._bytes_held += size
        held.callback(self._release, size)

    def _release(self, size: int) -> None:
        self._bytes_held -= size


async def _next_part(receive: Receive, seconds: float) -> tuple[bytes, bool]:
    """Return the next part of the body, and whether more will follow."""
    try:
        async with asyncio.timeout(seconds):
            message = await receive()
    except TimeoutError:
        raise InvalidInputError(
            "request_timeout",
            f"the body has stalled for {STALL_SECONDS:.0f} s, or comes at less than "
            f"{_MIN_BYTES_PER_SECOND // 2**10} KiB a second; send the request again",
        ) from None
    if message["type"] == "http.disconnect":
        raise InvalidInputError("invalid_request", "the body was cut short")
    return message.get("body", b""), message.get("more_body", False)


def _check_size(scope: Scope, size: float) -> None:
    limit, advice = _LOWER_LIMITS.get(scope["path"], (MAX_BODY_BYTES, "send less in one request"))
    if size > limit:
        raise InvalidInputError(
            "body_too_large", f"the body is over {limit // 2**20} MiB; {advice}"
        )
