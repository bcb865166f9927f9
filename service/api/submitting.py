"""Taking in a workflow. A large one is made ready in a thread, while its pool goes on working."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from service.api.requests import WorkflowIn
from service.api.scheduler import Scheduler
from service.core import commands
from service.core.dag import Dag
from service.core.estimates import Estimates
from service.core.events import Clock, WorkflowSubmitted
from service.core.workflow import Workflow
from service.storage.codec import encode_entry

_Result = TypeVar("_Result")

_MOST_TASKS_ON_THE_LOOP, _MOST_EDGES_ON_THE_LOOP = 200, 2000


async def submit(scheduler: Scheduler, pool: str, body: WorkflowIn) -> Workflow:
    """Give the pool's workflow of that id, which may be from an earlier request."""
    is_small = (
        len(body.tasks) <= _MOST_TASKS_ON_THE_LOOP
        and sum(len(task.parents or ()) + len(task.inputs or ()) for task in body.tasks)
        <= _MOST_EDGES_ON_THE_LOOP
    )

    async def run(work: Callable[[], _Result]) -> _Result:
        """The pool may be another by the time that this returns."""
        if is_small:
            return work()
        result = await asyncio.to_thread(work)
        await scheduler.pools.admit(pool)
        return result

    def dated() -> tuple[Clock | None, float]:
        state = scheduler.pool(pool)
        return state.clock, commands.event_time(state, body.time, time.time())

    clock, now = dated()
    event = await run(partial(_event, body, now))
    try:
        entry = None
        while True:
            state = scheduler.pool(pool)
            if state.clock != clock:  # The pool's first machines have come meanwhile.
                scheduler.scrap.add(event.built)
                (clock, event.time), event.built, entry = dated(), None, None
            if known := state.find(body.id):
                await run(partial(commands.require_a_repeat, known, event))
                if scheduler.pool(pool).find(body.id) is known:
                    return known
            elif entry is None:
                entry = await run(partial(_prepare, event, state.estimates))
            else:
                with scheduler.transaction(pool) as ledger:
                    ledger.add_last(event)
                    ledger.entry = entry
                return ledger.pool.workflow(body.id)
    finally:
        scheduler.scrap.add(event.built)


def _event(body: WorkflowIn, now: float) -> WorkflowSubmitted:
    dag = Dag(task.spec() for task in body.tasks)
    plan = body.plan.machines() if body.plan else None
    return commands.submission(body.id, dag, now, body.open, plan)


def _prepare(event: WorkflowSubmitted, estimates: Estimates) -> bytes:
    event.built = Workflow.of(event, estimates)
    return encode_entry([event])
