"""The routes that read a pool as a whole, and the one that describes the caller's key."""

from itertools import islice
from statistics import quantiles
from typing import Annotated

from fastapi import APIRouter, Query

from service.api import usage, views
from service.api.attention import attention
from service.api.expected_finishes import refresh_forecast
from service.api.keys import Caller
from service.api.routes.dependencies import AppScheduler, OpenPool, RequestCaller, existing_pool
from service.api.schemas.answers import PoolOut, StatusOut
from service.api.schemas.operators import AccessOut, AttentionOut
from service.api.schemas.queries import AttentionQuery
from service.runtime.scheduler import Scheduler

router = APIRouter()

_TYPES_SHOWN, _VERDICTS_SHOWN, _DEADLINES_AWAITED = 10, 10, 1000


@router.get("/status")
async def get_status(pool: OpenPool, scheduler: AppScheduler, caller: RequestCaller) -> StatusOut:
    """The pool's machines, resources, owners, flowtime, estimates, model and learner."""
    return await scheduler.pools.read(pool, lambda: views.status(scheduler, pool, caller))


@router.get("/attention")
async def get_attention(
    query: Annotated[AttentionQuery, Query()], scheduler: AppScheduler, caller: RequestCaller
) -> AttentionOut:
    """Deadlines at risk, work that cannot go on, and machines in trouble."""
    pool = await existing_pool(scheduler, query.pool)
    due = (w for w in pool.running.values() if w.deadline is not None and w.status == "running")
    await refresh_forecast(scheduler, query.pool, islice(due, _DEADLINES_AWAITED), query.wait)
    return await scheduler.pools.read(query.pool, lambda: attention(scheduler, query.pool, caller))


@router.get("/pool")
async def get_pool(pool: OpenPool, scheduler: AppScheduler) -> PoolOut:
    """The pool's settings."""
    scheduler.require_pool(pool)
    return views.settings(pool, scheduler.pool(pool))


@router.get("/access")
async def get_access(scheduler: AppScheduler, caller: RequestCaller) -> AccessOut:
    """What the key of this request may do."""
    return AccessOut(
        name=caller.name,
        needs_key=scheduler.settings.has_keys,
        may_write=caller.may_write,
        owner=caller.owner,
        pools=views.pool_names(scheduler, caller),
    )


@router.get("/overview", include_in_schema=False)
async def overview(
    pool: OpenPool, scheduler: AppScheduler, caller: RequestCaller
) -> dict[str, object]:
    """The data of the console's first page. Programs should use /status."""
    return await scheduler.pools.read(pool, lambda: _overview(scheduler, pool, caller))


def _overview(scheduler: Scheduler, pool: str, caller: Caller) -> dict[str, object]:
    status = views.status(scheduler, pool, caller, most_machines=0, most_types=_TYPES_SHOWN)
    state, now = scheduler.pool(pool), scheduler.time_to_show(pool)
    served = scheduler.learning.served.loaded(pool) if scheduler.learning else None
    seconds = list(scheduler.metrics.recent_durations)
    cuts = quantiles(seconds, n=100, method="inclusive") if len(seconds) > 1 else seconds * 99
    return {
        **status.model_dump(),
        "now": now,
        "machine_count": len(state.fleet.machines),
        "tasks_running": sum(len(machine.running) for machine in state.fleet.machines),
        "tasks_queued": sum(len(machine.waiting) for machine in state.fleet.machines),
        "tasks_unfinished": state.unfinished_tasks,
        "oldest_wait": usage.oldest_wait(state, now),
        "flowtimes": [each._asdict() for each in state.history.flowtimes],
        "latency": {"median": cuts[49], "p99": cuts[98]} if cuts else None,
        "verdicts": served.progress.verdicts[-_VERDICTS_SHOWN:] if served else [],
    }
