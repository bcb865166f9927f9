"""Leases, which say which server may write to which pool.

In Redis, a lease is "REPLICA:EPOCH", and lasts for as long as that replica sends heartbeats. Every
write names its lease, so a write from a replica that was only paused is refused.
"""

import threading
import time
import uuid
from contextlib import suppress
from typing import Any

from service.core.errors import SchedulerError
from service.storage.backends.redis_store import (
    EVEN_WHEN_FULL,
    HEADS,
    LEASES,
    META,
    REPLICAS,
    RedisStore,
)
from service.storage.base import FIRST_FORMAT, FencedError, Store, StoreError

LEASE_SECONDS = 4.0

# Redis's own clock decides who is alive, so the replicas' clocks need not agree.
_COMMON = """
local replicas, leases, heads, meta, me = KEYS[1], KEYS[2], KEYS[3], KEYS[4], ARGV[1]
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local function alive(id)
    local entry = id and redis.call('HGET', replicas, id)
    entry = entry and cjson.decode(entry)
    return entry and entry.expires > now and entry
end
local function holder(lease) return lease and string.match(lease, '^[^:]+') end
local function grant(pool, id)
    local lease = id .. ':' .. redis.call('HINCRBY', meta, 'epoch', 1)
    redis.call('HSET', leases, pool, lease)
    return lease
end
"""
# Record our heartbeat, share out dead replicas' pools, and hand one on if we have too many.
# It returns the number of replicas, and then each pool with its lease.
_HEARTBEAT = """
local url, seat, seconds, is_new = ARGV[2], ARGV[3], ARGV[4], ARGV[5] == '1'
redis.call('HSET', replicas, me, cjson.encode({url = url, seat = seat, expires = now + seconds}))
redis.call('HSETNX', meta, 'format', ARGV[6])
redis.call('HSETNX', meta, 'id', ARGV[7])
local counts, result = {}, {0}
for _, id in ipairs(redis.call('HKEYS', replicas)) do
    local entry = alive(id)
    -- We have its address or its folder, so it is our predecessor, and has ended.
    local is_replaced = is_new and id ~= me and entry and (entry.url == url or entry.seat == seat)
    if entry and not is_replaced then
        counts[id], result[1] = 0, result[1] + 1
    else
        redis.call('HDEL', replicas, id)
    end
end
local function emptiest()
    local best = me
    for id, count in pairs(counts) do if count < counts[best] then best = id end end
    return best
end
local orphans, smallest, smallest_head = {}, nil, math.huge
local pools = redis.call('HGETALL', heads)
for i = 1, #pools, 2 do
    local id, head = holder(redis.call('HGET', leases, pools[i])), tonumber(pools[i + 1])
    if counts[id or ''] then counts[id] = counts[id] + 1 else table.insert(orphans, pools[i]) end
    if id == me and head < smallest_head then smallest, smallest_head = pools[i], head end
end
if smallest and counts[me] > counts[emptiest()] + 1 then
    counts[me] = counts[me] - 1
    table.insert(orphans, 1, smallest)
end
for _, pool in ipairs(orphans) do
    local id = emptiest()
    grant(pool, id)
    counts[id] = counts[id] + 1
end
for _, part in ipairs(redis.call('HGETALL', leases)) do table.insert(result, part) end
return result
"""
# It returns the pool's lease and its holder's URL, or nothing if there is no such pool.
_CLAIM = """
local pool = ARGV[2]
if redis.call('HEXISTS', heads, pool) == 0 then return {} end
local lease = redis.call('HGET', leases, pool)
local entry = alive(holder(lease))
if entry then return {lease, entry.url} end
if holder(lease) ~= me then lease = grant(pool, me) end
return {lease, ''}
"""


class PoolElsewhereError(SchedulerError):
    def __init__(self, pool: str, url: str) -> None:
        super().__init__(
            "pool_elsewhere", f"the replica at {url} serves pool {pool!r}; follow the redirect"
        )
        self.url = url


class Leases:
    """The leases of a store's only server, which owns every pool."""

    # The lease on a pool that this server creates.
    first_lease = ""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.replicas = 1
        self.all_pools = {*store.pools()}
        self._is_stale = False
        # Several threads may create and delete pools at once.
        self._listing = threading.Lock()

    def heartbeat(self) -> None:
        """Renew our leases. Another thread may call this."""

    def held(self) -> dict[str, str]:
        """Return our pools, each with its lease."""
        return dict.fromkeys(self.all_pools, self.first_lease)

    def claim(self, pool: str) -> str | None:
        """Return our lease, or None if there is no such pool. Raise if another replica has it."""
        if self._is_stale:
            with self._listing:
                self.all_pools, self._is_stale = {*self._store.pools()}, False
        return self.first_lease if pool in self.all_pools else None

    def record_created(self, pool: str) -> None:
        with self._listing:
            self.all_pools = self.all_pools | {pool}

    def record_deleted(self, pool: str) -> None:
        with self._listing:
            self.all_pools = self.all_pools - {pool}

    def mark_stale(self, pool: str) -> None:
        """Ask the store at the next claim. A failed write may have made, deleted or lost a pool."""
        self._is_stale = True

    def leave(self) -> None:
        """Let the others take over at once."""


class SharedLeases(Leases):
    """The leases of one of the replicas that share a Redis."""

    def __init__(self, store: RedisStore, url: str, location: str) -> None:
        """`location` is the host and data folder, which no two running replicas can share."""
        super().__init__(store)
        self._redis = store
        self._id = uuid.uuid4().hex[:12]
        self._url = url
        self._location = location
        self.first_lease = f"{self._id}:0"
        self._held: dict[str, str] = {}
        self._valid_until = 0.0
        self.heartbeat()

    def heartbeat(self) -> None:
        started, is_new = time.monotonic(), not self._valid_until
        identity = (self._url, self._location, LEASE_SECONDS, int(is_new))
        self.replicas, *rows = self._run(_HEARTBEAT, *identity, FIRST_FORMAT, self._store.id)
        leases = {
            p.decode(): lease.decode() for p, lease in zip(rows[::2], rows[1::2], strict=True)
        }
        self._held = {pool: lease for pool, lease in leases.items() if self._is_ours(lease)}
        self.all_pools = {*leases}
        self._valid_until = started + LEASE_SECONDS

    def held(self) -> dict[str, str]:
        return dict(self._held) if time.monotonic() < self._valid_until else {}

    def claim(self, pool: str) -> str | None:
        if time.monotonic() < self._valid_until and (lease := self._held.get(pool)):
            return lease
        found = [part.decode() for part in self._run(_CLAIM, pool)]
        if not found:
            return None
        if self._is_ours(found[0]):
            return str(found[0])
        if found[1] in (self._url, ""):
            raise FencedError(
                f"another replica with our own address has pool {pool!r}; "
                "give each its own --advertise-url"
            )
        raise PoolElsewhereError(pool, found[1])

    def record_deleted(self, pool: str) -> None:
        super().record_deleted(pool)
        self.mark_stale(pool)

    def mark_stale(self, pool: str) -> None:
        self._held.pop(pool, None)

    def leave(self) -> None:
        with suppress(StoreError):
            self._redis.call("HDEL", REPLICAS, self._id)

    def _is_ours(self, lease: str) -> bool:
        return lease.partition(":")[0] == self._id

    def _run(self, script: str, *arguments: object) -> Any:
        keys = [REPLICAS, LEASES, HEADS, META]
        # A pool needs an owner on a full Redis too, to be deleted.
        return self._redis.run(EVEN_WHEN_FULL + _COMMON + script, keys, [self._id, *arguments])
