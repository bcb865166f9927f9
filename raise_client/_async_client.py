"""The client for asyncio."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Self

import aiohttp
from yarl import URL

from raise_client import _calls
from raise_client._calls import Answer, Call
from raise_client._exchange import BaseClient, Exchange, Reply

_Arguments = ParamSpec("_Arguments")


def _awaitable(
    describe: Callable[_Arguments, Call[Answer]],
) -> Callable[Concatenate["AsyncClient", _Arguments], Coroutine[Any, Any, Answer]]:
    async def method(
        self: "AsyncClient", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> Answer:
        return await self._send(describe(*args, **kwargs))

    _calls.document(method, describe)
    return method


class AsyncClient(BaseClient):
    """The same as `Client`, with methods to await. Use it in one event loop."""

    _http: aiohttp.ClientSession | None = None

    declare_machines = _awaitable(_calls.declare_machines)
    submit_workflow = _awaitable(_calls.submit_workflow)
    add_tasks = _awaitable(_calls.add_tasks)
    assign = _awaitable(_calls.assign)
    assign_batch = _awaitable(_calls.assign_batch)
    dispatch = _awaitable(_calls.dispatch)
    report = _awaitable(_calls.report)
    sync = _awaitable(_calls.sync)
    workflow = _awaitable(_calls.workflow)
    workflows = _awaitable(_calls.workflows)
    attention = _awaitable(_calls.attention)
    set_shares = _awaitable(_calls.set_shares)
    pool_settings = _awaitable(_calls.pool_settings)
    status = _awaitable(_calls.status)
    gain = _awaitable(_calls.gain)
    plan = _awaitable(_calls.plan)
    delete_pool = _awaitable(_calls.delete_pool)
    request = _awaitable(_calls.request)

    async def close(self) -> None:
        http, self._http = self._http, None
        if http:
            await http.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _send(self, call: Call[Answer]) -> Answer:
        exchange = Exchange(self._endpoint, call)
        while (pause := await self._attempt(call, exchange)) is not None:
            await asyncio.sleep(pause)
        return exchange.answer

    async def _attempt(self, call: Call[Answer], exchange: Exchange[Answer]) -> float | None:
        url, seconds = exchange.next_attempt()
        # A session must be made inside the loop that will use it.
        self._http = self._http or aiohttp.ClientSession(
            headers=self._endpoint.headers, timeout=aiohttp.ClientTimeout()
        )
        try:
            async with (
                asyncio.timeout(seconds),
                self._http.request(
                    call.method, URL(url, encoded=True), data=call.body, allow_redirects=False
                ) as response,
            ):
                reply = Reply(response.status, response.headers, await response.read())
        except TimeoutError as error:
            raise exchange.deadline_error() from error
        except aiohttp.ClientError as error:
            return exchange.pause_after_failure(error)
        return exchange.pause_after_reply(reply)
