"""The blocking client."""

import time
from collections.abc import Callable
from functools import cached_property
from typing import Concatenate, ParamSpec, Self

import urllib3
from urllib3.exceptions import HTTPError, NewConnectionError

from raise_client import _calls
from raise_client._calls import Answer, Call
from raise_client._exchange import BaseClient, Exchange, Reply

_Arguments = ParamSpec("_Arguments")
_CONNECTIONS_KEPT = 32
_CHUNK_BYTES = 2**16


def _blocking(
    describe: Callable[_Arguments, Call[Answer]],
) -> Callable[Concatenate["Client", _Arguments], Answer]:
    def method(self: "Client", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Answer:
        return self._send(describe(*args, **kwargs))

    _calls.document(method, describe)
    return method


class Client(BaseClient):
    """A client of one pool, on a service or on a list of its replicas. Threads may share it.

    `timeout` is the seconds that a call has, its `retries` included. Each method takes its own too.

    A call is retried after a lost connection or a 429, 502, 503 or 504, which is safe on every
    route. URLs are tried in turn: a silent one uses up that call, and the next call goes to
    another. A replica's redirect is followed, key and all, but never from HTTPS to HTTP.
    """

    declare_machines = _blocking(_calls.declare_machines)
    submit_workflow = _blocking(_calls.submit_workflow)
    add_tasks = _blocking(_calls.add_tasks)
    assign = _blocking(_calls.assign)
    assign_batch = _blocking(_calls.assign_batch)
    dispatch = _blocking(_calls.dispatch)
    report = _blocking(_calls.report)
    sync = _blocking(_calls.sync)
    workflow = _blocking(_calls.workflow)
    workflows = _blocking(_calls.workflows)
    attention = _blocking(_calls.attention)
    set_shares = _blocking(_calls.set_shares)
    pool_settings = _blocking(_calls.pool_settings)
    status = _blocking(_calls.status)
    gain = _blocking(_calls.gain)
    plan = _blocking(_calls.plan)
    delete_pool = _blocking(_calls.delete_pool)
    request = _blocking(_calls.request)

    def close(self) -> None:
        self._http.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _http(self) -> urllib3.PoolManager:
        # urllib3 writes headers in Latin-1, and a key is compared in UTF-8.
        headers = {k: v.encode().decode("latin-1") for k, v in self._endpoint.headers.items()}
        return urllib3.PoolManager(headers=headers, maxsize=_CONNECTIONS_KEPT, retries=False)

    def _send(self, call: Call[Answer]) -> Answer:
        exchange = Exchange(self._endpoint, call)
        while (pause := self._attempt(call, exchange)) is not None:
            time.sleep(pause)
        return exchange.answer

    def _attempt(self, call: Call[Answer], exchange: Exchange[Answer]) -> float | None:
        url, seconds = exchange.next_attempt()
        try:
            response = self._http.urlopen(
                call.method,
                url,
                body=call.body,
                redirect=False,
                preload_content=False,
                timeout=urllib3.Timeout(total=seconds),
            )
            body = _read(response, exchange)
        except HTTPError as error:
            # To urllib3, a refused connection is a kind of timeout.
            is_timeout = isinstance(error, urllib3.exceptions.TimeoutError)
            if is_timeout and not isinstance(error, NewConnectionError):
                raise exchange.deadline_error() from error
            return exchange.pause_after_failure(error)
        return exchange.pause_after_reply(Reply(response.status, response.headers, body))


def _read(response: urllib3.BaseHTTPResponse, exchange: Exchange[Answer]) -> bytes:
    """Read the body by the deadline. A socket's own timeout starts again with each chunk."""
    chunks = []
    try:
        while chunk := response.read1(_CHUNK_BYTES):
            chunks.append(chunk)
            if exchange.is_late and response.length_remaining != 0:
                response.close()
                raise exchange.deadline_error()
    finally:
        response.release_conn()
    return b"".join(chunks)
