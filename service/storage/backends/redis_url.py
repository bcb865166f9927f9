"""Parses and checks a Redis URL, which may list Sentinels. No error quotes a password."""

import logging
import re
from difflib import get_close_matches
from inspect import signature
from typing import Any, NamedTuple
from urllib.parse import SplitResult, parse_qs, unquote, urlsplit

from redis import Connection, ConnectionPool, RedisError, SSLConnection, UnixDomainSocketConnection
from redis.backoff import NoBackoff
from redis.connection import URL_QUERY_ARGUMENT_PARSERS, parse_url
from redis.retry import Retry

from service.storage.base import StoreError

logger = logging.getLogger(__name__)

_SENTINEL_SCHEME, _SENTINEL_PORT = "+sentinel", 26379
_SENTINEL_LOGIN = {"sentinel_username": "username", "sentinel_password": "password"}
_TIMEOUTS = {"socket_timeout": 1.0, "socket_connect_timeout": 1.0}
# The store reads bytes in the older protocol, whatever other users of the URL prefer.
_FIXED = {"protocol": 2, "decode_responses": False, "legacy_responses": True, "encoding": "utf-8"}
# redis-py passes an option on as text unless it has a parser for it. These are the ones that may be
# text, beside TLS's. The others need a Python object.
_TEXT_OPTIONS = {"host", "port", "path", "username", "password", "encoding_errors", "retry"}
_TEXT_OPTIONS |= {"client_name", "lib_name", "lib_version", *_FIXED}
_CLASS_OF = {"rediss": SSLConnection, "unix": UnixDomainSocketConnection}
_INVALID_URL = (
    "cannot read the Redis URL; write it as redis://:PASSWORD@HOST:PORT/DB, or with rediss:// or "
    "unix://, or as redis+sentinel://:PASSWORD@HOST:PORT,HOST:PORT/NAME/DB, and percent-encode the "
    "password"
)


class RedisUrl(NamedTuple):
    """A parsed URL. The options are a `ConnectionPool`'s; Sentinels supply its host and port."""

    options: dict[str, Any]
    sentinels: list[tuple[str, int]]
    sentinel_options: dict[str, Any]
    primary_name: str


def parse_redis_url(url: str, is_strict: bool = False) -> RedisUrl:
    """Parse a URL. Unless `is_strict`, a path that is no number is database 0, as in redis-py."""
    sentinels: list[tuple[str, int]] = []
    primary_name = ""
    try:
        parts = urlsplit(url)
        if parts.scheme.endswith(_SENTINEL_SCHEME):
            url, sentinels, primary_name = _without_sentinels(parts)
        given: dict[str, Any] = parse_url(url)  # type: ignore[no-untyped-call]
    except ValueError as error:
        # Other reasons may quote a part of the password.
        if option := re.match(r"Invalid value for ('\w+')", str(error)):
            raise _wrong_value(option[1]) from None
        raise StoreError(_INVALID_URL) from None
    known = _option_names(_CLASS_OF.get(urlsplit(url).scheme, Connection))
    _check_names(parts, known.union(_SENTINEL_LOGIN) if sentinels else known)
    login = {name: given.pop(key) for key, name in _SENTINEL_LOGIN.items() if key in given}
    _check_values(given)
    if parts.scheme != "unix" and urlsplit(url).path.strip("/") and "db" not in given:
        if is_strict:
            raise StoreError("the Redis URL's path must be a database's number, as in /0")
        logger.warning("the Redis URL's path is no database's number, so database 0 is used")
    # No blind retries: a write that timed out may have landed, and the caller checks.
    options = {**_TIMEOUTS, **given, **_FIXED, "retry": Retry(NoBackoff(), 0)}
    shared = {k: v for k, v in options.items() if k not in ("username", "password", "db")}
    return RedisUrl(options, sentinels, shared | login, primary_name)


def _without_sentinels(parts: SplitResult) -> tuple[str, list[tuple[str, int]], str]:
    """Split a URL of Sentinels into a plain one without a host, their addresses, and the name."""
    login, at, hosts = parts.netloc.rpartition("@")
    addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
    path = re.fullmatch(r"/([^/@]+)(/\d*)?", parts.path)
    if not (path and all(address.hostname for address in addresses)):
        raise ValueError
    scheme = parts.scheme.removesuffix(_SENTINEL_SCHEME)
    sentinels = [(str(each.hostname), each.port or _SENTINEL_PORT) for each in addresses]
    return f"{scheme}://{login}{at}{path[2] or ''}?{parts.query}", sentinels, unquote(path[1])


def _option_names(connection_class: type) -> set[str]:
    owners = [kind for kind in connection_class.__mro__ if "__init__" in vars(kind)]
    names = {name for kind in owners for name in signature(vars(kind)["__init__"]).parameters}
    usable = {*URL_QUERY_ARGUMENT_PARSERS, *_TEXT_OPTIONS}
    return {"max_connections", *(n for n in names if n in usable or n.startswith("ssl_"))}


def _check_names(parts: SplitResult, known: set[str]) -> None:
    """Refuse unknown options. redis-py would pass them on, and fail at the first command."""
    unknown = sorted(parse_qs(parts.query).keys() - known)
    # A password with a bare "/", "?" or "#" spills out of its place, and the "@" with it.
    spilled = parts.fragment + parts.query * bool(unknown) + parts.path * (parts.scheme != "unix")
    if "@" in spilled and (unknown or "@" not in parts.netloc):
        raise StoreError(_INVALID_URL)
    for name in unknown:
        advice = "remove it"
        if name.startswith("ssl") and not parts.scheme.startswith("rediss"):
            advice = "for TLS, start the URL with rediss://"
        elif close := get_close_matches(name, known, n=1, cutoff=0.8):
            advice = f"did you mean {close[0]!r}?"
        raise StoreError(f"the Redis URL has the unknown option {name!r}; {advice}")


def _check_values(given: dict[str, Any]) -> None:
    kind = given.get("connection_class", Connection)
    for name, value in given.items():
        try:
            ConnectionPool(**{"connection_class": kind, name: value}).make_connection()
        except (RedisError, ValueError, TypeError, AttributeError):
            raise _wrong_value(repr(name)) from None
        if name in _TIMEOUTS and not 0 < value < 1e6:
            raise _wrong_value(repr(name))


def _wrong_value(quoted_name: str) -> StoreError:
    return StoreError(f"the Redis URL's option {quoted_name} has a wrong value; mend or remove it")
