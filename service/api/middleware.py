"""The steps around every route: HEAD requests, keys, query parameters and timing."""

import base64
import hmac
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from urllib.parse import parse_qsl

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from service.api.errors import error_response
from service.runtime.metrics import Metrics
from service.settings import Settings

_OPEN_PATHS = ("/healthz", "/readyz")
# A browser sends no bearer key, so these pages ask it for a password.
_PAGES = ("/", "/docs")
_LIST_PARAMETERS = ("pool", "status", "owner", "q", "limit", "next")
_TIMED_UNTIL = "raise.timed_until"


def head_as_get(app: ASGIApp) -> ASGIApp:
    """Answer HEAD wherever GET is answered. Uvicorn leaves the body out."""

    async def handle(scope: Scope, receive: Receive, send: Send) -> None:
        is_head = scope.get("method") == "HEAD"
        await app({**scope, "method": "GET"} if is_head else scope, receive, send)

    return handle


def guard(app: ASGIApp, settings: Settings) -> ASGIApp:
    """Refuse a wrong key or an unknown query parameter, before the body is read."""

    async def handle(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None
        if scope["type"] == "http" and scope["path"] not in _OPEN_PATHS:
            if settings.api_key:
                refusal = _key_refusal(Request(scope), settings)
            refusal = refusal or _query_refusal(scope)
        await (refusal or app)(scope, receive, send)

    return handle


def time_assignments(app: ASGIApp, metrics: Metrics) -> ASGIApp:
    """Measure how long `/dispatch`, `/assign` and `/assign/batch` take to answer."""
    histograms = {
        "/dispatch": metrics.dispatch_duration,
        "/assign": metrics.assign_duration,
        "/assign/batch": metrics.batch_duration,
    }

    async def handle(scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        await app(scope, receive, send)
        if histogram := histograms.get(scope.get("path", "")):
            seconds = scope.get(_TIMED_UNTIL, time.perf_counter()) - started
            metrics.recent_durations.append(seconds)
            histogram.observe(seconds)

    return handle


def stop_timing(scope: Scope) -> None:
    """Leave the rest of the request out of its duration, because it only waits."""
    scope[_TIMED_UNTIL] = time.perf_counter()


@lru_cache(maxsize=64)
def query_parameters(query: bytes) -> Mapping[str, str]:
    return dict(parse_qsl(query.decode("latin-1"), keep_blank_values=True))


def _key_refusal(request: Request, settings: Settings) -> Response | None:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    is_bearer = scheme.lower() == "bearer"
    key = credentials.encode("latin-1") if is_bearer else b""
    if scheme.lower() == "basic":
        with suppress(ValueError):
            key = base64.b64decode(credentials).partition(b":")[2]
    may_write = _is_among(key, settings.api_key)
    if not (may_write or _is_among(key, settings.read_key)):
        detail = "send the service's API key in the header 'Authorization: Bearer KEY'"
        challenge = 'Basic realm="raise-scheduler"' if request["path"] in _PAGES else "Bearer"
        return error_response(request, 401, "unauthorized", detail, {"WWW-Authenticate": challenge})
    # A browser also sends its password for other sites' pages, so a password may only read.
    if request.method == "GET" or (may_write and is_bearer):
        return None
    detail = "this key may only read; send an --api-key in 'Authorization: Bearer KEY'"
    return error_response(request, 403, "read_only", detail)


def _is_among(key: bytes, keys: list[str]) -> bool:
    """Compare with every key, in a time that does not reveal a match."""
    return sum(hmac.compare_digest(key, each.encode()) for each in keys) > 0


def _query_refusal(scope: Scope) -> Response | None:
    # Ignoring `?pol=x` would send the request to the default pool.
    is_list = (scope["method"], scope["path"]) == ("GET", "/workflows")
    for name in query_parameters(scope["query_string"]):
        if name != "pool" and not (is_list and name in _LIST_PARAMETERS):
            known = f"use {', '.join(_LIST_PARAMETERS)}" if is_list else "the only one is 'pool'"
            detail = f"unknown query parameter {name[:200]!r}; {known}"
            return error_response(Request(scope), 422, "invalid_request", detail)
    return None
