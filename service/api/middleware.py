"""The steps around every route, beside the guard: HEAD requests, query parameters and timing."""

import time
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import parse_qsl

from starlette.types import ASGIApp, Receive, Scope, Send

from service.runtime.metrics import Metrics

_TIMED_UNTIL = "raise.timed_until"


def head_as_get(app: ASGIApp) -> ASGIApp:
    """Answer HEAD wherever GET is answered. Uvicorn leaves the body out."""

    async def handle(scope: Scope, receive: Receive, send: Send) -> None:
        is_head = scope.get("method") == "HEAD"
        await app({**scope, "method": "GET"} if is_head else scope, receive, send)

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
