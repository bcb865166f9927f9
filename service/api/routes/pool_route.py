"""How the routes that write to a pool are served.

FastAPI's general way of filling in arguments costs more than a decision, and reads a body of any
size on the event loop. It still describes these routes in /docs.
"""

import asyncio
import json
import re
from collections.abc import Callable, Coroutine, Iterable
from functools import lru_cache
from inspect import iscoroutinefunction
from typing import Any, get_type_hints

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, TypeAdapter, ValidationError
from starlette.datastructures import QueryParams

from service.api.json_shape import JsonShape
from service.api.schemas.requests import TOO_SMALL_TO_COUNT, PoolName
from service.core.errors import InvalidInputError
from service.runtime.open_pools import OpenPools
from service.settings import DEFAULT_POOL

# The work on a larger body could take tens of milliseconds, and so goes to a thread.
_LARGEST_ON_THE_LOOP = 2**14
_FREED_AT_ONCE = 500
_JSON_TYPE = re.compile(r"application/([^/]*\+)?json")
_POOL_NAME: TypeAdapter[str] = TypeAdapter(PoolName)


class PoolRoute(APIRoute):
    """For an endpoint of `body` and `pool`. One that is not `async` has the pool to itself."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        endpoint, model = self.endpoint, get_type_hints(self.endpoint)["body"]
        is_async = iscoroutinefunction(endpoint)

        async def answer(pools: OpenPools, pool: str, body: BaseModel, is_large: bool) -> Response:
            if is_large and not is_async:
                return await pools.work_apart(pool, lambda: _response(endpoint(body, pool)))
            await pools.admit(pool)
            return _response(await endpoint(body, pool) if is_async else endpoint(body, pool))

        async def handle(request: Request) -> Response:
            pools, pool = request.app.state.scheduler.pools, _pool_in(request.scope["query_string"])
            data = await request.body()
            if not (data and _is_json(request.headers.get("content-type", ""))):
                raise RequestValidationError([{"type": "missing", "loc": ("body",)}])
            if len(data) <= _LARGEST_ON_THE_LOOP:
                body = _checked(model, _parsed(data), TOO_SMALL_TO_COUNT)
                return await answer(pools, pool, body, is_large=False)
            body = await asyncio.to_thread(_read_large, model, data)
            # It is not freed after a cancellation, when a thread may still be reading it.
            try:
                response = await answer(pools, pool, body, is_large=True)
            except Exception:
                await asyncio.to_thread(_free_in_steps, vars(body).values())
                raise
            await asyncio.to_thread(_free_in_steps, vars(body).values())
            return response

        return handle


@lru_cache(maxsize=1024)
def _pool_in(query: bytes) -> str:
    try:
        return _POOL_NAME.validate_python(QueryParams(query).get("pool", DEFAULT_POOL))
    except ValidationError as error:
        raise _refusal(error, None, "query", "pool") from None


def _is_json(content_type: str) -> bool:
    """A browser lets any site's page send the other types without asking."""
    return bool(_JSON_TYPE.fullmatch(content_type.partition(";")[0].strip().lower()))


def _parsed(data: bytes, object_hook: Callable[[Any], Any] | None = None) -> Any:
    try:
        # `json` also reads UTF-16 and UTF-32, whose shapes the body's reader cannot count.
        if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
            JsonShape().add(data.decode(encoding).encode())
        return json.loads(data, object_hook=object_hook)
    except json.JSONDecodeError as error:
        detail = f"the body is not JSON: {error.msg} at character {error.pos}"
    except ValueError:
        detail = "the body is not JSON in UTF-8"
    raise InvalidInputError("invalid_request", detail)


def _checked(model: type[BaseModel], plain: Any, context: object = None) -> BaseModel:
    try:
        return model.model_validate(plain, from_attributes=True, context=context)
    except ValidationError as error:
        raise _refusal(error, plain, "body") from None


def _refusal(error: ValidationError, plain: Any, *place: str) -> RequestValidationError:
    problems = error.errors(include_url=False, include_input=False)
    return RequestValidationError([{**p, "loc": (*place, *p["loc"])} for p in problems], body=plain)


def _read_large(model: type[BaseModel], data: bytes) -> BaseModel:
    # Only a call into Python lets the event loop have a turn in the midst of parsing.
    plain = _parsed(data, object_hook=lambda each: each)
    body = _checked(model, plain)
    _free_in_steps(plain.values())
    return body


def _free_in_steps(values: Iterable[object]) -> None:
    for value in values:
        while isinstance(value, list) and value:
            del value[-_FREED_AT_ONCE:]


def _response(answer: BaseModel | Response) -> Response:
    if isinstance(answer, Response):
        return answer
    return Response(answer.__pydantic_serializer__.to_json(answer), media_type="application/json")
