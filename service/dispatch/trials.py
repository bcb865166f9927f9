"""Gives a machine that we doubt a task now and then, since only a task can clear its name."""

from service.core.fleet import FAILURES_TO_AVOID
from service.core.placement import Choice, Option

# Counted in the pool's assignments since the machine's last one.
_WAIT_IF_SLOW = 200
_WAIT_IF_FAILING = 25
_MOST_DOUBLINGS = 4
# A trial waits for a task that it cannot delay, but only for this many times as long.
_PATIENCE = 4


def narrow_to_a_trial(choice: Choice) -> None:
    """The last filter: if an idle machine is due a trial, it is the only option left."""
    pool = choice.pool
    if choice.task.failed_on or not (pool.estimates.in_doubt or pool.fleet.failing):
        return
    for option in choice.trial_options:
        if not option.machine.queue and option.start <= choice.now and _is_due(choice, option):
            choice.make_trial(option)
            return


def _is_due(choice: Choice, option: Option) -> bool:
    pool, task, machine = choice.pool, choice.task, option.machine
    waited = pool.assignment_count - machine.last_tried
    if machine in pool.fleet.failing:
        doublings = min(machine.failures_in_a_row - FAILURES_TO_AVOID, _MOST_DOUBLINGS)
        return waited >= _WAIT_IF_FAILING << doublings
    if machine.id not in pool.estimates.in_doubt:
        return False
    # One fast run could be chance, so the next follows at once.
    if waited >= _PATIENCE * _WAIT_IF_SLOW or pool.estimates.has_just_sped_up(machine.id):
        return True
    fastest = pool.fleet.fastest
    projected = task.workflow.projected_finish(choice.now, fastest)
    return waited >= _WAIT_IF_SLOW and option.finish + task.path_after / fastest <= projected
