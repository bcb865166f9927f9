"""Trials: a slow or failing machine gets a task now and then, to show whether it has recovered."""

from operator import attrgetter

from service.core.fleet import FAILURES_TO_AVOID
from service.core.machines import Machine
from service.core.placement import Option, PlacementContext
from service.core.pool import Pool

# Counted in the pool's assignments since the machine's last one.
_WAIT_IF_SLOW = 200
_WAIT_IF_FAILING = 25
_MOST_DOUBLINGS = 4
# A trial waits for a task that it cannot delay, but only for this many times as long.
_PATIENCE = 4


def narrow_to_a_trial(context: PlacementContext) -> None:
    """If an idle machine is due a trial, rule out all the others."""
    pool = context.pool
    if context.task.failed_on or not (pool.estimates.in_doubt or pool.fleet.failing):
        return
    doubted = [*map(pool.fleet.by_id.__getitem__, pool.estimates.in_doubt), *pool.fleet.failing]
    for machine in sorted([m for m in doubted if not m.running], key=attrgetter("position")):
        if _is_due(pool, machine):
            option = context.option_on(machine.id, despite="keeps_failing")
            if option and option.start <= context.now and _is_worth_it(context, option):
                context.allow_only(option, "trial_elsewhere")
                return


def _is_due(pool: Pool, machine: Machine) -> bool:
    waited = pool.assignment_count - machine.last_tried
    if machine in pool.fleet.failing:
        doublings = min(machine.failures_in_a_row - FAILURES_TO_AVOID, _MOST_DOUBLINGS)
        return waited >= _WAIT_IF_FAILING << doublings
    # One fast run could be chance, so the next follows at once.
    return waited >= _WAIT_IF_SLOW or pool.estimates.has_just_sped_up(machine.id)


def _is_worth_it(context: PlacementContext, option: Option) -> bool:
    pool, task, machine = context.pool, context.task, option.machine
    is_overdue = pool.assignment_count - machine.last_tried >= _PATIENCE * _WAIT_IF_SLOW
    if is_overdue or machine in pool.fleet.failing or pool.estimates.has_just_sped_up(machine.id):
        return True
    projected = pool.projected_finish(context.workflow, context.now)
    return option.finish + task.path_after / pool.fleet.fastest <= projected
