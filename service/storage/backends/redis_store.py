"""The production store: for each pool, two Redis streams and its snapshots."""

import json
import uuid
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import redis

from service.storage.backends.redis_connections import RedisConnections
from service.storage.base import (
    FIRST_FORMAT,
    NO_TRANSITIONS,
    FencedError,
    Rows,
    Snapshot,
    Store,
    StoreError,
    Transitions,
    check_format,
    out_of_sequence,
)

# The parts of a snapshot that is never finished expire after this long.
_UNFINISHED_SNAPSHOT_SECONDS = 60
META = "raise:meta"
# By pool: the number of its last journal entry, and its lease.
HEADS, LEASES = "raise:pools", "raise:leases"
# By replica: its heartbeat, as JSON that says when it `expires`.
REPLICAS = "raise:replicas"
_FENCED = -1

# Redis refuses a script for want of memory only at its first write, and never a deletion. So a
# script that starts with this, which deletes nothing, can write its few bytes to a full Redis.
EVEN_WHEN_FULL = "redis.call('HDEL', KEYS[1], '')"
_INITIALISE = f"""{EVEN_WHEN_FULL}
redis.call('HSETNX', KEYS[1], 'format', ARGV[1])
redis.call('HSETNX', KEYS[1], 'id', ARGV[2])
"""
_RAISE_FORMAT = """
if tonumber(redis.call('HGET', KEYS[1], 'format') or 0) < tonumber(ARGV[1]) then
    redis.call('HSET', KEYS[1], 'format', ARGV[1])
end
"""
_SET_META = EVEN_WHEN_FULL + "redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])"
# Add numbered rows to a stream. With a second key, also move the pool's head.
_LOAD = """
for i = 2, #ARGV, 2 do redis.call('XADD', KEYS[1], ARGV[i] .. '-0', 'data', ARGV[i + 1]) end
if KEYS[2] then redis.call('HSET', KEYS[2], ARGV[1], ARGV[#ARGV - 1]) end
"""
# Refuse a writer whose lease is stale. Lua does not roll back, so each script checks first.
_FENCE = """
local lease = redis.call('HGET', KEYS[2], ARGV[1])
if ARGV[2] ~= '' and lease and lease ~= ARGV[2] then return -1 end
"""
# Append an entry and its transitions if the entry is next. Return the previous head.
_APPEND = f"""{_FENCE}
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
_DELETE = f"""{_FENCE}
for _, parts in ipairs(redis.call('HVALS', KEYS[5])) do redis.call('UNLINK', parts) end
redis.call('UNLINK', KEYS[3], KEYS[4], KEYS[5])
redis.call('HDEL', KEYS[1], ARGV[1])
redis.call('HDEL', KEYS[2], ARGV[1])
return 0
"""
_ADD_PART = """
redis.call('RPUSH', KEYS[1], ARGV[1])
return redis.call('EXPIRE', KEYS[1], ARGV[2])
"""
# Make the parts a snapshot, if they are whole and the journal still has their last entry.
_COMMIT_SNAPSHOT = """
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

    def __init__(self, url: str, may_create: bool = True) -> None:
        self._connections = RedisConnections(url)
        self._user = uuid.uuid4().hex
        try:
            self.id = self._prepare(may_create)
        except StoreError:
            self.close()
            raise

    def heads(self) -> dict[str, int]:
        return {name.decode(): int(head) for name, head in self.call("HGETALL", HEADS).items()}

    def count_running_replicas(self) -> int:
        """Count the servers whose heartbeat has not expired, by Redis's own clock."""
        seconds, microseconds = self.call("TIME")
        now = seconds + microseconds / 1e6
        return sum(json.loads(entry)["expires"] > now for entry in self.call("HVALS", REPLICAS))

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

    def load_entries(self, pool: str, rows: Rows) -> None:
        self.run(_LOAD, [_journal_key(pool), HEADS], [pool, *chain(*rows)])

    def load_transitions(self, pool: str, rows: Rows) -> None:
        self.run(_LOAD, [_transitions_key(pool)], [pool, *chain(*rows)])

    def entries(self, pool: str, after: int, limit: int) -> list[tuple[int, bytes]]:
        return self._read(_journal_key(pool), after, limit)

    def transitions(self, pool: str, after: int, limit: int) -> list[tuple[int, bytes]]:
        return self._read(_transitions_key(pool), after, limit)

    def transition_range(self, pool: str) -> range:
        key = _transitions_key(pool)
        with self._connections.client() as client:
            # A full Redis refuses a transaction, even one that only reads.
            ends = client.pipeline(transaction=False).xrange(key, count=1).xrevrange(key, count=1)
            oldest, newest = ends.execute()
        if not (oldest and newest):
            return range(0)
        return range(_number(oldest[0][0]), _number(newest[0][0]) + 1)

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
                self.run(_ADD_PART, [key], [part, _UNFINISHED_SNAPSHOT_SECONDS])
        except StoreError:
            self.call("UNLINK", key)  # It may hold the last of Redis's memory.
            raise
        arguments = [snapshot.sequence, snapshot.base, snapshot.last_entry, len(parts)]
        self.run(_COMMIT_SNAPSHOT, [_journal_key(pool), _snapshots_key(pool), key], arguments)

    def delete(self, pool: str, lease: str = "") -> None:
        self._run_fenced(_DELETE, pool, lease, [])

    def probe(self, size: int = 0) -> None:
        self._connections.refuse_during_failover()
        self.call("SET", "raise:probe", bytes(size), "PX", 1000)

    def format_version(self) -> int:
        return int(self.meta("format") or FIRST_FORMAT)

    def require_format(self, version: int) -> None:
        self.run(_RAISE_FORMAT, [META], [version])

    def meta(self, key: str) -> str:
        return bytes(self.call("HGET", META, key) or b"").decode()

    def set_meta(self, key: str, value: str) -> None:
        self.run(_SET_META, [META], [key, value])

    def risks(self) -> list[str]:
        # Managed services hide CONFIG, and some of them INFO or a part of it.
        info = {}
        with self._connections.client() as client, suppress(redis.ResponseError):
            info = client.info()
        risks = []
        if not info.get("aof_enabled", True):
            risks.append(
                "Redis has its append-only file off, so its restart would lose the journal; "
                "set 'appendonly yes'"
            )
        if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
            # Of our keys, only an unfinished snapshot and a learner's reservation expire.
            is_volatile = policy.startswith("volatile")
            loss = "a snapshot that is being written" if is_volatile else "the journal and models"
            risks.append(
                f"Redis has the policy {policy}, so when it is full it may evict {loss}; "
                "set 'maxmemory-policy noeviction'"
            )
        return risks

    def reserve(self, job: str, seconds: float) -> bool:
        return bool(self.run(_RESERVE, [f"raise:job:{job}"], [self._user, int(1000 * seconds)]))

    def call(self, *command: object) -> Any:
        with self._connections.client() as client:
            return client.execute_command(*command)

    def run(self, script: str, keys: Sequence[str], arguments: Sequence[object]) -> Any:
        return self._connections.run(script, len(keys), *keys, *arguments)

    def close(self) -> None:
        self._connections.close()

    def _prepare(self, may_create: bool) -> str:
        check_format(self.format_version(), "the data in Redis")
        if not self.meta("id"):
            if not may_create:
                raise StoreError(
                    "this Redis database has no store; check the URL, and its database's number"
                )
            self.run(_INITIALISE, [META], [FIRST_FORMAT, uuid.uuid4().hex])
        return self.meta("id")

    def _run_fenced(self, script: str, pool: str, lease: str, arguments: Sequence[object]) -> int:
        keys = [HEADS, LEASES, _journal_key(pool), _transitions_key(pool), _snapshots_key(pool)]
        result = self._connections.write(script, len(keys), *keys, pool, lease, *arguments)
        if result == _FENCED:
            raise FencedError(f"another replica has taken over pool {pool!r}; send it again")
        return int(result)

    def _read(self, key: str, after: int, limit: int) -> list[tuple[int, bytes]]:
        with self._connections.client() as client:
            rows = client.xrange(key, min=after + 1, count=limit)
        return [(_number(entry_id), fields[b"data"]) for entry_id, fields in rows]


def _journal_key(pool: str) -> str:
    return f"raise:journal:{pool}"


def _transitions_key(pool: str) -> str:
    return f"raise:transitions:{pool}"


def _snapshots_key(pool: str) -> str:
    return f"raise:snapshots:{pool}"


def _number(entry_id: bytes) -> int:
    return int(entry_id.partition(b"-")[0])
