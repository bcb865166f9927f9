"""What happens around every route."""

import hmac
import time

from starlette.datastructures import Headers, QueryParams
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from service.api.errors import error_response
from service.api.metrics import Metrics

MAX_BODY_BYTES = 128 * 2**20
_OPEN_PATHS = ("/healthz", "/readyz")


class Guard:
    """Refuses, before the body is read, a wrong key, an oversized body or a mistyped query."""

    def __init__(self, app: ASGIApp, api_key: str | None, metrics: Metrics) -> None:
        self._app = app
        self._api_key = api_key.encode() if api_key else None
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        guarded = scope["type"] == "http" and scope["path"] not in _OPEN_PATHS
        refusal = self._refusal(scope) if guarded else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if self._api_key:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(key.encode("latin-1"), self._api_key)
            if scheme.lower() != "bearer" or not matches:
                detail = "send the service's API key in the header 'Authorization: Bearer KEY'"
                challenge = {"WWW-Authenticate": "Bearer"}
                return error_response(self._metrics, 401, "unauthorized", detail, challenge)
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            detail = f"the body is over {MAX_BODY_BYTES // 2**20} MiB; send less in one request"
            return error_response(self._metrics, 413, "body_too_large", detail)
        # Ignoring `?pol=x` would send the request to the default pool.
        if scope["query_string"]:
            for name in QueryParams(scope["query_string"]):
                if name != "pool":
                    detail = f"unknown query parameter {name!r}; the only one is 'pool'"
                    return error_response(self._metrics, 422, "invalid_request", detail)
        return None


class AssignTimer:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        await self._app(scope, receive, send)
        if scope.get("path") == "/assign":
            self._metrics.assign_duration.observe(time.perf_counter() - started)
