"""Every failure leaves as `{"code", "detail"}`."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from model_store import ModelError
from service.core.errors import (
    ConflictError,
    InvalidInputError,
    NotFoundError,
    SchedulerError,
    UnavailableError,
    shortened,
)
from service.core.placement import NoMachineFitsError
from service.logs import about
from service.runtime.leases import PoolElsewhereError
from service.runtime.metrics import Metrics

logger = logging.getLogger(__name__)

_STATUS_OF = {InvalidInputError: 422, NotFoundError: 404, ConflictError: 409, UnavailableError: 503}
_CODE_OF = {404: "not_found", 405: "method_not_allowed"}
_PROBLEMS_SHOWN = 5


def error_response(
    metrics: Metrics,
    status: int,
    code: str,
    detail: str,
    headers: Mapping[str, str] | None = None,
    **more: object,
) -> Response:
    metrics.errors.labels(code).inc()
    # ASCII escapes, since the detail may quote text that is not valid Unicode.
    body = json.dumps({"code": code, "detail": shortened(detail), **more})
    return Response(body, status, headers, "application/json")


def install_error_handlers(app: FastAPI, metrics: Metrics) -> None:
    @app.exception_handler(SchedulerError)
    async def refused(_: Request, error: SchedulerError) -> Response:
        status = next(status for kind, status in _STATUS_OF.items() if isinstance(error, kind))
        headers = {"Retry-After": "1"} if isinstance(error, UnavailableError) else None
        more = {"reasons": error.reasons} if isinstance(error, NoMachineFitsError) else {}
        return error_response(metrics, status, error.code, error.detail, headers, **more)

    @app.exception_handler(PoolElsewhereError)
    async def elsewhere(request: Request, error: PoolElsewhereError) -> Response:
        # As it was sent, since an id in the path may hold anything.
        path, query = (
            request.scope[part].decode("latin-1") for part in ("raw_path", "query_string")
        )
        headers = {"Location": f"{error.url}{path}?{query}"}
        return error_response(metrics, 307, error.code, error.detail, headers)

    @app.exception_handler(ModelError)
    async def unusable(_: Request, error: ModelError) -> Response:
        return error_response(metrics, 409, "model_unusable", str(error))

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Response:
        problems = error.errors()
        details = [_describe(problem, error.body) for problem in problems[:_PROBLEMS_SHOWN]]
        if len(problems) > _PROBLEMS_SHOWN:
            details.append(f"and {len(problems) - _PROBLEMS_SHOWN} more")
        return error_response(metrics, 422, "invalid_request", "; ".join(details))

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        if error.status_code == 400:
            return error_response(metrics, 422, "invalid_request", "the body is not JSON in UTF-8")
        code = _CODE_OF.get(error.status_code, "invalid_request")
        detail = f"{request.method} {request.url.path}: {error.detail}; see /docs"
        return error_response(metrics, error.status_code, code, detail, error.headers)

    @app.exception_handler(MemoryError)
    async def out_of_memory(_: Request, __: MemoryError) -> Response:
        detail = (
            "the service is out of memory; give it more, or cancel some work and lower "
            "--max-unfinished-tasks"
        )
        logger.error("%s", detail, extra=about("out_of_memory"))
        return error_response(metrics, 503, "out_of_memory", detail, {"Retry-After": "1"})

    @app.exception_handler(Exception)
    async def crashed(request: Request, error: Exception) -> Response:
        # It is raised again after this answer, and Uvicorn then closes the connection.
        if isinstance(error, MemoryError):  # From a middleware, which the handler above misses.
            response = await out_of_memory(request, error)
        else:
            detail = f"the service failed with {type(error).__name__}; its log has the traceback"
            response = error_response(metrics, 500, "internal_error", detail)
        response.headers["Connection"] = "close"
        return response


def _describe(problem: dict[str, Any], body: object) -> str:
    source, *steps = problem["loc"]
    if problem["type"] == "json_invalid":
        return f"the body is not JSON: {problem['ctx']['error']} at character {steps[0]}"
    if source == "body" and not steps:
        return "send a JSON object as the body, with the header Content-Type: application/json"
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    place = path.removeprefix(".")[:200] + (_item_id(body, steps) if source == "body" else "")
    if problem["type"] == "extra_forbidden":
        return f"{place}: unknown field; remove it or mend its spelling"
    return f"{place}: {problem['msg']}"


def _item_id(body: Any, steps: list[Any]) -> str:
    """The id of the listed task or machine that a problem is in."""
    try:
        item_id = body[steps[0]][steps[1]]["id"]
    except (LookupError, TypeError):
        return ""
    return f" (id {item_id[:200]!r})" if isinstance(item_id, str) else ""
