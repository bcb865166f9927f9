"""Keeps the requests of a team's key to the workflows of its owner."""

from collections.abc import Iterable, Sequence
from urllib.parse import quote

from pydantic import BaseModel

from service.api.access import owner_refusal
from service.api.keys import Caller
from service.api.schemas import requests
from service.api.schemas.events import EventIn
from service.core.pool import Pool


def require_own(caller: Caller, pool: Pool, workflow_ids: Iterable[str]) -> None:
    """Refuse a team's key if any of these workflows exists, and is another owner's."""
    for workflow_id in dict.fromkeys(workflow_ids) if caller.owner is not None else ():
        if (summary := pool.summary_of(workflow_id)) and summary.owner != caller.owner:
            raise owner_refusal(caller, f"use workflow {workflow_id!r}, which is not one of them")


def confine(body: BaseModel, caller: Caller, pool: Pool) -> None:
    """Refuse a body that reaches beyond a team's own work, or else make it the team's, in place.

    Its workflows get the key's owner, and its engine a name that no other team can give.
    """
    if caller.owner is None:
        return
    if pool.clock is None:
        raise owner_refusal(caller, "set up a pool, and this one has no machines yet")
    match body:
        case requests.DispatchIn():
            body.engine = _engine_name(caller.owner, body.engine)
            _require_unchanged(caller, pool, body.machines or ())
            body.machines = None
            _claim(caller, pool, body.workflows or ())
            require_own(caller, pool, (each.workflow_id for each in body.tasks or ()))
            _check_events(caller, pool, body.events or ())
            _check_asks(caller, pool, body.ready or ())
        case requests.SyncIn():
            if body.engine is not None:
                body.engine = _engine_name(caller.owner, body.engine)
            _require_unchanged(caller, pool, body.machines or ())
            body.machines = None
            _claim(caller, pool, body.workflows)
        case requests.WorkflowIn():
            _claim(caller, pool, [body])
        case requests.TasksIn():
            require_own(caller, pool, [body.workflow_id])
        case requests.AssignIn():
            _check_asks(caller, pool, [body])
        case requests.BatchIn():
            _check_asks(caller, pool, body.tasks)
        case requests.EventsIn():
            _check_events(caller, pool, body.events)
        case requests.MachinesIn():
            _require_unchanged(caller, pool, body.machines)
        case _:
            raise owner_refusal(caller, "send this request")


def _engine_name(owner: str, name: str | None) -> str:
    return f"{quote(owner, safe='')}/{name or ''}"


def _claim(
    caller: Caller,
    pool: Pool,
    workflows: Sequence[requests.WorkflowIn | requests.WorkflowStateIn],
) -> None:
    for workflow in workflows:
        if workflow.owner not in (None, caller.owner):
            raise owner_refusal(caller, f"submit work as {workflow.owner!r}")
        workflow.owner = caller.owner
    require_own(caller, pool, (workflow.id for workflow in workflows))


def _check_asks(caller: Caller, pool: Pool, asks: Iterable[requests.AskIn]) -> None:
    require_own(caller, pool, (ask.workflow_id or ask.task_id for ask in asks))


def _check_events(caller: Caller, pool: Pool, events: Iterable[EventIn]) -> None:
    reports = [event.report() for event in events]
    for report in (each for each in reports if each.workflow_id is None):
        machine = pool.fleet.by_id.get(report.machine_id or "")
        # An adapter repeats an operator's drain when it lists its machines.
        if not (report.type == "machine_draining" and machine and machine.state == "draining"):
            raise owner_refusal(caller, f"send {report.type}")
    require_own(caller, pool, (each.workflow_id for each in reports if each.workflow_id))


def _require_unchanged(caller: Caller, pool: Pool, machines: Iterable[requests.MachineIn]) -> None:
    """An engine may list the machines as the pool has them, which then changes nothing."""
    for machine in machines:
        known = pool.fleet.by_id.get(machine.id)
        if known is None or known.state == "lost" or known.spec != machine.spec():
            raise owner_refusal(caller, f"add or change machine {machine.id!r}")
