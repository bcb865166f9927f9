"""Checks each request's key, origin and query parameters, before its body is read."""

import base64
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from service.api.access import require_access, route_of
from service.api.errors import answer_error, error_response, is_from_a_browser
from service.api.keys import ANYONE, Caller, Keys
from service.api.middleware import query_parameters
from service.api.schemas.queries import PARAMETERS
from service.core.errors import ForbiddenError, InvalidInputError, SchedulerError
from service.settings import DEFAULT_POOL

_OPEN_PATHS = ("/healthz", "/readyz")
# A browser sends no bearer key, so these pages ask it for a password. They read their own queries.
_PAGES = ("GET /", "GET /docs")
_CALLER = "raise.caller"


def guard(app: ASGIApp, keys: Keys | None) -> ASGIApp:
    async def handle(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None
        if scope["type"] == "http" and scope["path"] not in _OPEN_PATHS:
            try:
                refusal = _check(scope, keys)
            except SchedulerError as error:
                refusal = await answer_error(Request(scope), error)
        await (refusal or app)(scope, receive, send)

    return handle


def caller_of(scope: Scope) -> Caller:
    caller: Caller = scope[_CALLER]
    return caller


def _check(scope: Scope, keys: Keys | None) -> Response | None:
    """Note the request's caller. Return the answer for an unknown key, and raise other refusals."""
    route, query = route_of(scope["method"], scope["path"]), query_parameters(scope["query_string"])
    caller = _identify(Request(scope), keys) if keys else ANYONE
    if caller is None:
        detail = "send the service's API key in the header 'Authorization: Bearer KEY'"
        request = Request(scope)
        is_page = route in _PAGES or is_from_a_browser(request)
        challenge = 'Basic realm="raise-scheduler"' if is_page else "Bearer"
        return error_response(request, 401, "unauthorized", detail, {"WWW-Authenticate": challenge})
    if scope["method"] != "GET" and not caller.may_write:
        detail = "this key may only read; send a key that may write in 'Authorization: Bearer KEY'"
        raise ForbiddenError("read_only", detail)
    if not keys and route == "POST /models/unpin":
        _require_own_site(Request(scope))
    require_access(caller, route, query.get("pool", DEFAULT_POOL))
    # Ignoring `?pol=x` would send the request to the default pool.
    known = PARAMETERS.get(route, ("pool",))
    for name in query if route not in _PAGES else ():
        if name not in known:
            advice = f"use {', '.join(known)}" if known[1:] else "the only one is 'pool'"
            detail = f"unknown query parameter {name[:200]!r}; {advice}"
            raise InvalidInputError("invalid_request", detail)
    scope[_CALLER] = caller
    return None


def _identify(request: Request, keys: Keys) -> Caller | None:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return keys.caller_of(credentials.encode("latin-1"))
    caller = None
    if scheme.lower() == "basic":
        with suppress(ValueError):
            caller = keys.caller_of(base64.b64decode(credentials).partition(b":")[2])
    # A browser also sends its password for other sites' pages, so a password may only read.
    return caller and caller._replace(may_write=False)


def _require_own_site(request: Request) -> None:
    """Refuse another site's form.

    Every other change needs a JSON body, a bearer key or DELETE, none of which a browser lets
    another site send without the service's consent.
    """
    headers = request.headers
    if "sec-fetch-site" in headers:
        is_foreign = headers["sec-fetch-site"] not in ("same-origin", "none")
    else:
        is_foreign = "origin" in headers and urlsplit(headers["origin"]).netloc != headers.get(
            "host"
        )
    if is_foreign and not headers.get("content-type", "").startswith("application/json"):
        raise ForbiddenError("forbidden", "another site's page cannot change this service")
