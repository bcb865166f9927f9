"""Puts the service together."""

import asyncio
import logging
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI

from service.api.bodies import BodyReader
from service.api.errors import install_error_handlers
from service.api.metrics import SchedulerCollector
from service.api.middleware import guard, head_as_get, time_assignments
from service.api.routes import engine, gain, models, operations, plans, status_page
from service.api.schemas import answers
from service.runtime.metrics import Metrics
from service.runtime.plan_queue import PlanQueue
from service.runtime.scheduler import Scheduler
from service.settings import Settings

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_CHORES = 0.5
# Enough that no pool is held while its work waits for a thread, behind the work of others.
_THREADS = 64


def create_app(settings: Settings) -> FastAPI:
    """Open the store and recover now, so that a bad store or model fails before a port opens."""
    metrics = Metrics(settings.policy)
    scheduler = Scheduler(settings, metrics)
    metrics.registry.register(SchedulerCollector(scheduler))
    plan_queue = PlanQueue(settings, metrics.registry)

    async def tend() -> None:
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_CHORES)
            try:
                await scheduler.tend()
            except Exception:
                logger.exception("the server's upkeep failed, and will be tried again")

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        tending = asyncio.create_task(tend())
        try:
            yield
        finally:
            tending.cancel()
            plan_queue.close()
            scheduler.close()

    app = FastAPI(
        title="raise-scheduler",
        summary="Gives each ready workflow task a machine, to minimise mean workflow flowtime.",
        version=version("raise-scheduler"),
        lifespan=lifespan,
        redoc_url=None,
        responses={
            307: {"model": answers.Error, "description": "Another replica serves this pool."},
            "4XX": {"model": answers.Error, "description": "Refused, and nothing has changed."},
            503: {"model": answers.Error, "description": "The store is down. Send it again."},
        },
    )
    app.state.scheduler = scheduler
    app.state.metrics = metrics
    app.state.plan_queue = plan_queue
    app.state.gain_lock = asyncio.Lock()
    engine.add_routes(app, scheduler, metrics)
    for routes in (models, gain, plans, operations, status_page):
        app.include_router(routes.router)
    install_error_handlers(app)
    # A request passes through these from the last to the first.
    app.add_middleware(time_assignments, metrics)
    app.add_middleware(BodyReader)
    app.add_middleware(guard, settings)
    app.add_middleware(head_as_get)
    return app
