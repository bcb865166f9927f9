"""Puts the service together."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI

from service.api.bodies import BodyReader
from service.api.errors import install_error_handlers
from service.api.guard import guard
from service.api.keys import Keys
from service.api.middleware import head_as_get, time_assignments
from service.api.openapi import with_examples
from service.api.routes import (
    engine,
    gain,
    machines,
    models,
    operations,
    pages,
    plans,
    run_times,
    status,
    workflow_list,
    workflows,
)
from service.api.schemas import answers
from service.runtime.plan_queue import PlanQueue
from service.runtime.scheduler import Scheduler
from service.settings import Settings

# Enough that no pool is held while its work waits for a thread, behind the work of others.
_THREADS = 64


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        return with_examples(super().openapi())


def create_app(settings: Settings) -> FastAPI:
    """Open the store and recover now, so that a bad store or model fails before a port opens."""
    keys = Keys(settings) if settings.has_keys else None
    app = _App(
        title="raise-scheduler",
        summary="Gives each ready workflow task a machine, to minimise mean workflow flowtime.",
        version=version("raise-scheduler"),
        lifespan=_lifespan,
        docs_url=None,
        redoc_url=None,
        responses=answers.ERRORS,
    )
    app.state.scheduler = scheduler = Scheduler(settings)
    app.state.plan_queue = PlanQueue(settings, scheduler.metrics.registry)
    app.state.gain_lock = asyncio.Lock()
    app.state.listing_lock = asyncio.Lock()
    # First and direct, because FastAPI matches the routes of an included router twice.
    app.router.routes[:0] = engine.router.routes
    for routes in (
        status,
        workflow_list,
        workflows,
        machines,
        models,
        gain,
        run_times,
        plans,
        operations,
        pages,
    ):
        app.include_router(routes.router)
    install_error_handlers(app)
    # A request passes through these from the last to the first.
    app.add_middleware(time_assignments, scheduler.metrics)
    app.add_middleware(BodyReader)
    app.add_middleware(guard, keys)
    app.add_middleware(head_as_get)
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    with closing(app.state.scheduler), closing(app.state.plan_queue):
        background_jobs = asyncio.create_task(app.state.scheduler.run_background_jobs())
        try:
            yield
        finally:
            background_jobs.cancel()
