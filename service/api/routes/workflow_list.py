"""`GET /workflows`: a pool's workflows, filtered and sorted, a page at a time."""

import asyncio
import base64
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from heapq import nlargest, nsmallest
from itertools import islice
from math import inf
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request

from service.api.access import owner_refusal
from service.api.expected_finishes import ExpectedFinishes, ended_deadline_status, refresh_forecast
from service.api.routes.dependencies import AppScheduler, RequestCaller, existing_pool, read_pool
from service.api.schemas.answers import DeadlineStatus, ListedWorkflow, WorkflowsOut
from service.api.schemas.queries import WorkflowsQuery
from service.core.archive import Packed, Summary, summary_of
from service.core.errors import InvalidInputError
from service.core.pool import Pool
from service.core.workflow import Workflow
from service.runtime.scheduler import Scheduler

router = APIRouter()

# What is sorted by, and the workflow's id. A page starts past the last key of the page before it.
_SortKey = tuple[float, str]
_Entry = Workflow | Packed
_Found = list[tuple[_SortKey, _Entry]]
_LARGEST_FIRST = ("newest", "priority", "flowtime")
# A listing waits for a forecast that has this many of the newest running workflows.
_WORKFLOWS_AWAITED = 1000


@router.get("/workflows")
async def list_workflows(
    query: Annotated[WorkflowsQuery, Query()],
    scheduler: AppScheduler,
    caller: RequestCaller,
    request: Request,
) -> WorkflowsOut:
    """The running and recently ended workflows, without their tasks.

    Workflows that come or end meanwhile do not shift the pages. A workflow whose priority, deadline
    or finish changes can move between pages.
    """
    after = _decoded(query.next) if query.next else None
    if query.owner is not None and not caller.may_see(query.owner):
        raise owner_refusal(caller, f"list those of {query.owner!r}")
    query.owner = caller.owner or query.owner
    pool = await existing_pool(scheduler, query.pool)
    if query.status in (None, "running"):
        newest = islice(reversed(pool.running.values()), _WORKFLOWS_AWAITED)
        wanted = (each for each in newest if each.status == "running")
        await refresh_forecast(scheduler, query.pool, wanted, query.wait)
    # One at a time, because each busy thread slows the event loop.
    async with request.app.state.listing_lock:
        search = await read_pool(scheduler, query.pool, partial(_search_in, scheduler, query))
        found = await asyncio.to_thread(search, after)
    return await scheduler.pools.read(query.pool, partial(_page, scheduler, query, found))


def _search_in(
    scheduler: Scheduler, query: WorkflowsQuery, pool: Pool
) -> Callable[[_SortKey | None], _Found]:
    """Return a search in copies of the pool's lists, during which its other requests go on."""
    finishes = ExpectedFinishes(scheduler, query.pool)
    listing = _Listing(query, finishes, finishes.deadlines() if query.deadline else {})
    # An OrderedDict is far quicker to copy as a plain dict.
    running, ended = pool.running, pool.finished.entries
    ids = [*dict.keys(ended), *running]
    entries = [*dict.values(ended), *running.values()]
    # Backwards, the newest mostly come first, and so few others ever enter the page.
    return partial(listing.first_after, zip(reversed(ids), reversed(entries), strict=True))


def _page(scheduler: Scheduler, query: WorkflowsQuery, found: _Found) -> WorkflowsOut:
    finishes, page = ExpectedFinishes(scheduler, query.pool), found[: query.limit]
    return WorkflowsOut(
        workflows=[listed(id, entry, finishes) for (_, id), entry in page],
        next=_encoded(page[-1][0]) if len(found) > len(page) else None,
        now=finishes.now,
    )


def listed(workflow_id: str, entry: _Entry, finishes: ExpectedFinishes) -> ListedWorkflow:
    summary = summary_of(entry)
    answer = ListedWorkflow(
        id=workflow_id,
        submitted_at=summary.arrival,
        task_count=entry.task_count,
        deadline_status=ended_deadline_status(summary),
        **summary._asdict(),
    )
    if isinstance(entry, Workflow) and summary.status == "running":
        fields = {"tasks_left": entry.unfinished_tasks, **finishes.of(entry)._asdict()}
        return answer.model_copy(update=fields)
    return answer


class _Listing:
    """Filters and sorts in a thread. It reads none of the pool's caches."""

    def __init__(
        self,
        query: WorkflowsQuery,
        finishes: ExpectedFinishes,
        deadlines: Mapping[str, DeadlineStatus | None],
    ) -> None:
        self._query, self._finishes, self._deadlines = query, finishes, deadlines

    def first_after(self, entries: Iterable[tuple[str, _Entry]], after: _SortKey | None) -> _Found:
        """Return a page of the matches, and one more if there is one."""
        text, falls = self._query.q.casefold(), self._query.sort in _LARGEST_FIRST
        described = ((id, e, summary_of(e)) for id, e in entries if text in id.casefold())
        matches = (
            ((self._sort_value(entry, summary), id), entry)
            for id, entry, summary in described
            if self._matches(id, summary)
        )
        later = (m for m in matches if after is None or (m[0] < after if falls else m[0] > after))
        return (nlargest if falls else nsmallest)(self._query.limit + 1, later)

    def _matches(self, workflow_id: str, summary: Summary) -> bool:
        query = self._query
        if query.status not in (None, summary.status) or query.owner not in (None, summary.owner):
            return False
        if query.deadline is None:
            return True
        return query.deadline == (
            self._deadlines.get(workflow_id) or ended_deadline_status(summary)
        )

    def _sort_value(self, entry: _Entry, summary: Summary) -> float:
        """A workflow that lacks what is sorted by goes last."""
        match self._query.sort:
            case "newest" | "oldest":
                return summary.arrival
            case "priority":
                return summary.priority
            case "deadline":
                return inf if summary.deadline is None else summary.deadline
            case "flowtime":
                return -inf if summary.flowtime is None else summary.flowtime
            case "finish":
                finish = self._finishes.simulated(entry) if isinstance(entry, Workflow) else None
                return inf if finish is None or finish.expected is None else finish.expected
        return 0.0


def _encoded(key: _SortKey) -> str:
    return base64.urlsafe_b64encode(msgspec.msgpack.encode(key)).decode().rstrip("=")


def _decoded(token: str) -> _SortKey:
    try:
        return msgspec.msgpack.decode(base64.urlsafe_b64decode(token + "=="), type=_SortKey)
    except (ValueError, msgspec.DecodeError):
        raise InvalidInputError(
            "invalid_request", "next: send the `next` of the page before, as it came"
        ) from None
