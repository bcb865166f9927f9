"""The routes that a browser opens: the console, the API's page, and their files."""

from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, HTTPException, Request, Response

from service.api.routes.dependencies import AppScheduler, RequestCaller
from service.settings import DEFAULT_POOL
from service.storage.base import StoreError

router = APIRouter(include_in_schema=False)

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
# Only the service's own files may run, whatever an id holds, and no other site may frame a page.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)


@router.get("/")
async def console(request: Request, scheduler: AppScheduler, caller: RequestCaller) -> Response:
    # This redirects to the pool's replica. If the store is down, the page still loads to say so.
    if caller.may_use(pool := request.query_params.get("pool") or DEFAULT_POOL):
        with suppress(StoreError):
            await scheduler.pools.ensure_open(pool)
    return _answer(request, "console.html")


@router.get("/docs")
async def api_page(request: Request) -> Response:
    return _answer(request, "docs.html")


@router.get("/static/{name}")
async def static_file(request: Request, name: str) -> Response:
    if name not in _files() or name.endswith(".html"):
        raise HTTPException(404)
    return _answer(request, name)


def _answer(request: Request, name: str) -> Response:
    content, tag = _files()[name]
    headers = {"Content-Security-Policy": _POLICY, "ETag": tag, "Cache-Control": "no-cache"}
    if request.headers.get("if-none-match") == tag:
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_TYPES[PurePath(name).suffix])


@cache
def _files() -> dict[str, tuple[bytes, str]]:
    """Return each file's content and tag, by name. Swagger UI comes from its own package."""
    folders = files("service.api") / "console", files("fastapi_swagger") / "resources"
    found = (f for folder in folders for f in folder.iterdir() if PurePath(f.name).suffix in _TYPES)
    contents = {each.name: each.read_bytes() for each in found}
    return {name: (data, f'"{sha256(data).hexdigest()[:16]}"') for name, data in contents.items()}
