"""Submits a workflow. A large one is built in a thread, while its pool answers other requests."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from service.api.schemas.requests import WorkflowIn
from service.core import commands
from service.core.events import Clock, WorkflowSubmitted, WorkloadEstimates
from service.core.forecast.estimates import Estimates, FrozenWorkloads
from service.core.skew import Reading
from service.core.workflow import Workflow
from service.runtime.scheduler import Scheduler
from service.scheduling.requests.timing import note_reading, standing_clock
from service.scheduling.transaction import PreparedSubmission
from service.storage.formats.journal import encode_entry

_Result = TypeVar("_Result")

_MOST_TASKS_ON_THE_LOOP, _MOST_EDGES_ON_THE_LOOP = 200, 2000


async def submit(
    scheduler: Scheduler, pool: str, body: WorkflowIn, team: str | None = None
) -> Workflow:
    """Return the pool's workflow of that id, which may be from an earlier request.

    The pool can change during each step that runs in a thread, so the loop checks it again.
    """
    received = time.time()
    is_small = (
        len(body.tasks) <= _MOST_TASKS_ON_THE_LOOP
        and sum(len(task.parents or ()) + len(task.inputs or ()) for task in body.tasks)
        <= _MOST_EDGES_ON_THE_LOOP
    )

    async def run(work: Callable[[], _Result]) -> _Result:
        """Do one step, and have the pool open afterwards."""
        if is_small:
            return work()
        result = await asyncio.to_thread(work)
        await scheduler.pools.ensure_open(pool)
        return result

    def clock_and_time() -> tuple[Clock | None, float]:
        state = scheduler.pool(pool)
        clock = standing_clock(state, received)
        if team is not None:
            clock = scheduler.pools.get(pool).team_clocks[team].for_request(clock)
        return state.clock, clock.time_of(body.time)

    clock, now = clock_and_time()
    if not is_small and not scheduler.pool(pool).find(body.id):
        # Before the slow part, so that a refusal is quick.
        limit = scheduler.settings.max_unfinished_tasks
        commands.require_room(scheduler.pool(pool), limit, len(body.tasks))
    event = await run(partial(_submission_event, body, now))
    prepared = built_with = None
    while True:
        state = scheduler.pool(pool)
        if state.clock != clock:  # The pool's first machines have come meanwhile.
            (clock, event.time), event.estimates, prepared = clock_and_time(), None, None
        if known := state.find(body.id):
            await run(partial(commands.require_a_repeat, known, event))
            if scheduler.pool(pool).find(body.id) is known:
                return known
        elif prepared is None:
            built_with = None if is_small else state.estimates.freeze_workloads()
            prepared = await run(partial(_prepare, event, built_with or state.estimates))
        elif built_with and not built_with.equals(state.estimates.freeze_workloads()):
            # A restart must build the same workflow from the journal.
            event.estimates, built_with = built_with, None
            prepared = prepared._replace(entry=await run(partial(encode_entry, [event])))
        else:
            with scheduler.transaction(pool, team) as transaction:
                transaction.require_room_for([event])
                reading = Reading(body.time, {"submit": body.time is not None})
                note_reading(transaction, received, reading)
                transaction.stage(event)
                transaction.prepared = prepared
            return prepared.workflow


def _submission_event(body: WorkflowIn, now: float) -> WorkflowSubmitted:
    return body.submission().event(now)


def _prepare(
    event: WorkflowSubmitted, estimates: Estimates | WorkloadEstimates
) -> PreparedSubmission:
    workloads = (
        FrozenWorkloads(estimates) if isinstance(estimates, WorkloadEstimates) else estimates
    )
    return PreparedSubmission(Workflow.of(event, workloads), encode_entry([event]))
