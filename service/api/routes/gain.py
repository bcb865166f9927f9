"""`GET /gain`, which tells a team in shadow mode what it would gain."""

import asyncio

from fastapi import APIRouter, Request

from service.api.routes.dependencies import AppScheduler, OpenPool, read_pool
from service.api.schemas.answers import GainOut
from service.runtime.scheduler import Scheduler
from service.simulation.hindsight import Hindsight

router = APIRouter()


@router.get("/gain")
async def predict_gain(pool: OpenPool, scheduler: AppScheduler, request: Request) -> GainOut:
    """Simulate the latest finished workflows under the pool's policy. It takes seconds.

    It takes up to 5,000 tasks, with the run times and speeds that the pool measured, and adds the
    engine's own delay for each step. The policy places batches without deferring. Transfers and
    waits for another graph's results are left out, so it promises too much where those matter.
    """
    async with request.app.state.gain_lock:
        past = await read_pool(scheduler, pool, Hindsight.of)
        return await asyncio.to_thread(_compare, past, pool, scheduler)


def _compare(past: Hindsight, pool: str, scheduler: Scheduler) -> GainOut:
    predicted = past.predicted(scheduler.copy_policy(pool))
    return GainOut(
        workflows=len(past.scenario.arrivals),
        tasks=past.scenario.task_count,
        observed=past.observed,
        predicted=predicted,
        predicted_eft=past.predicted_eft(),
        lower_bound=past.scenario.lower_bound,
        ratio=predicted / past.observed if past.observed else None,
    )
