"""The route class of the routes that change a pool.

FastAPI parses a body of any size on the event loop, where a large one would hold up every request.
This class parses a large body in a thread. It also fills in the route's four arguments itself,
because FastAPI's dependencies would add 15% to the time of `/assign`. FastAPI still reads the
route's signature for /docs.
"""

import asyncio
import json
import re
from collections.abc import Callable, Coroutine, Iterable
from functools import lru_cache, partial
from inspect import iscoroutinefunction
from typing import Any, get_type_hints

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, TypeAdapter, ValidationError

from service.api.guard import caller_of
from service.api.json_shape import JsonShape
from service.api.middleware import query_parameters
from service.api.routes.routine import is_routine, places_few
from service.api.schemas.counts import check_counts
from service.api.schemas.fields import PoolName
from service.api.team_limits import confine
from service.core.errors import InvalidInputError
from service.runtime.scheduler import Scheduler
from service.settings import DEFAULT_POOL

# The work on a larger body could take tens of milliseconds, and so goes to a thread. A
# smaller body cannot list enough to pass a limit of `check_counts`.
_MAX_BYTES_ON_THE_LOOP = 2**14
_FREED_AT_ONCE = 500
# A browser lets any site's page send the other types without asking.
_JSON_TYPE = re.compile(r"application/([^/]*\+)?json")
_POOL_NAME: TypeAdapter[str] = TypeAdapter(PoolName)


class PoolRoute(APIRoute):
    """Serves an endpoint of `body`, `pool`, `scheduler` and `caller`.

    An endpoint that is not `async` has the pool to itself. It runs on the event loop if the body
    is small and routine and its caller's last was quick. Otherwise it runs in a thread, while only
    that pool's other requests wait. The body of a team's key is first confined to that team's work.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        endpoint, is_async = self.endpoint, iscoroutinefunction(self.endpoint)
        body_type = TypeAdapter(get_type_hints(endpoint)["body"])

        async def call(body: Any, pool: str, request: Request, is_large: bool) -> Response:
            scheduler: Scheduler = request.app.state.scheduler
            caller = caller_of(request.scope)

            def start() -> Any:
                if caller.owner is not None:
                    confine(body, caller, scheduler.pool(pool))
                return endpoint(body, pool, scheduler, caller)

            pools = scheduler.pools
            if is_async:
                await pools.ensure_open(pool)
                response = _response(await start())
            elif is_large or not is_routine(body):
                response = await pools.run_in_thread(pool, lambda: _response(start()))
            else:
                sender = endpoint, caller.owner, vars(body).get("engine")
                response = await pools.run_routine(
                    pool, sender, lambda: _response(start()), partial(places_few, body)
                )
            await scheduler.sweep_if_due(pool)
            return response

        async def handle(request: Request) -> Response:
            pool = _pool_in(request.scope["query_string"])
            # `request.body()` would keep the bytes for as long as a long poll is open.
            data = b"".join([part async for part in request.stream() if part])
            content_type = request.headers.get("content-type", "").partition(";")[0]
            if not (data and _JSON_TYPE.fullmatch(content_type.strip().lower())):
                raise RequestValidationError([{"type": "missing", "loc": ("body",)}])
            if len(data) <= _MAX_BYTES_ON_THE_LOOP:
                body = _validate(body_type, _parse(data), "body")
                return await call(body, pool, request, is_large=False)
            body = await asyncio.to_thread(_read_large_body, body_type, data)
            # The body is left whole after a cancellation, when a thread may still be reading it.
            try:
                response = await call(body, pool, request, is_large=True)
            except Exception:
                await asyncio.to_thread(_free_in_steps, vars(body).values())
                raise
            await asyncio.to_thread(_free_in_steps, vars(body).values())
            return response

        return handle


@lru_cache(maxsize=64)
def _pool_in(query: bytes) -> Any:
    return _validate(_POOL_NAME, query_parameters(query).get("pool", DEFAULT_POOL), "query", "pool")


def _parse(data: bytes, object_hook: Callable[[Any], Any] | None = None) -> Any:
    try:
        # `json` also reads UTF-16 and UTF-32, whose nesting `BodyReader` cannot count.
        if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
            JsonShape().add(data.decode(encoding).encode())
        return json.loads(data, object_hook=object_hook)
    except json.JSONDecodeError as error:
        detail = f"the body is not JSON: {error.msg} at character {error.pos}"
    except ValueError:
        detail = "the body is not JSON in UTF-8"
    raise InvalidInputError("invalid_request", detail)


def _validate(adapter: TypeAdapter[Any], value: Any, *location: str) -> Any:
    """Validate a part of the request, and refuse it as FastAPI would."""
    try:
        return adapter.validate_python(value, from_attributes=True)
    except ValidationError as error:
        problems = error.errors(include_url=False, include_input=False)
        located = [{**problem, "loc": (*location, *problem["loc"])} for problem in problems]
        raise RequestValidationError(located, body=value) from None


def _read_large_body(body_type: TypeAdapter[Any], data: bytes) -> Any:
    # The hook is a call into Python, at which the parser lets the event loop's thread run.
    parsed = _parse(data, object_hook=lambda each: each)
    body = _validate(body_type, check_counts(parsed), "body")
    _free_in_steps(parsed.values())
    return body


def _free_in_steps(values: Iterable[object]) -> None:
    """Empty the lists a part at a time. Freeing a long one at once would stop every thread."""
    for value in values:
        while isinstance(value, list) and value:
            del value[-_FREED_AT_ONCE:]


def _response(answer: BaseModel | Response) -> Response:
    if isinstance(answer, Response):
        return answer
    return Response(answer.__pydantic_serializer__.to_json(answer), media_type="application/json")
