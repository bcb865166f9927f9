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
from service.api.metrics.learning import LearningCollector
from service.api.metrics.state import StateCollector
from service.api.middleware import AssignTimer, Guard, HeadAsGet
from service.api.routes import engine as routes
from service.api.routes.gain import add_gain_route
from service.api.routes.models import add_model_routes
from service.api.routes.operations import add_operations_routes
from service.api.routes.plans import add_plan_routes
from service.api.routes.status_page import add_status_page
from service.api.schemas import answers
from service.runtime.metrics import Metrics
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
    metrics.registry.register(StateCollector(scheduler))
    metrics.registry.register(LearningCollector(scheduler))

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
            planner.close()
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
    routes.add_routes(app, scheduler, metrics)
    add_model_routes(app, scheduler)
    add_gain_route(app, scheduler)
    planner = add_plan_routes(app, settings, metrics)
    add_operations_routes(app, scheduler, metrics)
    add_status_page(app, scheduler, metrics)
    install_error_handlers(app, metrics)
    app.add_middleware(AssignTimer, metrics=metrics)
    app.add_middleware(BodyReader, metrics=metrics)
    app.add_middleware(Guard, settings=settings, metrics=metrics)
    app.add_middleware(HeadAsGet)
    return app
