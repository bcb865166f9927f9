"""The routes for operators: health, metrics, and deleting a pool."""

import asyncio

import numpy as np
from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from service.api.audit import log_action
from service.api.metrics import SchedulerCollector
from service.api.routes.dependencies import AppScheduler, RequestCaller
from service.api.schemas import answers
from service.api.schemas.fields import PoolName

router = APIRouter()

_SPARE_BYTES = 2**26


@router.get("/healthz")
async def liveness() -> answers.Health:
    """Check that the process answers."""
    return answers.Health()


@router.get("/readyz")
async def readiness(scheduler: AppScheduler) -> answers.Health:
    """Check that the store takes writes, and that there is memory to spare."""
    np.empty(_SPARE_BYTES, np.uint8)  # It raises MemoryError, or else takes no time.
    scheduler.monitor.require_up()
    await asyncio.to_thread(scheduler.monitor.probe)
    return answers.Health()


@router.get("/metrics", response_class=Response)
async def prometheus_metrics(scheduler: AppScheduler) -> Response:
    """Prometheus's text format. Each replica has the metrics of its own pools."""
    collector = await SchedulerCollector.of(scheduler)
    text = await asyncio.to_thread(
        lambda: generate_latest(scheduler.metrics.registry) + generate_latest(collector)
    )
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


# The tag puts it last in /docs, after the examples that need the pool.
@router.delete("/pool", tags=["deleting"])
async def delete_pool(
    pool: PoolName, scheduler: AppScheduler, caller: RequestCaller
) -> answers.DeletedOut:
    """Remove a pool for good, with its workflows, estimates and models."""
    # This is tried even while the store takes no writes, since it may be what makes room.
    if deleted := await scheduler.delete(pool):
        log_action(caller, pool, "delete", "deleted the pool")
    return answers.DeletedOut(deleted=deleted)
