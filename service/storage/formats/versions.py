"""Which version of a format each fact needs. A store is written in the oldest that will do.

Versions only add, so nothing is ever rewritten. A store is marked with a newer version just before
its first entry that needs it, and older releases can open it until then.
"""

from collections.abc import Container, Sequence
from math import inf

from service.core import events
from service.core.pool import Pool
from service.core.specs import MachineSpec
from service.core.task import Task
from service.core.workflow import Workflow

NEWEST_SNAPSHOT_VERSION = 2


def format_needed(entry: Sequence[events.Event], former_machines: Container[str] = ()) -> int:
    """Return the first version of the store's format whose readers can apply all these events."""
    if any(map(_needs_format_3, entry)):
        return 3
    return 2 if any(_needs_format_2(event, former_machines) for event in entry) else 1


def workflow_version(workflow: Workflow) -> int:
    """Return the first version of the snapshot format whose readers keep all of the workflow."""
    is_newer = _has_terms(workflow) or workflow.amended_at > -inf
    return 2 if is_newer or any(map(_needs_snapshot_2, workflow.tasks)) else 1


def pool_version(pool: Pool) -> int:
    """Like `workflow_version`, for what a pool holds beside its workflows.

    Sums that only newer policies read, such as an owner's recent work, do not count.
    """
    is_newer = (
        pool.notices.count
        or pool.owners.weights
        or any(former.cordoned for former in pool.fleet.former.values())
        or any(
            _has_resources_or_kind(machine.spec) or machine.cordoned or machine.cordon_since > -inf
            for machine in pool.fleet.by_id.values()
        )
    )
    return 2 if is_newer else 1


def _needs_format_2(event: events.Event, former_machines: Container[str]) -> bool:
    match event:
        case events.TaskFinished() | events.TaskStopped():
            return event.machine_id in former_machines
        case events.WorkflowSubmitted():
            return event.estimates is not None
    return isinstance(event, events.ClockAdjusted)


def _needs_format_3(event: events.Event) -> bool:
    match event:
        case events.TaskAssigned():
            return event.dispatched or bool(event.gpus)
        case events.TaskSeen():
            return event.gpus is not None
        case events.TaskFinished() | events.TaskDeferred():
            return False
        case events.TaskStopped() | events.WorkflowChanged():
            return event.by_operator
        case events.WorkflowSubmitted():
            has_curves = bool(event.estimates and event.estimates.curves)
            return has_curves or _has_terms(event) or event.dag.has_resources_or_data_details
        case events.TasksAdded():
            return event.dag.has_resources_or_data_details
        case events.TaskRevised():
            return event.size is not None or any(each.id is not None for each in event.inputs)
        case events.MachinesDeclared():
            return any(map(_has_resources_or_kind, event.machines))
    # Format 2 has no other events.
    return not isinstance(event, events.MachineChanged | events.ClockAdjusted)


def _needs_snapshot_2(task: Task) -> bool:
    """Only a task with resources has GPUs, and only a workflow with an engine has offers."""
    return task.declared.has_resources_or_data_details or task.spec.has_resources_or_data_details


def _has_terms(workflow: Workflow | events.WorkflowSubmitted) -> bool:
    optional = workflow.owner, workflow.deadline, workflow.engine
    return workflow.priority != 0 or optional != (None, None, None)


def _has_resources_or_kind(machine: MachineSpec) -> bool:
    return bool(machine.resources) or machine.kind is not None
