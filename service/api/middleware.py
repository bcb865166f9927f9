"""What happens around every route."""

import base64
import hmac
import time
from collections.abc import Sequence
from functools import lru_cache

from starlette.datastructures import Headers, QueryParams
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from service.api.errors import error_response
from service.runtime.metrics import Metrics
from service.settings import Settings

_OPEN_PATHS = ("/healthz", "/readyz")
# A browser sends no bearer key, so for these it is asked for a password.
_PAGES = ("/", "/docs")


class HeadAsGet:
    """Answers HEAD wherever GET is answered. Uvicorn leaves the body out."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_head = scope.get("method") == "HEAD"
        await self._app({**scope, "method": "GET"} if is_head else scope, receive, send)


class Guard:
    """Refuses a wrong key or a mistyped query, before the body is read."""

    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self._app = app
        self._full_keys = [key.encode() for key in settings.api_key]
        self._read_keys = [key.encode() for key in settings.read_key]
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        guarded = scope["type"] == "http" and scope["path"] not in _OPEN_PATHS
        refusal = self._refusal(scope) if guarded else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        if self._full_keys and (refusal := self._key_refusal(scope, Headers(scope=scope))):
            return refusal
        # Ignoring `?pol=x` would send the request to the default pool.
        if (name := _unknown_parameter(scope["query_string"])) is not None:
            detail = f"unknown query parameter {name[:200]!r}; the only one is 'pool'"
            return error_response(self._metrics, 422, "invalid_request", detail)
        return None

    def _key_refusal(self, scope: Scope, headers: Headers) -> Response | None:
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        key = {"bearer": credentials.encode("latin-1"), "basic": _password(credentials)}.get(
            scheme.lower(), b""
        )
        is_full = _is_among(key, self._full_keys)
        if not (is_full or _is_among(key, self._read_keys)):
            detail = "send the service's API key in the header 'Authorization: Bearer KEY'"
            challenge = 'Basic realm="raise-scheduler"' if scope["path"] in _PAGES else "Bearer"
            return error_response(
                self._metrics, 401, "unauthorized", detail, {"WWW-Authenticate": challenge}
            )
        # A browser sends its password by itself, for other sites' pages too, so that only reads.
        if scope["method"] == "GET" or (is_full and scheme.lower() == "bearer"):
            return None
        detail = "this key may only read; send an --api-key in 'Authorization: Bearer KEY'"
        return error_response(self._metrics, 403, "read_only", detail)


@lru_cache(maxsize=1024)
def _unknown_parameter(query: bytes) -> str | None:
    return next((name for name in QueryParams(query) if name != "pool"), None)


def _password(credentials: str) -> bytes:
    try:
        return base64.b64decode(credentials).partition(b":")[2]
    except ValueError:
        return b""


def _is_among(key: bytes, keys: Sequence[bytes]) -> bool:
    return sum(hmac.compare_digest(key, each) for each in keys) > 0


class AssignTimer:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._histograms = {
            "/assign": metrics.assign_duration,
            "/assign/batch": metrics.batch_duration,
        }
        self._recent = metrics.recent_durations

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        await self._app(scope, receive, send)
        if histogram := self._histograms.get(scope.get("path", "")):
            self._recent.append(time.perf_counter() - started)
            histogram.observe(self._recent[-1])
