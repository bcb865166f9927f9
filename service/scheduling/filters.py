"""The cycle's second step: which machines may have a task, and why the others may not.

To add a filter, write its function, list it in `_REQUIREMENTS` or `_PREFERENCES`, and name its
reason in `Reason`. A requirement on what tasks and machines declare also belongs in `can_run`.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Literal

import numpy as np

from service.core.errors import ConflictError
from service.core.forecast.table import Mask
from service.core.placement import PlacementContext
from service.core.specs import MachineSpec, TaskSpec
from service.core.task import Task

Reason = Literal[
    "draining",
    "not_a_candidate",
    "missing_labels",
    "too_few_slots",
    "ends_too_soon",
    "failed_this_task",
    "keeps_failing",
    "trial_elsewhere",
]
# Returns which machines to rule out, or None if it has nothing to say about this task.
Filter = Callable[[PlacementContext], Mask | None]


def _draining(context: PlacementContext) -> Mask | None:
    return context.table.draining


def _not_a_candidate(context: PlacementContext) -> Mask | None:
    candidates = context.task.spec.candidates
    return None if candidates is None else context.table.not_among(candidates)


def _missing_labels(context: PlacementContext) -> Mask | None:
    labels = context.task.spec.labels
    return context.table.without(labels) if labels else None


def _too_few_slots(context: PlacementContext) -> Mask | None:
    slots = context.task.spec.slots
    return context.table.slots < slots if slots > 1 else None


def _ends_too_soon(context: PlacementContext) -> Mask | None:
    available_until = context.table.available_until
    return None if available_until is None else context.finishes > available_until


def _failed_this_task(context: PlacementContext) -> Mask | None:
    """Rule out the machines that have failed the task more often than another has."""
    if not context.task.failed_on:
        return None
    failures, rows = np.zeros(len(context.table.machines)), context.table.rows
    for machine_id, count in Counter(context.task.failed_on).items():
        if machine_id in rows:
            failures[rows[machine_id]] = count
    has_failed_more: Mask = failures > failures[context.allowed].min()
    return has_failed_more


def _keeps_failing(context: PlacementContext) -> Mask | None:
    failing = context.pool.fleet.failing
    return ~context.table.not_among(machine.id for machine in failing) if failing else None


# These are never broken. Each has the words for its machines in a refusal. They apply in order,
# and a machine keeps the first reason that it is ruled out for.
_REQUIREMENTS: dict[Reason, tuple[Filter, str]] = {
    "draining": (_draining, "draining"),
    "not_a_candidate": (_not_a_candidate, "not among its candidates"),
    "missing_labels": (_missing_labels, "without all of its labels {spec.labels}"),
    "too_few_slots": (_too_few_slots, "with fewer than its {spec.slots} slots"),
    "ends_too_soon": (_ends_too_soon, "whose available_until comes before it would finish"),
}
# Each of these is passed over if it would leave no machine.
_PREFERENCES: dict[Reason, Filter] = {
    "failed_this_task": _failed_this_task,
    "keeps_failing": _keeps_failing,
}


class NoMachineFitsError(ConflictError):
    def __init__(self, task: Task, reasons: Mapping[str, int]) -> None:
        counted = "; ".join(
            f"{reasons[reason]} {words.format(spec=task.spec)}"
            for reason, (_, words) in _REQUIREMENTS.items()
            if reason in reasons
        )
        super().__init__(
            "no_machine_fits" if reasons else "no_machines",
            f"no machine fits task {task.id!r} of workflow {task.workflow_id!r}: "
            f"{counted or 'this pool has no machines'}. POST /machines to add one, and ask again",
        )
        self.reasons = dict(reasons)


def apply_filters(context: PlacementContext) -> None:
    """Rule out machines in the context. Raise NoMachineFitsError if none is left."""
    for reason, (requirement, _) in _REQUIREMENTS.items():
        if (mask := requirement(context)) is not None:
            context.rule_out(reason, mask)
    if not context.table.machines or (context.exclusions and not context.allowed.any()):
        counts = {reason: int(mask.sum()) for reason, mask in context.exclusions.items()}
        raise NoMachineFitsError(context.task, +Counter(counts))
    for reason, preference in _PREFERENCES.items():
        if (mask := preference(context)) is not None and (context.allowed & ~mask).any():
            context.rule_out(reason, mask)


def can_run(task: TaskSpec, machine: MachineSpec) -> bool:
    """Say whether a machine that is in no pool meets the requirements that a task declares."""
    return (
        (task.candidates is None or machine.id in task.candidates)
        and all(label in machine.labels for label in task.labels)
        and task.slots <= machine.slots
    )
