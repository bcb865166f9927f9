"""What both clients share, without any I/O: settings, failover, deadlines, retries and errors."""

import json
import random
import time
from collections.abc import Mapping, Sequence
from math import inf
from typing import Any, Generic, NamedTuple
from urllib.parse import quote, urlencode, urlsplit

from raise_client import _errors as errors
from raise_client._calls import Answer, Call

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_MAX_REDIRECTS = 3
_RETRYABLE = (429, 502, 503, 504)
_REFUSALS: dict[int, type[errors.RefusedError]] = {
    401: errors.UnauthorizedError,
    403: errors.UnauthorizedError,
    404: errors.NotFoundError,
    409: errors.ConflictError,
}


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class Endpoint:
    """A client's checked settings, and the URL of the replica that it now uses."""

    def __init__(
        self, url: str | Sequence[str], pool: str, api_key: str | None, timeout: float, retries: int
    ) -> None:
        self.urls = [_checked(each) for each in ([url] if isinstance(url, str) else url)]
        if not (self.urls and pool and 0 < timeout < inf and retries >= 0):
            raise errors.ConfigurationError(
                "invalid_setting",
                "give at least one URL, a pool's name, a timeout above 0 and retries from 0",
            )
        self.headers = {"Content-Type": "application/json"}
        if api_key:
            if not api_key.isprintable():
                raise errors.ConfigurationError(
                    "invalid_api_key", "the API key has a line break in it"
                )
            self.headers["Authorization"] = f"Bearer {api_key}"
        self.query = urlencode({"pool": pool}, errors="replace")
        self.timeout = timeout
        self.retries = retries
        self.url = self.urls[0]
        self._index = 0

    def fail_over_from(self, url: str) -> None:
        if url == self.url:  # Another thread may have moved on already.
            self._index = self.urls.index(url) + 1 if url in self.urls else self._index + 1
            self.url = self.urls[self._index % len(self.urls)]


class BaseClient:
    def __init__(
        self,
        url: str | Sequence[str],
        *,
        pool: str = "default",
        api_key: str | None = None,
        timeout: float = 10.0,
        retries: int = 10,
    ) -> None:
        self._endpoint = Endpoint(url, pool, api_key, timeout, retries)


class Exchange(Generic[Answer]):
    """One call, over as many attempts as it takes. Every route is safe to repeat."""

    answer: Answer

    def __init__(self, endpoint: Endpoint, call: Call[Answer]) -> None:
        self._endpoint = endpoint
        self._call = call
        self._timeout = endpoint.timeout if call.timeout is None else call.timeout
        # The time for which the service holds an attempt open does not count against it.
        self._deadline = time.monotonic() + self._timeout
        self._sent_at = 0.0
        self._failures = self._redirects = 0
        self._url = endpoint.url

    def next_attempt(self) -> tuple[str, float]:
        """Return the next attempt's URL, and the seconds left until the deadline."""
        self._url, self._sent_at = self._endpoint.url, time.monotonic()
        seconds = self._deadline + self._call.wait - self._sent_at
        if not seconds > 0:
            raise self.deadline_error()
        more = f"&{urlencode(self._call.query, errors='replace')}" if self._call.query else ""
        return f"{self._url}{self._call.path}?{self._endpoint.query}{more}", seconds

    @property
    def is_late(self) -> bool:
        return time.monotonic() >= self._deadline + self._call.wait

    def deadline_error(self) -> errors.DeadlineError:
        self._endpoint.fail_over_from(self._url)
        seconds = self._timeout + self._call.wait
        return errors.DeadlineError(
            "deadline", f"no answer from {self._url} to {self._call.path} in {seconds:g} s"
        )

    def pause_after_failure(self, cause: Exception) -> float:
        """Return the seconds to wait before the next attempt, or raise if there is to be none."""
        self._discount_wait()
        failure = errors.UnavailableError("unreachable", f"no answer from {self._url} ({cause})")
        failure.__cause__ = cause
        return self._pause_after(failure)

    def pause_after_reply(self, reply: Reply) -> float | None:
        """Set `answer` and return None, or return the seconds until a retry, or raise."""
        self._discount_wait()
        if reply.status == 307 and self._follow(reply.headers.get("Location", "")):
            return 0.0
        try:
            body: Any = json.loads(reply.body)
            if reply.status == 200:
                self.answer = body
                return None
            code, detail, reasons = body["code"], body["detail"], body.get("reasons")
        except (ValueError, KeyError, TypeError):
            code, reasons = "unexpected_answer", None
            detail = f"{self._url} answered {reply.status}; is it a raise-scheduler service?"
        if 400 <= reply.status < 500 and reply.status not in _RETRYABLE:
            kind = _REFUSALS.get(reply.status, errors.InvalidRequestError)
            raise kind(code, detail, reply.status, reasons)
        failure = errors.UnavailableError(code, detail, reply.status)
        if reply.status not in (307, *_RETRYABLE):
            raise failure
        wait = reply.headers.get("Retry-After", "")
        return self._pause_after(failure, int(wait) if wait.isdecimal() else 0)

    def _discount_wait(self) -> None:
        self._deadline += min(time.monotonic() - self._sent_at, self._call.wait)

    def _follow(self, location: str) -> bool:
        owner, found, _ = location.rpartition(f"{self._call.path}?")
        # The key must not go from an encrypted address to a plain one.
        schemes = "https://" if self._url.startswith("https:") else ("http://", "https://")
        if not (found and owner.startswith(schemes)) or self._redirects == _MAX_REDIRECTS:
            return False
        self._endpoint.url = owner
        self._redirects += 1
        return True

    def _pause_after(self, failure: errors.UnavailableError, asked: float = 0) -> float:
        self._endpoint.fail_over_from(self._url)
        backoff = min(_FIRST_PAUSE * 2 ** min(self._failures, 8), _LONGEST_PAUSE)
        pause = max(asked, backoff * random.SystemRandom().uniform(0.5, 1))
        self._failures, self._redirects = self._failures + 1, 0
        if self._failures > self._endpoint.retries or time.monotonic() + pause >= self._deadline:
            raise failure
        return pause


def _checked(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("it must start with http:// or https://, and name a host")
        if any(character.isspace() for character in parts.netloc):
            raise ValueError("its host has a space in it")
    except ValueError as error:
        raise errors.ConfigurationError(
            "invalid_url", f"cannot use the URL {url!r}: {error}"
        ) from None
    if parts.username is not None or parts.query:
        raise errors.ConfigurationError(
            "invalid_url", "the URL must have no password or query; use api_key and pool"
        )
    return f"{parts.scheme}://{parts.netloc}{quote(parts.path.rstrip('/'), safe='/%')}"
