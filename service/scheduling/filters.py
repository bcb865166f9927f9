"""The cycle's second step: which machines may have a task, and why the others may not.

To add a filter, write its function, list it in `_REQUIREMENTS` or `_PREFERENCES`, and name its
reason in `Reason`. A requirement on what tasks and machines declare also belongs in `can_run`.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from math import inf
from typing import Literal

import numpy as np

from service.core.errors import ConflictError
from service.core.failures import FAILURE_PATIENCE
from service.core.forecast.table import FleetTable, Mask, Suitability
from service.core.machines import Machine
from service.core.placement import PlacementContext
from service.core.resources import GPU, MEMORY, SLOTS, covers, in_words
from service.core.specs import MachineSpec, Need, TaskSpec
from service.core.task import Task

Reason = Literal[
    "draining",
    "cordoned",
    "not_a_candidate",
    "missing_labels",
    "too_few_slots",
    "too_few_gpus",
    "too_little_memory",
    "missing_resources",
    "ends_too_soon",
    "failed_this_task",
    "fails_this_type",
    "keeps_failing",
    "trial_elsewhere",
    "no_room",
]
# Each returns which machines to rule out, or None if it has nothing to say about this task.
Requirement = Callable[[FleetTable, Need], Mask | None]
Preference = Callable[[PlacementContext], Mask | None]


def _not_a_candidate(table: FleetTable, need: Need) -> Mask | None:
    return None if need.candidates is None else table.not_among(need.candidates)


def _missing_labels(table: FleetTable, need: Need) -> Mask | None:
    return table.without(need.labels) if need.labels else None


def _too_few_slots(table: FleetTable, need: Need) -> Mask | None:
    return table.slots < need.slots if need.slots > 1 else None


def _too_little(name: str | None) -> Requirement:
    """Return the requirement for one resource, or with None for all of them."""

    def requirement(table: FleetTable, need: Need) -> Mask | None:
        amounts = need.resources and tuple(
            each for each in need.resources if name in (None, each[0])
        )
        return table.short_of(amounts, table.resources) if amounts else None

    return requirement


def has_waited_long(context: PlacementContext) -> bool:
    """Say whether the task has been in the line for so long that it may go where tasks failed."""
    offer = context.task.offer
    return offer is not None and context.now >= offer.time + FAILURE_PATIENCE


def preferences_lapse_at(context: PlacementContext) -> float:
    """Return when waiting could next open a machine that failures have ruled out for the task."""
    offer, masks = context.task.offer, context.exclusions
    if offer is None or not any(masks[each].any() for each in masks if each in _PREFERENCES):
        return inf
    return offer.time + FAILURE_PATIENCE * (1 + (context.now - offer.time) // FAILURE_PATIENCE)


def _failed_this_task(context: PlacementContext) -> Mask | None:
    """Rule out the machines that have failed the task more often than another has."""
    if not context.task.failed_on or has_waited_long(context):
        return None
    failures, rows = np.zeros(len(context.table.machines)), context.table.rows
    for machine_id, count in Counter(context.task.failed_on).items():
        if machine_id in rows:
            failures[rows[machine_id]] = count
    has_failed_more: Mask = failures > failures[context.allowed].min()
    return has_failed_more


def _fails_this_type(context: PlacementContext) -> Mask | None:
    failures, task_type = context.pool.type_failures, context.task.spec.type
    if task_type not in failures.by_type:
        return None
    mask = np.zeros(len(context.table.machines), np.bool_)
    for place in failures.avoided(task_type):
        mask[context.table.rows_of(place)] = True
    return mask if mask.any() else None


def _keeps_failing(context: PlacementContext) -> Mask | None:
    failing = context.pool.fleet.failing
    return ~context.table.not_among(machine.id for machine in failing) if failing else None


# These are never broken, and depend only on what is declared. Each has the words for its machines
# in a refusal. They apply in order, and a machine keeps the first reason that it is ruled out for.
_REQUIREMENTS: dict[Reason, tuple[Requirement, str]] = {
    "draining": (lambda table, _: table.draining, "draining"),
    "cordoned": (lambda table, _: table.cordoned, "cordoned"),
    "not_a_candidate": (_not_a_candidate, "not among its candidates"),
    "missing_labels": (_missing_labels, "without all of its labels {spec.labels}"),
    "too_few_slots": (_too_few_slots, "with fewer than its {spec.slots} slots"),
    "too_few_gpus": (_too_little(GPU), "without its {amounts[gpu]}"),
    "too_little_memory": (_too_little(MEMORY), "without its {amounts[memory]}"),
    "missing_resources": (_too_little(None), "without its {others}"),
}
_ENDS_TOO_SOON = "whose available_until comes before it would finish"
# Each of these is passed over if it would leave no machine.
_PREFERENCES: dict[Reason, Preference] = {
    "failed_this_task": _failed_this_task,
    "fails_this_type": _fails_this_type,
    "keeps_failing": _keeps_failing,
}
# What users write for the resources that have names of their own.
_USUAL_NAMES = {"mem": MEMORY, "mem_mb": MEMORY, "ram": MEMORY} | dict.fromkeys(
    ("cpu", "cpus", "cores", "threads"), SLOTS
)


class NoMachineFitsError(ConflictError):
    def __init__(self, task: Task, reasons: Mapping[str, int], table: FleetTable) -> None:
        amounts = {name: in_words(name, amount) for name, amount in task.spec.resources}
        others = " and ".join(amounts[name] for name in amounts if name not in (GPU, MEMORY))
        words = {reason: text for reason, (_, text) in _REQUIREMENTS.items()}
        counted = "; ".join(
            f"{reasons[reason]} {text.format(spec=task.spec, amounts=amounts, others=others)}"
            for reason, text in (words | {"ends_too_soon": _ENDS_TOO_SOON}).items()
            if reason in reasons
        )
        absent = [name for name in amounts if name not in table.columns] if reasons else []
        super().__init__(
            "no_machine_fits" if reasons else "no_machines",
            f"no machine fits task {task.id!r} of workflow {task.workflow_id!r}: "
            f"{counted or 'this pool has no machines'}. "
            f"{''.join(_absence(name, table) for name in absent)}"
            f"{'Uncordon one, or ' * ('cordoned' in reasons)}"
            "POST /machines to add one, and ask again",
        )
        self.reasons = dict(reasons)


def _absence(name: str, table: FleetTable) -> str:
    known = [each for each in (*table.columns, MEMORY, GPU) if each != name]
    usual = _USUAL_NAMES.get(name.lower())
    meant = [usual] if usual else get_close_matches(name.lower(), known, 1, 0.75)
    return f"No machine has {name!r}{f'; did you mean {meant[0]!r}?' if meant else '.'} "


def apply_filters(context: PlacementContext) -> None:
    """Rule out machines in the context. Raise NoMachineFitsError if none is left."""
    table = context.table
    context.keep_suitable(table.cached(_suitability, context.need))
    if table.available_until is not None:
        context.rule_out("ends_too_soon", context.finishes > table.available_until)
    if not table.machines or (context.exclusions and not np.count_nonzero(context.allowed)):
        counts = {reason: int(mask.sum()) for reason, mask in context.exclusions.items()}
        raise NoMachineFitsError(context.task, +Counter(counts), table)
    for reason, preference in _PREFERENCES.items():
        if (mask := preference(context)) is not None and (context.allowed & ~mask).any():
            context.rule_out(reason, mask)


def suitable_machines(table: FleetTable, need: Need) -> Mask:
    """Return which machines meet every requirement, however busy they are. Do not change it."""
    return table.cached(_suitability, need).suitable


def _suitability(table: FleetTable, need: Need) -> Suitability:
    suitable, exclusions = np.ones(len(table.machines), np.bool_), dict[str, Mask]()
    for reason, (requirement, _) in _REQUIREMENTS.items():
        if (mask := requirement(table, need)) is not None and (mask & suitable).any():
            exclusions[reason], suitable = mask & suitable, suitable & ~mask
    return Suitability(suitable, exclusions)


def first_suitable(table: FleetTable, need: Need) -> Machine | None:
    suitable = suitable_machines(table, need)
    return table.machines[int(suitable.argmax())] if suitable.any() else None


def can_run(task: TaskSpec, machine: MachineSpec) -> bool:
    """Say whether a machine that is in no pool meets the requirements that a task declares."""
    return (
        (task.candidates is None or machine.id in task.candidates)
        and all(label in machine.labels for label in task.labels)
        and task.slots <= machine.slots
        and covers(dict(machine.resources), task.resources)
    )
