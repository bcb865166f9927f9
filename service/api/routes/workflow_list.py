"""`GET /workflows`: a pool's workflows, newest first, a page at a time."""

import asyncio
import base64
from collections.abc import Iterable
from heapq import nlargest
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field, model_validator

from service.api.routes.dependencies import AppScheduler
from service.api.schemas.answers import ListedWorkflow, WorkflowsOut
from service.core.archive import Packed, Summary, summary_of
from service.core.errors import InvalidInputError
from service.core.workflow import Workflow, WorkflowStatus
from service.settings import DEFAULT_POOL

router = APIRouter()

# A workflow's arrival and id. A page starts below the last key of the page before it.
_SortKey = tuple[float, str]


class ListQuery(BaseModel):
    pool: str = Field(DEFAULT_POOL, min_length=1, max_length=256)
    status: WorkflowStatus | None = None
    owner: str | None = None
    q: str = Field("", max_length=4096, description="Text in the id, in upper or lower case.")
    limit: int = Field(100, ge=1, le=1000)
    next: str | None = Field(None, description="The `next` of the page before.")

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, query: dict[str, Any]) -> dict[str, Any]:
        """A form sends `status=` for a filter that is not set."""
        return {name: value for name, value in query.items() if value != "" or name == "pool"}


@router.get("/workflows")
async def list_workflows(
    query: Annotated[ListQuery, Query()], scheduler: AppScheduler, request: Request
) -> WorkflowsOut:
    """The running and recently ended workflows, newest first, without their tasks."""
    before = _decoded(query.next) if query.next else None
    # One at a time, because each busy thread slows the event loop.
    async with request.app.state.listing_lock:
        await scheduler.pools.ensure_open(query.pool)
        scheduler.require_pool(query.pool)
        pool = scheduler.pool(query.pool)
        # The thread gets copies, so the pool's other requests go on. An OrderedDict is far
        # quicker to copy as a plain dict.
        running, ended = pool.running, pool.finished.entries
        ids = [*dict.keys(ended), *running]
        entries = [*dict.values(ended), *running.values()]
        # Backwards, the newest mostly come first, and so few others ever enter the page.
        pairs = zip(reversed(ids), reversed(entries), strict=True)
        return await asyncio.to_thread(_page, pairs, query, before)


def _page(
    entries: Iterable[tuple[str, Workflow | Packed]], query: ListQuery, before: _SortKey | None
) -> WorkflowsOut:
    text = query.q.casefold()
    summaries = ((id, summary_of(entry)) for id, entry in entries if text in id.casefold())
    matches = (
        ((summary.arrival, id), summary)
        for id, summary in summaries
        if query.status in (None, summary.status) and query.owner in (None, summary.owner)
        if before is None or (summary.arrival, id) < before
    )
    found = nlargest(query.limit + 1, matches)
    page = found[: query.limit]
    return WorkflowsOut(
        workflows=[_listed(id, summary) for (_, id), summary in page],
        next=_encoded(page[-1][0]) if len(found) > len(page) else None,
    )


def _listed(workflow_id: str, summary: Summary) -> ListedWorkflow:
    return ListedWorkflow(id=workflow_id, submitted_at=summary.arrival, **summary._asdict())


def _encoded(key: _SortKey) -> str:
    return base64.urlsafe_b64encode(msgspec.msgpack.encode(key)).decode().rstrip("=")


def _decoded(token: str) -> _SortKey:
    try:
        return msgspec.msgpack.decode(base64.urlsafe_b64decode(token + "=="), type=_SortKey)
    except (ValueError, msgspec.DecodeError):
        raise InvalidInputError(
            "invalid_request", "next: send the `next` of the page before, as it came"
        ) from None
