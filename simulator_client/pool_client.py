"""Calls to one pool of a running service."""

import http.client
import json
import time
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from service.core.errors import InvalidInputError, SchedulerError, UnavailableError
from service.storage.codec import plain_fields

_TIMEOUT_SECONDS = 30.0
# Repeats are safe, so a replay rides out a restart of the service or its store.
_RETRY_SECONDS = 20.0
_RETRY_PAUSE_SECONDS = 0.2


class PoolClient:
    """JSON over one kept-alive connection. `http.client` adds the least to measured latency."""

    def __init__(self, url: str, pool: str, api_key: str | None = None) -> None:
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("it must start with http:// or https://")
            secure = parts.scheme == "https"
            kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
            port = parts.port or kind.default_port
            self._connection = kind(parts.hostname, port, timeout=_TIMEOUT_SECONDS)
        except (ValueError, http.client.InvalidURL) as error:
            raise InvalidInputError("invalid_url", f"cannot use the URL {url!r}: {error}") from None
        self.pool = pool
        self._url = url
        self._prefix = quote(parts.path.rstrip("/"), safe="/%")
        self._query = urlencode({"pool": pool})
        self._headers = {"Content-Type": b"application/json"}
        if api_key:
            if not api_key.isprintable():
                raise InvalidInputError("invalid_api_key", "the API key has a line break in it")
            self._headers["Authorization"] = f"Bearer {api_key}".encode()
        self._has_answered = False

    def close(self) -> None:
        self._connection.close()

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """POST the body, in which dataclasses may stand, or GET without one. A refusal raises."""
        give_up_at = time.monotonic() + _RETRY_SECONDS
        while True:
            try:
                return self._call_once(path, body)
            except UnavailableError:
                if not self._has_answered or time.monotonic() > give_up_at:
                    raise
                time.sleep(_RETRY_PAUSE_SECONDS)

    def _call_once(self, path: str, body: dict[str, Any] | None) -> Any:
        method = "GET" if body is None else "POST"
        data = None if body is None else json.dumps(body, default=plain_fields).encode()
        try:
            target = f"{self._prefix}{path}?{self._query}"
            self._connection.request(method, target, data, self._headers)
            response = self._connection.getresponse()
            text = response.read()
        except (OSError, http.client.HTTPException) as error:
            self._connection.close()
            raise UnavailableError(
                "unreachable",
                f"no answer from {self._url} ({error}); "
                "start the service with `raise-scheduler serve`, or mend --url",
            ) from error
        self._has_answered = True
        kind = UnavailableError if response.status in (502, 503, 504) else SchedulerError
        try:
            answer = json.loads(text)
            if response.status == 200:
                return answer
            code, detail = answer["code"], answer["detail"]
        except (ValueError, KeyError, TypeError):
            code, detail = "unexpected_answer", f"is {self._url} a raise-scheduler service?"
        raise kind(code, f"{method} {path} got {response.status}: {detail}")
