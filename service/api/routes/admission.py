"""A route's `pool`, which is this server's own and in memory by the time that the route runs."""

from typing import Annotated

from fastapi import Depends, Request

from service.api.schemas.requests import PoolName
from service.settings import DEFAULT_POOL


async def _admitted(request: Request, pool: PoolName = DEFAULT_POOL) -> str:
    await request.app.state.scheduler.pools.admit(pool)
    return pool


OwnPool = Annotated[str, Depends(_admitted)]
