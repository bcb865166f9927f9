"""Puts the service together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from service.api import answers, routes
from service.api.errors import install_error_handlers
from service.api.gain_route import add_gain_route
from service.api.learning_metrics import LearningCollector
from service.api.metrics import Metrics, StateCollector
from service.api.middleware import MAX_BODY_BYTES, AssignTimer, Guard
from service.api.model_routes import add_model_routes
from service.api.plan_routes import add_plan_routes
from service.api.scheduler import Scheduler
from service.settings import Settings


def create_app(settings: Settings) -> FastAPI:
    """Open the store and recover now, so that a bad store or model fails before a port opens."""
    metrics = Metrics(settings.policy)
    scheduler = Scheduler(settings, metrics)
    metrics.registry.register(StateCollector(scheduler))
    metrics.registry.register(LearningCollector(scheduler))

    async def sweep() -> None:
        while True:
            await asyncio.sleep(scheduler.seconds_between_sweeps)
            scheduler.sweep()

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        sweeping = asyncio.create_task(sweep())
        try:
            yield
        finally:
            sweeping.cancel()
            planner.close()
            scheduler.close()

    app = FastAPI(
        title="raise-scheduler",
        summary="Gives each ready workflow task a machine, to minimise mean workflow flowtime.",
        version=version("raise-scheduler"),
        lifespan=lifespan,
        redoc_url=None,
        responses={
            "4XX": {"model": answers.Error, "description": "Refused, and nothing has changed."},
            503: {"model": answers.Error, "description": "The store is down. Send it again."},
        },
    )
    app.state.scheduler = scheduler
    routes.add_placement_routes(app, scheduler, metrics)
    routes.add_state_routes(app, scheduler)
    add_model_routes(app, scheduler)
    add_gain_route(app, scheduler)
    planner = add_plan_routes(app, metrics)
    routes.add_operations_routes(app, scheduler, metrics)
    install_error_handlers(app, metrics)
    app.add_middleware(AssignTimer, metrics=metrics)
    # Inside the guard, which answers a declared length in our own form; this one counts chunks.
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BODY_BYTES)
    app.add_middleware(Guard, api_key=settings.api_key, metrics=metrics)
    return app
