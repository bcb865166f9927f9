"""What a task's failures count against: its machine, its type on that machine, or neither.

A first failure counts at once. It is taken back if the task fails elsewhere too, since the task may
be at fault. Once the task finishes, all of its failures count against its type on those machines.
"""

from service.core.machines import Machine
from service.core.state import PoolState
from service.core.task import Task


def note_failure(pool: PoolState, task: Task, machine: Machine, time: float) -> None:
    fleet, task_type, earlier = pool.fleet, task.spec.type, {*task.failed_on}
    if not earlier:
        fleet.set_failures(machine, machine.failures_in_a_row + 1)
        task.blames_machine = True
        if task_type:
            pool.type_failures.blame(task_type, machine.spec, time)
    elif machine.id not in earlier and (first := fleet.by_id.get(task.failed_on[0])):
        if task_type and len(earlier) == 1:
            pool.type_failures.excuse(task_type, first.spec)
        # A machine that last failed some other work may be as broken as the first.
        is_sound = machine.last_failure is None or machine.last_failure == task_type
        if task.blames_machine and (is_sound or len(earlier) + 1 >= len(fleet.machines)):
            fleet.set_failures(first, max(0, first.failures_in_a_row - 1))
            task.blames_machine = False
    machine.last_failure = task_type or ""
    task.failed_on += (machine.id,)


def note_success(pool: PoolState, task: Task, machine: Machine, time: float) -> None:
    pool.fleet.set_failures(machine, 0)
    machine.last_failure = None
    if not (task_type := task.spec.type):
        return
    if len(failed_on := dict.fromkeys(task.failed_on)) > 1:
        for other in filter(None, map(pool.fleet.by_id.get, failed_on)):
            pool.type_failures.blame(task_type, other.spec, time)
    pool.type_failures.note_finished(task_type, machine.spec)
