"""The arguments that FastAPI fills in for the routes."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, TypeVar

from fastapi import Depends, Request
from starlette.convertors import PathConvertor, register_url_convertor

from service.api.guard import caller_of
from service.api.keys import Caller
from service.api.schemas.fields import PoolName
from service.core.pool import Pool
from service.runtime.scheduler import Scheduler
from service.settings import DEFAULT_POOL

_Result = TypeVar("_Result")


class _AnyText(PathConvertor):
    """Matches any id. Starlette's own `path` stops at a line break."""

    regex = r"[\s\S]*"


register_url_convertor("any_text", _AnyText())


async def _scheduler(request: Request) -> Scheduler:
    scheduler: Scheduler = request.app.state.scheduler
    return scheduler


async def _open_pool(request: Request, pool: PoolName = DEFAULT_POOL) -> str:
    await request.app.state.scheduler.pools.ensure_open(pool)
    return pool


async def _caller(request: Request) -> Caller:
    return caller_of(request.scope)


async def existing_pool(scheduler: Scheduler, name: str) -> Pool:
    """Open a pool for reading, until the next `await`. Refuse one that does not exist."""
    await scheduler.pools.ensure_open(name)
    scheduler.require_pool(name)
    return scheduler.pool(name)


async def read_pool(scheduler: Scheduler, name: str, read: Callable[[Pool], _Result]) -> _Result:
    """Read a pool in a thread, so that no other pool waits. Refuse one that does not exist."""
    return await scheduler.pools.hold(name, partial(read, await existing_pool(scheduler, name)))


AppScheduler = Annotated[Scheduler, Depends(_scheduler)]
# The name in `?pool=`. When the route runs, this server owns that pool and has it in memory.
OpenPool = Annotated[str, Depends(_open_pool)]
RequestCaller = Annotated[Caller, Depends(_caller)]
