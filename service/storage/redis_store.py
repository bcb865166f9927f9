"""The production store: two Redis streams for each pool."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from service.storage.base import (
    FORMAT_VERSION,
    NO_TRANSITIONS,
    Store,
    StoreError,
    Transitions,
    check_format,
    out_of_sequence,
)

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 1.0
_META = "raise:meta"
# Each pool's name, and the number of its last journal entry.
_HEADS = "raise:pools"

# Lua does not roll back, so the check comes before any write. It returns the previous head.
_APPEND = """
local last = tonumber(redis.call('HGET', KEYS[1], ARGV[1]) or 0)
if last ~= ARGV[2] - 1 then return last end
redis.call('XADD', KEYS[2], ARGV[2] .. '-0', 'data', ARGV[3])
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
for i = 5, #ARGV, 2 do
    redis.call('XADD', KEYS[3], 'MINID', ARGV[4], ARGV[i] .. '-0', 'data', ARGV[i + 1])
end
return last
"""


class RedisStore(Store):
    kind = "redis"

    def __init__(self, url: str) -> None:
        try:
            # No blind retries: a write that timed out may have landed, and the caller checks.
            self._redis: Any = redis.Redis.from_url(
                url,
                socket_timeout=_TIMEOUT_SECONDS,
                socket_connect_timeout=_TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 0),
                protocol=2,
            )
        except ValueError as error:
            raise StoreError(f"cannot read the Redis URL: {error}") from None
        self._append = self._redis.register_script(_APPEND)
        try:
            self.id = self._prepare()
        except StoreError:
            self.close()
            raise

    def pools(self) -> list[str]:
        with _translated_errors():
            return sorted(name.decode() for name in self._redis.hkeys(_HEADS))

    def append(
        self, pool: str, sequence: int, entry: bytes, transitions: Transitions = NO_TRANSITIONS
    ) -> None:
        arguments: list[str | int | bytes] = [pool, sequence, entry, transitions.drop_through + 1]
        for numbered in transitions.numbered:
            arguments += numbered
        with _translated_errors():
            last = self._append([_HEADS, _journal_key(pool), _transitions_key(pool)], arguments)
        if last != sequence - 1:
            raise out_of_sequence(pool, sequence, last)

    def entries(self, pool: str, after: int, limit: int) -> list[tuple[int, bytes]]:
        return self._read(_journal_key(pool), after, limit)

    def transitions(self, pool: str, after: int, limit: int) -> list[tuple[int, bytes]]:
        return self._read(_transitions_key(pool), after, limit)

    def transition_range(self, pool: str) -> range:
        key = _transitions_key(pool)
        with _translated_errors():
            oldest, newest = (
                self._redis.pipeline().xrange(key, count=1).xrevrange(key, count=1).execute()
            )
        return range(_number(oldest[0][0]), _number(newest[0][0]) + 1) if oldest else range(0)

    def ping(self) -> None:
        with _translated_errors():
            self._redis.ping()

    def close(self) -> None:
        self._redis.close()

    def _prepare(self) -> str:
        with _translated_errors():
            self._redis.hsetnx(_META, "format", FORMAT_VERSION)
            check_format(int(self._redis.hget(_META, "format")), "the data in Redis")
            self._redis.hsetnx(_META, "id", uuid.uuid4().hex)
            # Hosted services may refuse INFO.
            with suppress(redis.ResponseError):
                if not self._redis.info("persistence").get("aof_enabled", True):
                    logger.warning(
                        "Redis has its append-only file off, so its restart would lose the "
                        "journal; set 'appendonly yes'"
                    )
            return str(self._redis.hget(_META, "id").decode())

    def _read(self, key: str, after: int, limit: int) -> list[tuple[int, bytes]]:
        with _translated_errors():
            rows = self._redis.xrange(key, min=after + 1, count=limit)
        return [(_number(entry_id), fields[b"data"]) for entry_id, fields in rows]


def _journal_key(pool: str) -> str:
    return f"raise:journal:{pool}"


def _transitions_key(pool: str) -> str:
    return f"raise:transitions:{pool}"


def _number(entry_id: bytes) -> int:
    return int(entry_id.partition(b"-")[0])


@contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except redis.RedisError as error:
        raise StoreError(f"cannot use Redis: {error}") from error
