"""Logs who took each operator's action."""

import logging
from collections.abc import Iterable

from service.api.keys import Caller
from service.core import events
from service.logs import about

logger = logging.getLogger(__name__)


def log_action(caller: Caller, pool: str, action: str, description: str) -> None:
    """Log an action that has been carried out. `description` must quote any user's text."""
    extra = about("operator_action", pool) | {"who": caller.name, "action": action}
    logger.info("pool %r: %r %s", pool, caller.name, description, extra=extra)


def log_events(caller: Caller, pool: str, journaled: Iterable[events.Event]) -> None:
    for event in journaled:
        if described := _describe(event):
            log_action(caller, pool, *described)


def _describe(event: events.Event) -> tuple[str, str] | None:
    """Return the action's name and its description, if the event is an operator's action."""
    match event:
        case events.TaskAssigned() | events.TaskFinished() | events.TasksOffered():
            return None  # Nearly all events, which need not try the cases below.
        case events.WorkflowChanged(change="cancelled"):
            return "cancel", f"cancelled workflow {event.workflow_id!r}"
        case events.TaskStopped(by_operator=True):
            return "cancel", f"cancelled task {event.task_id!r} of workflow {event.workflow_id!r}"
        case events.WorkflowAmended():
            terms = f"priority {event.priority:g} and deadline {event.deadline}"
            return "change", f"gave workflow {event.workflow_id!r} {terms}"
        case events.CordonChanged():
            action = "cordon" if event.cordoned else "uncordon"
            return action, f"{action}ed machine {event.machine_id!r}"
        case events.MachineChanged(change="draining"):
            return "drain", f"drained machine {event.machine_id!r}"
        case events.SharesSet():
            return "shares", f"set the shares to {event.weights!r}"
        case events.RunTimesTaught():
            return "teach", f"taught the run times of {len(event.tasks)} past tasks"
    return None
