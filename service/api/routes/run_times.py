"""`POST /run-times`, which teaches a pool the run times of tasks that ran before it knew them."""

from fastapi import APIRouter

from service.api import audit
from service.api.routes.dependencies import AppScheduler, OpenPool, RequestCaller
from service.api.routes.pool_route import PoolRoute
from service.api.schemas import answers
from service.api.schemas.run_times import RunTimesIn, RunTimesOut
from service.core.events import RunTimesTaught

router = APIRouter(route_class=PoolRoute, responses=answers.ERRORS)


@router.post("/run-times")
def teach_run_times(
    body: RunTimesIn, pool: OpenPool, scheduler: AppScheduler, caller: RequestCaller
) -> RunTimesOut:
    """Learn the types that the pool does not know yet. It can create the pool.

    Speeds are not taught. Tasks that give a `workload` do not use what was taught.
    """
    types = dict.fromkeys(task.type for task in body.tasks)
    with scheduler.transaction(pool, caller.owner) as transaction:
        known = {name for name in types if transaction.pool.estimates.knows_type(name)}
        if new := tuple(task.past_task() for task in body.tasks if task.type not in known):
            transaction.stage(RunTimesTaught(new))
    audit.log_events(caller, pool, transaction.events)
    return RunTimesOut(
        learned=[name for name in types if name not in known],
        already_known=[name for name in types if name in known],
    )
