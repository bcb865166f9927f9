"""The connections to Redis's primary, which are made again after a failover."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from threading import Lock
from typing import Any

import redis
from redis.exceptions import NoScriptError, OutOfMemoryError

from service.storage.backends.redis_url import parse_redis_url
from service.storage.backends.sentinels import Sentinels
from service.storage.base import StoreError


class RedisConnections:
    """Thread-safe access to Redis, which raises every failure as a StoreError."""

    def __init__(self, url: str) -> None:
        self._url = parse_redis_url(url)
        self._sentinels = Sentinels(self._url) if self._url.sentinels else None
        self._client = self._writer_client = self._new_client()
        # Journal writes have their own connection: through the pool they take twice as long.
        self._writer = self._client.connection_pool.make_connection()
        self._writing, self._reconnecting, self._is_closed = Lock(), Lock(), False
        if self._sentinels:
            self._sentinels.follow(self._reconnect)

    @contextmanager
    def client(self) -> Iterator[Any]:
        client = self._client
        try:
            yield client
        except redis.RedisError as error:
            # A former primary keeps its connections, and refuses writes in words that differ by
            # version. Only a new connection reaches the server that has its address now.
            if client is self._client and not isinstance(error, OutOfMemoryError):
                self._reconnect()
            raise StoreError(f"cannot use Redis: {error}") from error

    def run(self, script: str, *arguments: object) -> Any:
        """Run a Lua script. The arguments are EVAL's, from the number of keys on."""
        with self.client() as client:
            return _evaluate(client.execute_command, script, arguments)

    def write(self, script: str, *arguments: object) -> Any:
        """Run a Lua script as `run` does, but on the journal's own connection."""
        self.refuse_during_failover()
        with self._writing, self.client() as client:
            if self._is_closed:  # A request's thread can outlast the server's stop.
                raise StoreError("the server is stopping; send it again")
            if client is not self._writer_client or self._has_writer_been_closed():
                self._writer.disconnect()
                pool = client.connection_pool
                self._writer = pool.connection_class(**pool.connection_kwargs)
                self._writer_client = client
            return _evaluate(self._send, script, arguments)

    def refuse_during_failover(self) -> None:
        if self._sentinels and self._sentinels.is_failing_over:
            raise StoreError("Redis's Sentinels are changing its primary")

    def close(self) -> None:
        if self._sentinels:
            self._sentinels.close()
        with self._writing:
            self._is_closed = True
            self._writer.disconnect()
        self._client.close()

    def _new_client(self) -> Any:
        options = self._url.options
        if self._sentinels:
            host, port = self._sentinels.primary
            options = {**options, "host": host, "port": port}
        return redis.Redis.from_pool(redis.ConnectionPool(**options))

    def _reconnect(self) -> None:
        with self._reconnecting:
            former, self._client = self._client, self._new_client()
        former.connection_pool.disconnect(inuse_connections=False)

    def _has_writer_been_closed(self) -> bool:
        # An idle connection has something to read only if Redis has closed it.
        try:
            return bool(self._writer.is_connected and self._writer.can_read())
        except redis.ConnectionError:
            return True

    def _send(self, *command: object) -> Any:
        self._writer.send_command(*command)
        return self._writer.read_response()


def _evaluate(send: Callable[..., Any], script: str, arguments: tuple[object, ...]) -> Any:
    try:
        return send("EVALSHA", _digest(script), *arguments)
    except NoScriptError:
        return send("EVAL", script, *arguments)


@cache
def _digest(script: str) -> str:
    return hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()
