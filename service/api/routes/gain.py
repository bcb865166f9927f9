"""The route that tells a team in shadow mode what it would gain."""

import asyncio

from fastapi import FastAPI

from service.api.routes.admission import OwnPool
from service.api.schemas.answers import GainOut
from service.policies.rules import EFT
from service.runtime.scheduler import Scheduler
from service.simulation.hindsight import Hindsight


def add_gain_route(app: FastAPI, scheduler: Scheduler) -> None:
    one_at_a_time = asyncio.Lock()

    def compare(past: Hindsight, pool: str) -> GainOut:
        predicted = past.predicted(scheduler.spare_policy(pool))
        return GainOut(
            workflows=len(past.scenario.arrivals),
            tasks=past.scenario.task_count,
            observed=past.observed,
            predicted=predicted,
            predicted_eft=past.predicted(EFT),
            lower_bound=past.scenario.lower_bound,
            ratio=predicted / past.observed if past.observed else None,
        )

    @app.get("/gain")
    async def predict_gain(pool: OwnPool) -> GainOut:
        """Simulate the latest finished workflows under the pool's policy. It takes seconds."""
        async with one_at_a_time:
            await scheduler.pools.admit(pool)  # We may have waited for the lock.
            state = scheduler.pool(pool)
            scheduler.require_pool(pool)
            with scheduler.freezer.paused():
                return await asyncio.to_thread(compare, Hindsight.of(state), pool)
