"""The routes for those who run the service: health, metrics, and deleting a pool."""

import asyncio

import numpy as np
from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from service.api.schemas import answers
from service.api.schemas.requests import PoolName
from service.runtime.metrics import Metrics
from service.runtime.scheduler import Scheduler

_SPARE_BYTES = 2**26


def add_operations_routes(app: FastAPI, scheduler: Scheduler, metrics: Metrics) -> None:
    @app.get("/healthz")
    async def liveness() -> answers.Health:
        """The process answers."""
        return answers.Health()

    @app.get("/readyz")
    async def readiness() -> answers.Health:
        """The store takes writes too, and there is memory to spare."""
        np.empty(_SPARE_BYTES, np.uint8)  # It is never touched, and so takes no time.
        scheduler.watch.require_up()
        await asyncio.to_thread(scheduler.watch.probe)
        return answers.Health()

    @app.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        """Prometheus's text format. Each replica has those of its own pools."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.delete("/pool")
    async def delete_pool(pool: PoolName) -> answers.DeletedOut:
        """Remove a pool for good, with its workflows, estimates and models."""
        # It is tried even while the store takes no writes, since it may be what makes room.
        await scheduler.pools.wait_until_unused(pool)
        return answers.DeletedOut(deleted=scheduler.delete(pool))
