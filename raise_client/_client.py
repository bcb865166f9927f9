"""The blocking client."""

import time
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, Self

import urllib3
from urllib3.exceptions import HTTPError, NewConnectionError

from raise_client import _calls
from raise_client._calls import Answer, Call
from raise_client._exchange import Exchange, Reply, Service

_Arguments = ParamSpec("_Arguments")
_CONNECTIONS_KEPT = 32
_PIECE_BYTES = 2**16


def _blocking(
    describe: Callable[_Arguments, Call[Answer]],
) -> Callable[Concatenate["Client", _Arguments], Answer]:
    def method(self: "Client", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Answer:
        return self._send(describe(*args, **kwargs))

    _calls.document(method, describe)
    return method


class Client:
    """One pool of a service, or of several replicas. Threads may share it.

    `timeout` is the seconds that a call has, its `retries` included. Each method takes its own too.
    """

    def __init__(
        self,
        url: str | Sequence[str],
        *,
        pool: str = "default",
        api_key: str | None = None,
        timeout: float = 10.0,
        retries: int = 10,
    ) -> None:
        self._service = Service(url, pool, api_key, timeout, retries)
        # urllib3 writes headers in Latin-1, and a key is compared in UTF-8.
        headers = {k: v.encode().decode("latin-1") for k, v in self._service.headers.items()}
        self._http = urllib3.PoolManager(headers=headers, maxsize=_CONNECTIONS_KEPT, retries=False)

    declare_machines = _blocking(_calls.declare_machines)
    submit_workflow = _blocking(_calls.submit_workflow)
    add_tasks = _blocking(_calls.add_tasks)
    assign = _blocking(_calls.assign)
    assign_batch = _blocking(_calls.assign_batch)
    report = _blocking(_calls.report)
    sync = _blocking(_calls.sync)
    workflow = _blocking(_calls.workflow)
    status = _blocking(_calls.status)
    gain = _blocking(_calls.gain)
    delete_pool = _blocking(_calls.delete_pool)
    request = _blocking(_calls.request)

    def close(self) -> None:
        self._http.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, call: Call[Answer]) -> Answer:
        exchange = Exchange(self._service, call)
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
                raise exchange.too_late() from error
            return exchange.pause_after_failure(error)
        return exchange.pause_after_reply(Reply(response.status, response.headers, body))


def _read(response: urllib3.BaseHTTPResponse, exchange: Exchange[Answer]) -> bytes:
    """In pieces, since a socket's timeout starts again with each one."""
    pieces = []
    try:
        while piece := response.read1(_PIECE_BYTES):
            pieces.append(piece)
            if exchange.is_late and response.length_remaining != 0:
                response.close()
                raise exchange.too_late()
    finally:
        response.release_conn()
    return b"".join(pieces)
