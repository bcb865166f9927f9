"""Turns every failure into an answer of the form `{"code", "detail"}`."""

import json
import logging
from collections.abc import Mapping
from html import escape
from importlib.resources import files
from string import Template
from typing import Any
from urllib.parse import urlencode

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from model_store import ModelError
from service.core.errors import (
    ConflictError,
    ForbiddenError,
    InvalidInputError,
    NotFoundError,
    SchedulerError,
    UnavailableError,
    shortened,
)
from service.logs import about
from service.runtime.leases import PoolElsewhereError
from service.scheduling.filters import NoMachineFitsError

logger = logging.getLogger(__name__)

_STATUS_OF = {
    InvalidInputError: 422,
    ForbiddenError: 403,
    NotFoundError: 404,
    ConflictError: 409,
    UnavailableError: 503,
}
_STATUS_OF_CODE = {"body_too_large": 413, "request_timeout": 408}
_CODE_OF_STATUS = {404: "not_found", 405: "method_not_allowed"}
_HEADERS_OF_STATUS = {408: {"Connection": "close"}, 503: {"Retry-After": "1"}}
_PROBLEMS_SHOWN = 5
_RESOURCE_MEANT = {"memory": "memory", "mem": "memory", "gpu": "gpu", "gpus": "gpu"}


def install_error_handlers(app: FastAPI) -> None:
    for kind in (SchedulerError, ModelError, RequestValidationError, HTTPException, MemoryError):
        app.add_exception_handler(kind, answer_error)
    app.add_exception_handler(Exception, _answer_crash)


def error_response(
    request: Request,
    status: int,
    code: str,
    detail: str,
    headers: Mapping[str, str] | None = None,
    **more: object,
) -> Response:
    """Count an error, and return its answer."""
    request.app.state.scheduler.metrics.errors.labels(code).inc()
    if is_from_a_browser(request):
        page = _error_page(request, status, shortened(detail))
        return Response(page, status, headers or _HEADERS_OF_STATUS.get(status), "text/html")
    # ASCII escapes, since the detail may quote text that is not valid Unicode.
    body = json.dumps({"code": code, "detail": shortened(detail), **more})
    return Response(body, status, headers or _HEADERS_OF_STATUS.get(status), "application/json")


def is_from_a_browser(request: Request) -> bool:
    """Say whether a person has opened the address. Some HTTP libraries accept text/html too."""
    return request.method == "GET" and "application/xhtml+xml" in request.headers.get("accept", "")


def _error_page(request: Request, status: int, detail: str) -> bytes:
    # A relative link also works behind a proxy that adds a prefix to the path.
    root = "../" * (request.scope["raw_path"].count(b"/") - 1) or "./"
    pool = request.query_params.get("pool")
    if status == 401:
        detail = "reload the page, and give a key as the password, with any user name"
    template = Template((files("service.api") / "console" / "error.html").read_text("utf-8"))
    home = f"{root}?{urlencode({'pool': pool})}" if pool else root
    page = template.substitute(status=status, detail=escape(detail), home=escape(home), root=root)
    return page.encode(errors="replace")


async def answer_error(request: Request, error: Exception) -> Response:
    """Return the answer for an exception."""
    match error:
        case PoolElsewhereError():
            # The path as it was sent, since an id in it may hold any character.
            target = request.scope["raw_path"] + b"?" + request.scope["query_string"]
            headers = {"Location": error.url + target.decode("latin-1")}
            return error_response(request, 307, error.code, error.detail, headers)
        case NoMachineFitsError():
            return error_response(request, 409, error.code, error.detail, reasons=error.reasons)
        case SchedulerError():
            status = next(status for kind, status in _STATUS_OF.items() if isinstance(error, kind))
            status = _STATUS_OF_CODE.get(error.code, status)
            return error_response(request, status, error.code, error.detail)
        case ModelError():
            return error_response(request, 409, "model_unusable", str(error))
        case RequestValidationError():
            problems = error.errors()
            details = [_describe(problem, error.body) for problem in problems[:_PROBLEMS_SHOWN]]
            if len(problems) > _PROBLEMS_SHOWN:
                details.append(f"and {len(problems) - _PROBLEMS_SHOWN} more")
            is_amount = problems[0]["type"] == "invalid_resource"
            code = "invalid_resource" if is_amount else "invalid_request"
            return error_response(request, 422, code, "; ".join(details))
        case HTTPException(status_code=400):
            return error_response(request, 422, "invalid_request", "the body is not JSON in UTF-8")
        case HTTPException():
            code = _CODE_OF_STATUS.get(error.status_code, "invalid_request")
            detail = f"{request.method} {request.url.path}: {error.detail}; see /docs"
            return error_response(request, error.status_code, code, detail, error.headers)
        case MemoryError():
            detail = (
                "the service is out of memory; give it more, or cancel some work and lower "
                "--max-unfinished-tasks"
            )
            logger.error("%s", detail, extra=about("out_of_memory"))
            return error_response(request, 503, "out_of_memory", detail)
    detail = f"the service failed with {type(error).__name__}; its log has the traceback"
    return error_response(request, 500, "internal_error", detail)


async def _answer_crash(request: Request, error: Exception) -> Response:
    """Answer an unhandled exception. Starlette raises it again, and Uvicorn then disconnects."""
    response = await answer_error(request, error)
    response.headers["Connection"] = "close"
    return response


def _describe(problem: dict[str, Any], body: object) -> str:
    """Describe one of pydantic's problems: the field, and what to do."""
    source, *steps = problem["loc"]
    if problem["type"] == "json_invalid":
        return f"the body is not JSON: {problem['ctx']['error']} at character {steps[0]}"
    if source == "body" and not steps:
        return "send a JSON object as the body, with the header Content-Type: application/json"
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    place = path.removeprefix(".")[:200] + (_item_id(body, steps) if source == "body" else "")
    if problem["type"] == "extra_forbidden":
        if name := _RESOURCE_MEANT.get(steps[-1]):
            return f'{place}: unknown field; write an amount as "resources": {{"{name}": NUMBER}}'
        return f"{place}: unknown field; remove it or mend its spelling"
    return f"{place}: {problem['msg']}"


def _item_id(body: Any, steps: list[Any]) -> str:
    """Name the task or machine that has the problem, if it has an id."""
    try:
        item_id = body[steps[0]][steps[1]]["id"]
    except (LookupError, TypeError):
        return ""
    return f" (id {item_id[:200]!r})" if isinstance(item_id, str) else ""
