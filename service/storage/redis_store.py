"""The production store: for each pool, two Redis streams and its snapshots."""

import hashlib
import logging
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from threading import Lock
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError
from redis.retry import Retry

from service.storage.base import (
    FORMAT_VERSION,
    NO_TRANSITIONS,
    FencedError,
    Snapshot,
    Store,
    StoreError,
    Transitions,
    check_format,
    out_of_sequence,
)

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 1.0
# A snapshot that is never finished goes by itself.
_DRAFT_SECONDS = 60
META = "raise:meta"
# By pool: the number of its last journal entry, and its lease.
HEADS, LEASES = "raise:pools", "raise:leases"
_FENCED = -1

# Lua does not roll back, so each script checks before it writes. Redis refuses a script for want
# of memory only at its first write.
_FENCE = """
local lease = redis.call('HGET', KEYS[2], ARGV[1])
if ARGV[2] ~= '' and lease and lease ~= ARGV[2] then return -1 end
"""
# It returns the previous head.
_APPEND = (
    _FENCE
    + """
local last = tonumber(redis.call('HGET', KEYS[1], ARGV[1]) or 0)
if last ~= ARGV[3] - 1 then return last end
redis.call('XADD', KEYS[3], ARGV[3] .. '-0', 'data', ARGV[4])
redis.call('HSET', KEYS[1], ARGV[1], ARGV[3])
if ARGV[2] ~= '' and not lease then redis.call('HSET', KEYS[2], ARGV[1], ARGV[2]) end
for i = 6, #ARGV, 2 do
    redis.call('XADD', KEYS[4], 'MINID', ARGV[5], ARGV[i] .. '-0', 'data', ARGV[i + 1])
end
return last
"""
)
_DELETE = (
    _FENCE
    + """
for _, parts in ipairs(redis.call('HVALS', KEYS[5])) do redis.call('UNLINK', parts) end
redis.call('UNLINK', KEYS[3], KEYS[4], KEYS[5])
redis.call('HDEL', KEYS[1], ARGV[1])
redis.call('HDEL', KEYS[2], ARGV[1])
return 0
"""
)
_ADD_PART = """
redis.call('RPUSH', KEYS[1], ARGV[1])
return redis.call('EXPIRE', KEYS[1], ARGV[2])
"""
_ADOPT_SNAPSHOT = """
local journal, index, parts, sequence, base = KEYS[1], KEYS[2], KEYS[3], ARGV[1], ARGV[2]
local last = redis.call('XRANGE', journal, sequence, sequence)[1]
if not last or last[2][2] ~= ARGV[3] or redis.call('LLEN', parts) ~= tonumber(ARGV[4]) then
    return redis.call('UNLINK', parts)
end
for _, other in ipairs(redis.call('HKEYS', index)) do
    if other ~= base then
        redis.call('UNLINK', redis.call('HGET', index, other))
        redis.call('HDEL', index, other)
    end
end
redis.call('PERSIST', parts)
redis.call('HSET', index, sequence, parts)
return redis.call('XTRIM', journal, 'MINID', base)
"""
_RESERVE = """
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1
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
        except (ValueError, TypeError):
            # The reason may quote a part of the password.
            raise StoreError(
                "cannot read the Redis URL; write it as redis://:PASSWORD@HOST:PORT/DB, or with "
                "rediss:// or unix://, and percent-encode the password"
            ) from None
        self._scripts: dict[str, Any] = {}
        # For writes to the journal. Through the client and its pool, one takes twice as long.
        self._writer: Any = self._redis.connection_pool.make_connection()
        self._writing, self._is_closed = Lock(), False
        self._user = uuid.uuid4().hex
        try:
            self.id = self._prepare()
        except StoreError:
            self.close()
            raise

    def pools(self) -> list[str]:
        with _translated_errors():
            return sorted(name.decode() for name in self._redis.hkeys(HEADS))

    def append(
        self,
        pool: str,
        sequence: int,
        entry: bytes,
        transitions: Transitions = NO_TRANSITIONS,
        lease: str = "",
    ) -> None:
        arguments: list[int | bytes] = [sequence, entry, transitions.drop_through + 1]
        for numbered in transitions.numbered:
            arguments += numbered
        last = self._run_fenced(_APPEND, pool, lease, arguments)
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

    def snapshots(self, pool: str) -> list[int]:
        return sorted(map(int, self.call("HKEYS", _snapshots_key(pool))))

    def snapshot(self, pool: str, sequence: int) -> bytes:
        key = self.call("HGET", _snapshots_key(pool), sequence)
        count = self.call("LLEN", key) if key else 0
        return b"".join(self.call("LINDEX", key, place) or b"" for place in range(count))

    def save_snapshot(self, pool: str, snapshot: Snapshot) -> None:
        key, parts = f"raise:snapshot-parts:{uuid.uuid4().hex}", snapshot.parts()
        try:
            for part in parts:
                self.run(_ADD_PART, [key], [part, _DRAFT_SECONDS])
        except StoreError:
            self.call("UNLINK", key)  # It may hold the last of Redis's memory.
            raise
        arguments = [snapshot.sequence, snapshot.base, snapshot.last_entry, len(parts)]
        self.run(_ADOPT_SNAPSHOT, [_journal_key(pool), _snapshots_key(pool), key], arguments)

    def delete(self, pool: str, lease: str = "") -> None:
        self._run_fenced(_DELETE, pool, lease, [])

    def probe(self, size: int = 0) -> None:
        self.call("SET", "raise:probe", bytes(size), "PX", 1000)

    def reserve(self, job: str, seconds: float) -> bool:
        return bool(self.run(_RESERVE, [f"raise:job:{job}"], [self._user, int(1000 * seconds)]))

    def call(self, *command: object) -> Any:
        with _translated_errors():
            return self._redis.execute_command(*command)

    def run(self, script: str, keys: Sequence[str], arguments: Sequence[object]) -> Any:
        if script not in self._scripts:
            self._scripts[script] = self._redis.register_script(script)
        with _translated_errors():
            return self._scripts[script](keys, arguments)

    def close(self) -> None:
        with self._writing:
            self._is_closed = True
            self._writer.disconnect()
        self._redis.close()

    def _prepare(self) -> str:
        with _translated_errors():
            check_format(int(self._redis.hget(META, "format") or 0), "the data in Redis")
            if not self._redis.hexists(META, "id"):
                self._redis.hsetnx(META, "format", FORMAT_VERSION)
                self._redis.hsetnx(META, "id", uuid.uuid4().hex)
            # Hosted services may refuse INFO.
            with suppress(redis.ResponseError):
                if not self._redis.info("persistence").get("aof_enabled", True):
                    logger.warning(
                        "Redis has its append-only file off, so its restart would lose the "
                        "journal; set 'appendonly yes'"
                    )
            return str(self._redis.hget(META, "id").decode())

    def _run_fenced(self, script: str, pool: str, lease: str, arguments: Sequence[object]) -> int:
        keys = [HEADS, LEASES, _journal_key(pool), _transitions_key(pool), _snapshots_key(pool)]
        with self._writing, _translated_errors():
            result = self._evaluate(script, len(keys), *keys, pool, lease, *arguments)
        if result == _FENCED:
            raise FencedError(f"another replica has taken over pool {pool!r}; send it again")
        return int(result)

    def _evaluate(self, script: str, *arguments: object) -> Any:
        writer = self._writer
        if self._is_closed:  # A request's thread can outlast the server's stop.
            raise StoreError("the server is stopping; send it again")
        # An idle connection has something to read only if Redis has closed it.
        try:
            is_stale = writer.is_connected and writer.can_read()
        except redis.ConnectionError:
            is_stale = True
        if is_stale:
            writer.disconnect()
        try:
            writer.send_command("EVALSHA", _digest(script), *arguments)
            return writer.read_response()
        except NoScriptError:
            writer.send_command("EVAL", script, *arguments)
            return writer.read_response()

    def _read(self, key: str, after: int, limit: int) -> list[tuple[int, bytes]]:
        with _translated_errors():
            rows = self._redis.xrange(key, min=after + 1, count=limit)
        return [(_number(entry_id), fields[b"data"]) for entry_id, fields in rows]


@cache
def _digest(script: str) -> str:
    return hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()


def _journal_key(pool: str) -> str:
    return f"raise:journal:{pool}"


def _transitions_key(pool: str) -> str:
    return f"raise:transitions:{pool}"


def _snapshots_key(pool: str) -> str:
    return f"raise:snapshots:{pool}"


def _number(entry_id: bytes) -> int:
    return int(entry_id.partition(b"-")[0])


@contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except redis.RedisError as error:
        raise StoreError(f"cannot use Redis: {error}") from error
