"""Trials: now and then a task goes where the estimates would not send it, to test them.

They show whether a slow or failing machine has recovered, whether a type still fails where it did,
and whether a type runs faster on some kind of machine.
"""

from math import inf
from operator import attrgetter

import numpy as np

from service.core.failures import FAILURE_PATIENCE
from service.core.fleet import FAILURES_TO_AVOID
from service.core.forecast.run_times.runs import key_of
from service.core.forecast.run_times.task_types import TypeTerm
from service.core.machines import Machine
from service.core.placement import Option, PlacementContext
from service.scheduling.filters import has_waited_long

# Counted in the pool's assignments since the machine's last one.
_WAIT_IF_SLOW = 200
_WAIT_IF_FAILING = 25
_MOST_DOUBLINGS = 4
# A trial waits for a task that it cannot delay, but only for this many times as long.
_PATIENCE = 4
# A trial of a type may delay its workflow by this share of the type's time in all workflows so far.
_TYPE_BUDGET = 0.02
# A type's one trial on a second machine may cost this share of the type's time so far.
_SECOND_MACHINE_BUDGET = 0.25
# Avoiding a machine is costly if the task would take this many times as long to finish elsewhere.
_COSTLY = 2.0
# One decision looks at this many kinds, which take turns.
_KINDS_AT_ONCE = 8
# Of more machines in doubt, the idle ones are found in the table and not one by one.
_DOUBTED_AT_ONCE = 40


def narrow_to_a_trial(context: PlacementContext) -> None:
    """If a machine that has room is due a trial, rule out all the others."""
    if context.starts.item(context.starts.argmin()) > context.now:
        return
    is_retry = bool(context.task.failed_on)
    if is_retry and not has_waited_long(context):
        return
    option = _of_a_machine(context) or _where_it_failed(context)
    if not (option or is_retry):
        option = _of_a_kind(context) or _on_a_second_machine(context)
    if option:
        context.allow_only(option, "trial_elsewhere")


def _of_a_machine(context: PlacementContext) -> Option | None:
    pool, in_doubt = context.pool, context.pool.estimates.speeds.in_doubt
    if not (in_doubt or pool.fleet.failing):
        return None
    if len(in_doubt) > _DOUBTED_AT_ONCE:
        table = pool.forecast.room(context.now)
        rows = np.flatnonzero(table.free_slots == table.slots).tolist()
        idle = map(table.machines.__getitem__, rows)
        doubted = [m for m in idle if m.id in in_doubt or m in pool.fleet.failing]
    else:
        doubted = [*map(pool.fleet.by_id.__getitem__, in_doubt), *pool.fleet.failing]
    for machine in sorted([m for m in doubted if not m.running], key=attrgetter("position")):
        if _is_due(context, machine):
            option = context.option_on(machine.id, despite="keeps_failing")
            if option and option.start <= context.now and _is_worth_it(context, option):
                return option
    return None


def _where_it_failed(context: PlacementContext) -> Option | None:
    if "fails_this_type" not in context.exclusions:
        return None
    task, failures, now = context.task, context.pool.type_failures, context.now
    task_type, since = task.spec.type or "", task.offer.time if task.offer else now
    # A machine is due only if its kind is too.
    due = context.exclusions["fails_this_type"] & (context.starts <= now)
    is_costly = context.finishes.min() - now > _COSTLY * context.seconds
    for place in failures.avoided(task_type) if due.any() else ():
        if not failures.is_due_a_trial(task_type, place, now, since):
            rows = context.table.rows_of(place)
            due[rows] &= is_costly[rows] & failures.is_in_doubt(task_type, place)
    if not due.any():
        return None
    return context.option_on(context.table.machines[int(due.argmax())].id, "fails_this_type")


def _of_a_kind(context: PlacementContext) -> Option | None:
    estimates, spec, table = context.pool.estimates, context.task.spec, context.table
    kinds = table.kinds_set_apart
    if slow := estimates.speedups.slow_kinds(spec.type):
        kinds = [*kinds, *(kind for kind in slow if kind in table.rows_by_kind)]
    if not (kinds and spec.type and (term := estimates.term_to_try(spec))):
        return None
    for turn in range(min(len(kinds), _KINDS_AT_ONCE)):
        kind = kinds[(term.count * _KINDS_AT_ONCE + turn) % len(kinds)]
        if not estimates.speedups.is_due_a_trial(spec.type, kind, term.count):
            continue
        rows = context.table.rows_by_kind[kind]
        option = context.option(rows[int(context.finishes[rows].argmin())])
        if option.start <= context.now and option.finish < inf:
            soonest = float(context.finishes.min())
            budget = _affordable_delay(context, term, kind)
            late = option._replace(
                finish=context.now + (option.finish - context.now) * context.risk
            )
            if option.finish <= soonest + budget or _delays_nothing(context, late):
                return option
    return None


def _on_a_second_machine(context: PlacementContext) -> Option | None:
    """Try a type that has kept to one machine, which may be fast only for other types."""
    estimates, spec, table = context.pool.estimates, context.task.spec, context.table
    rows = table.rows_by_kind.get(kind, []) if (kind := estimates.only_kind_tried(spec)) else []
    if not (rows and estimates.speeds.is_undeclared(table.machines[rows[0]].id)):
        return None
    finishes = context.finishes.copy()
    finishes[rows] = finishes[context.starts > context.now] = inf
    row = int(finishes.argmin())
    if finishes[row] == inf or not estimates.speeds.is_undeclared(table.machines[row].id):
        return None
    seconds_so_far = estimates.type_terms[key_of(spec)].count * float(context.seconds.min())
    delay = finishes[row] - context.finishes.min()
    return context.option(row) if 0 < delay <= _SECOND_MACHINE_BUDGET * seconds_so_far else None


def _affordable_delay(context: PlacementContext, term: TypeTerm, kind: str) -> float:
    """Return by how many seconds a trial of the task's type on this kind may delay the task."""
    spec = context.task.spec
    # Siblings run side by side, and one late task delays them all, so together they count once.
    runs = term.count / context.workflow.runs.task_counts[key_of(spec)]
    budget = _TYPE_BUDGET * runs * float(context.seconds.min())
    # Repeated trials never end, so they share one budget.
    is_repeated = context.pool.estimates.speedups.has_been_judged(spec.type or "", kind)
    return budget / (term.trials + 1) if is_repeated else budget


def _is_due(context: PlacementContext, machine: Machine) -> bool:
    pool = context.pool
    waited = pool.assignment_count - machine.last_tried
    if machine in pool.fleet.failing:
        if context.now >= machine.last_release + FAILURE_PATIENCE and has_waited_long(context):
            return True
        doublings = min(machine.failures_in_a_row - FAILURES_TO_AVOID, _MOST_DOUBLINGS)
        return waited >= _WAIT_IF_FAILING << doublings
    # One fast run could be chance, so the next follows at once.
    return waited >= _WAIT_IF_SLOW or pool.estimates.speeds.has_just_sped_up(machine.id)


def _is_worth_it(context: PlacementContext, option: Option) -> bool:
    pool, machine = context.pool, option.machine
    is_overdue = pool.assignment_count - machine.last_tried >= _PATIENCE * _WAIT_IF_SLOW
    if (
        is_overdue
        or machine in pool.fleet.failing
        or pool.estimates.speeds.has_just_sped_up(machine.id)
    ):
        return True
    return _delays_nothing(context, option)


def _delays_nothing(context: PlacementContext, option: Option) -> bool:
    pool = context.pool
    projected = pool.projected_finish(context.workflow, context.now)
    return option.finish + context.task.path_after / pool.fleet.fastest <= projected
