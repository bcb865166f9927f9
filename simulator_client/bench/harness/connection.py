"""The HTTP client that requests are timed with."""

import json
import time
from http.client import HTTPConnection
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from service.core.errors import UnavailableError
from simulator_client.replay.pool_client import plain_fields

_TIMEOUT_SECONDS = 600


class Request(NamedTuple):
    """A request whose body is encoded before the clock starts. Without a body, it is a GET."""

    path: str
    body: bytes | None = None

    @classmethod
    def of(cls, path: str, **body: object) -> "Request":
        return cls(path, json.dumps(body, default=plain_fields).encode())


class Connection:
    """The standard library's client. A heavier one would add to both sides, and flatter ours."""

    def __init__(self, url: str, pool: str | None = None) -> None:
        self._http = HTTPConnection(urlsplit(url).netloc, timeout=_TIMEOUT_SECONDS)
        self._query = f"?pool={pool}" if pool else ""

    def send(self, request: Request) -> tuple[int, bytes]:
        """Return the answer's status and body."""
        path, body = request
        method = "GET" if body is None else "POST"
        self._http.request(method, path + self._query, body, {"Content-Type": "application/json"})
        response = self._http.getresponse()
        return response.status, response.read()

    def call(self, request: Request) -> bytes:
        """Return the answer's body, and fail unless its status is 200."""
        status, answer = self.send(request)
        if status != 200:
            raise UnavailableError("bench_failed", f"{request.path} got {status}: {answer[:300]!r}")
        return answer

    def post(self, path: str, **body: object) -> Any:
        return json.loads(self.call(Request.of(path, **body)))

    def seconds(self, request: Request) -> float:
        started = time.perf_counter()
        self.call(request)
        return time.perf_counter() - started

    def close(self) -> None:
        self._http.close()
