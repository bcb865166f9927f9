"""A client that reads Airflow's REST API: version 2 in Airflow 3, and version 1 in Airflow 2."""

import json
import re
from base64 import b64encode
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

import urllib3
from urllib3.exceptions import HTTPError, LocationValueError, MaxRetryError
from urllib3.util import Url, parse_url

from service.core.errors import InvalidInputError

CONNECTIONS = 4
TIMEOUT = urllib3.Timeout(connect=10, read=120)
# A redirect is never followed, since it could take the credentials to another host.
RETRIES = urllib3.Retry(
    total=2,
    redirect=False,
    status_forcelist=(429, 502, 503, 504),
    backoff_factor=0.5,
    raise_on_status=False,
    respect_retry_after_header=False,
)

_PAGE = 100
_MAX_ANSWER_BYTES = 64 * 2**20
# What follows Airflow's own address in one that is copied from its API or from a browser.
_ROUTE = re.compile(r"/(api/v[12]|home|dags)(/.*)?$")


class NotFoundError(InvalidInputError):
    """Airflow has no such DAG, run or route."""


class AirflowClient:
    """No error quotes a credential or an answer, which could repeat one."""

    def __init__(self, url: str, token: str | None, user: str | None, password: str | None) -> None:
        parts = _parse(url)
        path = _ROUTE.sub("", parts.path or "").rstrip("/")
        self.url = Url(parts.scheme, None, parts.host, parts.port, path).url
        if parts.auth and not user:
            user, _, password = (unquote(each) for each in parts.auth.partition(":"))
        self._token, self._user, self._password = (token or "").strip(), user, password or ""
        if not (self._token.isascii() and self._token.isprintable()):
            raise self._error("airflow_unauthorized", "takes no token with such characters")
        self._http = urllib3.PoolManager(maxsize=CONNECTIONS, timeout=TIMEOUT, retries=RETRIES)
        self._headers = {"Accept": "application/json"}
        self.version = 2

    def close(self) -> None:
        self._http.clear()

    def connect(self) -> None:
        """Find the API's version, and log in."""
        if self._token:
            self._headers["Authorization"] = f"Bearer {self._token.removeprefix('Bearer ')}"
        elif self._user:
            pair = f"{self._user}:{self._password}".encode(errors="surrogateescape")
            self._headers["Authorization"] = f"Basic {b64encode(pair).decode()}"
        for version in (2, 1):
            try:
                if "version" in self._call("GET", f"/api/v{version}/version"):
                    break
            except NotFoundError:
                continue
        else:
            raise self._error("not_airflow", "has no REST API of Airflow 2 or 3; check the address")
        self.version = version
        if version == 2 and self._user and not self._token:
            login = {"username": self._user, "password": self._password}
            token = self._call("POST", "/auth/token", json=login).get("access_token")
            if not (isinstance(token, str) and token.isascii() and token.isprintable()):
                raise self._error("airflow_unauthorized", "gave no token for the login; give one")
            self._headers["Authorization"] = f"Bearer {token}"

    def get(self, path: str, query: Mapping[str, str] | None = None) -> dict[str, Any]:
        return self._call("GET", f"/api/v{self.version}/{path}", fields=query)

    def items(self, path: str, kind: str, query: Mapping[str, str]) -> Iterator[Any]:
        """Yield the items of every page. The server may make pages shorter than was asked."""
        offset, previous = 0, None
        while True:
            page = self.get(path, {**query, "limit": str(_PAGE), "offset": str(offset)})
            items, total = page.get(kind), page.get("total_entries")
            if not isinstance(items, list) or (items and items == previous):
                raise self._error("not_airflow", f"does not list {kind} in pages at {path}")
            yield from items
            offset, previous = offset + len(items), items
            if not items or (isinstance(total, int) and offset >= total):
                return

    def _call(self, method: str, path: str, **arguments: Any) -> dict[str, Any]:
        try:
            response = self._http.request(
                method,
                self.url + path,
                headers=self._headers,
                redirect=False,
                preload_content=False,
                **arguments,
            )
            data = response.read(_MAX_ANSWER_BYTES + 1)
        except HTTPError as error:
            problem = f"cannot be reached: {_reason(error)}"
            raise self._error("airflow_unreachable", problem) from None
        if len(data) > _MAX_ANSWER_BYTES:
            response.close()
            raise self._error("not_airflow", f"answers {path} with over 64 MiB")
        self._check_status(response.status, path)
        try:
            answer = json.loads(data)
        except (ValueError, RecursionError):
            answer = None
        if not isinstance(answer, dict):
            raise NotFoundError("not_airflow", f"{self.url} does not answer {path} with JSON")
        return answer

    def _check_status(self, status: int, path: str) -> None:
        if status in (401, 403):
            advice = "give a token, or a user and a password"
            if "Authorization" in self._headers:
                advice = (
                    "check the credentials, and that they may read DAGs, runs and task instances. "
                    "Airflow 2 needs basic_auth among its auth_backends"
                )
            raise self._error("airflow_unauthorized", f"refuses {path} with {status}; {advice}")
        if status in (404, 410):
            raise NotFoundError("not_airflow", f"{self.url} has no {path}")
        if 300 <= status < 400:
            advice = "give the address that it leads to, as with https, or else a token"
            raise self._error("not_airflow", f"redirects {path}, which is not followed; {advice}")
        if status >= 400:
            raise self._error("airflow_failed", f"answers {path} with the status {status}")

    def _error(self, code: str, problem: str) -> InvalidInputError:
        return InvalidInputError(code, f"Airflow at {self.url} {problem}")


def _parse(url: str) -> Url:
    try:
        parts = parse_url(url.strip())
    except LocationValueError:
        parts = Url()
    # An `@` after the host belongs to a password with a `/` in it.
    if parts.scheme not in ("http", "https") or not parts.host or "@" in parts.request_uri:
        raise InvalidInputError(
            "invalid_url", "Airflow's address is not a URL; write it as https://airflow.example.org"
        )
    return parts


def _reason(error: HTTPError) -> str:
    reason = error.reason if isinstance(error, MaxRetryError) else error
    if reason and isinstance(reason.__cause__, OSError) and reason.__cause__.strerror:
        return reason.__cause__.strerror
    if isinstance(reason, urllib3.exceptions.TimeoutError):
        return "it does not answer in time"
    if isinstance(reason, urllib3.exceptions.SSLError):
        return f"{reason}; for a private certificate authority, set SSL_CERT_FILE"
    return "the connection broke, or it does not speak HTTP"
