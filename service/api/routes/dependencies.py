"""The arguments that FastAPI fills in for the routes."""

from typing import Annotated

from fastapi import Depends, Request

from service.api.schemas.fields import PoolName
from service.runtime.scheduler import Scheduler
from service.settings import DEFAULT_POOL


async def _scheduler(request: Request) -> Scheduler:
    scheduler: Scheduler = request.app.state.scheduler
    return scheduler


async def _open_pool(request: Request, pool: PoolName = DEFAULT_POOL) -> str:
    await request.app.state.scheduler.pools.ensure_open(pool)
    return pool


AppScheduler = Annotated[Scheduler, Depends(_scheduler)]
# The name in `?pool=`. When the route runs, this server owns that pool and has it in memory.
OpenPool = Annotated[str, Depends(_open_pool)]
