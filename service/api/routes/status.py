"""The routes that read a pool: its status, its workflows, and the status page."""

import base64
import hashlib
from contextlib import suppress
from functools import cache
from importlib.resources import files
from itertools import islice
from statistics import quantiles

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse
from starlette.convertors import PathConvertor, register_url_convertor

from service.api import views
from service.api.routes import task_lists
from service.api.routes.dependencies import AppScheduler, OpenPool
from service.api.schemas.answers import PoolOut, StatusOut, WorkflowOut
from service.api.schemas.fields import PoolName
from service.core.forecast.timeline import Timeline
from service.core.history import Run
from service.core.machines import Machine
from service.settings import DEFAULT_POOL
from service.storage.base import StoreError

router = APIRouter()

_MACHINES_DRAWN, _QUEUED_DRAWN, _TYPES_SHOWN = 64, 64, 5


class _AnyText(PathConvertor):
    """Matches any id. Starlette's own `path` stops at a line break."""

    regex = r"[\s\S]*"


register_url_convertor("any_text", _AnyText())


@router.get("/workflows/{id:any_text}", response_model=WorkflowOut)
async def get_workflow(id: str, pool: OpenPool, scheduler: AppScheduler) -> WorkflowOut | Response:
    """A running or recently ended workflow. Percent-encode the id."""
    return task_lists.of_workflow(scheduler, pool, scheduler.pool(pool).workflow(id))


@router.get("/status")
async def get_status(pool: OpenPool, scheduler: AppScheduler) -> StatusOut:
    """The pool's machines, resources, owners, flowtime, estimates, model and learner."""
    return views.status(scheduler, pool)


@router.get("/pool")
async def get_pool(pool: OpenPool, scheduler: AppScheduler) -> PoolOut:
    """The pool's settings."""
    scheduler.require_pool(pool)
    return views.settings(pool, scheduler.pool(pool))


@cache
def _page() -> tuple[str, dict[str, str]]:
    """Return the HTML, and headers that let only its own script run, whatever an id holds."""
    html, style, script = (
        (files("service.api") / "page" / name).read_text("utf-8")
        for name in ("status.html", "status.css", "status.js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "connect-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
    )
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f"<script>{script}</script>")
    return html, {"Content-Security-Policy": policy}


def _queued_runs(machine: Machine, timeline: Timeline) -> list[dict[str, object]]:
    queue = zip(timeline.tasks, timeline.starts, timeline.finishes, strict=True)
    return [
        {**Run(machine.id, *task.key, start, finish)._asdict(), "running": task in machine.running}
        for task, start, finish in islice(queue, _QUEUED_DRAWN)
    ]


@router.get("/", include_in_schema=False)
async def status_page(scheduler: AppScheduler, pool: PoolName = DEFAULT_POOL) -> HTMLResponse:
    # This redirects to the pool's replica. If the store is down, the page still loads to say so.
    with suppress(StoreError):
        await scheduler.pools.ensure_open(pool)
    html, headers = _page()
    return HTMLResponse(html, headers=headers)


@router.get("/overview", include_in_schema=False)
async def overview(pool: OpenPool, scheduler: AppScheduler) -> dict[str, object]:
    """The data that the page draws. Programs should use /status."""
    status = views.status(scheduler, pool, _MACHINES_DRAWN, _TYPES_SHOWN)
    state = scheduler.pool(pool)
    machines = state.fleet.machines
    now = scheduler.time_to_show(pool)
    served = scheduler.learning.served.loaded(pool) if scheduler.learning else None
    seconds = list(scheduler.metrics.recent_durations)
    cuts = quantiles(seconds, n=100, method="inclusive") if len(seconds) > 1 else seconds * 99
    return {
        **status.model_dump(),
        "machine_count": len(machines),
        "now": now,
        "flowtimes": [each._asdict() for each in state.history.flowtimes],
        "finished": [run._asdict() for run in state.history.runs],
        "queued": [
            run
            for machine in machines[:_MACHINES_DRAWN]
            for run in _queued_runs(machine, state.forecast.timeline(machine, now))
        ],
        "latency": cuts and {"median": cuts[49], "p99": cuts[98], "recent": seconds[-300:]},
        "verdicts": served.progress.verdicts if served else [],
    }
