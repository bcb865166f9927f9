"""The routes that read a pool's machines, lost ones included."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, get_args

from fastapi import APIRouter, Query

from service.api.keys import Caller
from service.api.machine_views import MachineViews
from service.api.routes.dependencies import AppScheduler, RequestCaller, read_pool
from service.api.schemas.operators import MachineDetailOut, MachineListOut, MachineProblem
from service.api.schemas.queries import MachineFilter, MachineQuery, MachinesQuery
from service.core.machines import Machine
from service.core.pool import Pool
from service.runtime.scheduler import Scheduler

router = APIRouter()

_RANKS = {kind: rank for rank, kind in enumerate(get_args(MachineProblem))}


@router.get("/machines")
async def list_machines(
    query: Annotated[MachinesQuery, Query()], scheduler: AppScheduler, caller: RequestCaller
) -> MachineListOut:
    """The machines, a page at a time, with their problems, tasks and reservations."""
    return await read_pool(scheduler, query.pool, partial(_listing, scheduler, query, caller))


@router.get("/machines/{id:any_text}")
async def get_machine(
    id: str, query: Annotated[MachineQuery, Query()], scheduler: AppScheduler, caller: RequestCaller
) -> MachineDetailOut:
    """One machine, with its queue and its latest tasks. Percent-encode the id."""
    page = slice(query.offset, query.offset + query.limit)

    def describe(pool: Pool) -> MachineDetailOut:
        return MachineViews(scheduler, query.pool, caller).detail(pool.fleet.machine(id), page)

    return await read_pool(scheduler, query.pool, describe)


def _listing(
    scheduler: Scheduler, query: MachinesQuery, caller: Caller, pool: Pool
) -> MachineListOut:
    views, text = MachineViews(scheduler, query.pool, caller), query.q.casefold()

    def gravity(machine: Machine) -> int:
        return min((_RANKS[each.kind] for each in views.problems(machine)), default=len(_RANKS))

    def has_state(machine: Machine, state: MachineFilter | None) -> bool:
        if state == "problem":
            return gravity(machine) < len(_RANKS)
        if state == "active":
            until = machine.spec.available_until
            return machine.takes_work and (until is None or until > views.now)
        return machine.cordoned if state == "cordoned" else state in (None, machine.state)

    keys: dict[str, Callable[[Machine], Any]] = {
        "problems": gravity,
        "id": lambda machine: machine.id,
        "busy": lambda machine: (-machine.busy_slots / machine.spec.slots, -len(machine.waiting)),
        "speed": lambda machine: -machine.speed,
    }
    matches = [
        machine
        for machine in pool.fleet.by_id.values()
        if not text or any(text in word.casefold() for word in _words_of(machine))
        if has_state(machine, query.state)
    ]
    page = sorted(matches, key=keys[query.sort])[query.offset : query.offset + query.limit]
    return MachineListOut(now=views.now, total=len(matches), machines=[*map(views.listed, page)])


def _words_of(machine: Machine) -> tuple[str, ...]:
    return machine.id, machine.spec.kind or "", *machine.spec.labels
