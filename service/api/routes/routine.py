"""Says which requests are routine: those that are about a few tasks, and nothing larger.

Any other may cost in proportion to a workflow, the line or the fleet, however small its body is.
"""

from collections.abc import Sequence

from pydantic import BaseModel

from service.api.schemas import requests
from service.api.schemas.events import EventIn, TaskEventIn
from service.core.pool import Pool
from service.runtime.quick_callers import has_short_cycle

# Beside the work on more tasks than this, the handover to a thread costs little.
_MOST_TASKS = 32
_ROUTINE_EVENTS = frozenset(
    (
        "task_queued",
        "task_started",
        "task_finished",
        "task_failed",
        "task_cancelled",
        "task_reset",
        "workflow_closed",
    )
)


def is_routine(body: BaseModel) -> bool:
    match body:
        case requests.DispatchIn():
            return not body.machines and _are_routine(body.events or (), len(body.ready or ()))
        case requests.EventsIn():
            return _are_routine(body.events, 0)
        case requests.BatchIn() | requests.TasksIn():
            return len(body.tasks) <= _MOST_TASKS
    return isinstance(body, requests.AssignIn)


def places_few(body: BaseModel, pool: Pool) -> bool:
    """Say whether a routine request can place only a few tasks, given the pool's line and room."""
    if not isinstance(body, requests.DispatchIn):
        return True
    ending = ((e.workflow_id, e.task_id) for e in body.events or () if isinstance(e, TaskEventIn))
    return has_short_cycle(pool, ending, body.lookahead)


def _are_routine(events: Sequence[EventIn], offers: int) -> bool:
    is_few = len(events) + offers <= _MOST_TASKS
    return is_few and all(event.type in _ROUTINE_EVENTS for event in events)
