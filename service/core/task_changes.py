"""How events change one task, and all that follows from it. Only `Pool.apply` calls these."""

from collections.abc import Iterable
from math import inf

from msgspec import structs

from service.core import blame, events, lineage, transfers
from service.core.history import Run
from service.core.machines import Machine
from service.core.notices import notice_stands
from service.core.state import PoolState
from service.core.task import HistoryEntry, Task
from service.core.task_history import end_attempt
from service.core.workflow import Workflow


def apply_to_task(pool: PoolState, workflow: Workflow, task: Task, event: events.TaskEvent) -> None:
    match event:
        case events.TaskFinished():
            _finish(pool, workflow, task, event)
        case events.TaskStopped():
            _stop(pool, workflow, task, event)
        case events.TaskSeen():
            _move(pool, workflow, task, event)
        case events.TaskRevised(candidates=candidates, inputs=inputs, size=size):
            size = task.spec.size if size is None else size
            task.spec = structs.replace(task.spec, candidates=candidates, inputs=inputs, size=size)
            if task.spec.total_size or size is not None:
                task.log_size, task.size_is_inherited = task.spec.log_size, False
            workflow.paths.revise(task, pool.estimates_of(workflow))
            pool.line.note_changed(workflow, [task])
        case events.TaskDeferred():
            task.defer_deadline = event.deadline
            workflow.quiet_until = max(workflow.quiet_until, event.deadline)
    update_counts(pool, workflow, task)
    if task.residual is not None and isinstance(event, events.TaskFinished):
        lineage.inherit_sizes(pool, workflow, workflow.children_of(task))


def update_counts(pool: PoolState, workflow: Workflow, task: Task) -> None:
    """Update the workflow's sums. A newly placed task tells when its children can start."""
    was_placed = task.placed
    if (task in workflow.on_machines) != (task.machine_id is not None):
        pool.owners.by_name[workflow.owner].hold(task, 1 if task.machine_id else -1)
    workflow.update_counts(task)
    if workflow.engine is not None:
        _update_line_and_notices(pool, workflow, task)
    if task.placed and not was_placed and task.children:
        finish = pool.forecast.finish(task, pool.now)
        for child in workflow.children_of(task):
            if finish > child.parents_finish_at:
                child.parents_finish_at = finish


def _update_line_and_notices(pool: PoolState, workflow: Workflow, task: Task) -> None:
    if task.placed:
        pool.line.leave(task)
    pool.line.note_changed(workflow)
    if (kind := pool.notices.kind_of(task.key)) and not notice_stands(kind, task):
        pool.notices.drop(task.key)


def ask_for_again(pool: PoolState, workflow: Workflow, task: Task) -> None:
    """Tell the workflow's engine that the pool no longer has the task waiting or placed."""
    if workflow.engine is not None and not task.outcome:
        pool.line.leave(task)
        pool.notices.post(workflow.engine, "place_again", task.key)


def enqueue(
    pool: PoolState,
    workflow: Workflow,
    task: Task,
    machine: Machine,
    gpus: tuple[int, ...] | None = None,
) -> None:
    if gpus is None and task.assignment and task.assignment.machine_id == machine.id:
        # It was withdrawn, but its engine has it after all, on the devices that it was told of.
        gpus = task.assignment.gpus
    elif gpus is None:
        count = task.spec.gpu_count
        gpus = machine.least_used_gpus(count) if count else ()
    task.gpus = gpus
    _predict(pool, workflow, task, machine)
    pool.fleet.enqueue(task, machine, pool.now)
    if task_type := task.spec.type:
        pool.estimates.note_placed(task.spec, machine.spec)
        pool.type_failures.note_placed(task_type, machine.spec, pool.now)
    if task.spec.inputs:
        ready_at = pool.now + task.transfer_seconds if task in machine.running else inf
        transfers.record_fetches(pool, workflow, task, machine, ready_at)


def take_off(pool: PoolState, task: Task, time: float) -> None:
    """Take a task that has not finished off its machine, if it has one."""
    if task.machine_id:
        transfers.abandon_fetches(pool, task, time)
        pool.fleet.release(task, time)
        task.predicted = None


def note_ending(
    pool: PoolState,
    task: Task,
    time: float,
    reason: events.StopReason,
    machine_id: str | None = None,
) -> None:
    """Add to the task's history that its attempt ends without a result."""
    ending = HistoryEntry(time, reason, machine_id or task.machine_id)
    end_attempt(task, ending, pool.fleet.is_running(task))


def _predict(pool: PoolState, workflow: Workflow, task: Task, machine: Machine) -> None:
    """Work out how long the task should take on the machine, before it joins it."""
    spec, estimates = task.spec, pool.estimates
    task.transfer_seconds = (
        transfers.seconds_to(pool, workflow, task, machine) if spec.inputs else 0.0
    )
    task.speedup = estimates.speedups.factor(spec.type, machine.spec)
    task.predicted = estimates.predict(task, workflow.runs, machine.speed * task.speedup)


def _move(pool: PoolState, workflow: Workflow, task: Task, event: events.TaskSeen) -> None:
    machine = pool.fleet.by_id[event.machine_id]
    if task.machine_id != machine.id or event.gpus not in (None, task.gpus):
        take_off(pool, task, event.time)
        enqueue(pool, workflow, task, machine, event.gpus)
    if event.started:
        pool.fleet.mark_started(task, machine, event.time)
    workflow.quiet_until = max(workflow.quiet_until, pool.forecast.finish(task, pool.now))


def _finish(pool: PoolState, workflow: Workflow, task: Task, event: events.TaskFinished) -> None:
    ran_on, start = event.machine_id or task.machine_id, event.started_at
    if start is None and ran_on == task.machine_id and pool.fleet.is_running(task):
        start = task.start
    machine = pool.fleet.by_id.get(ran_on or "")
    if machine and machine.id != task.machine_id:
        take_off(pool, task, event.time)
        _predict(pool, workflow, task, machine)
    elif machine and task.spec.inputs and all(source.id is None for source in task.spec.inputs):
        # A parent may have moved since. For named files, only the time of placing can tell.
        task.transfer_seconds = transfers.seconds_to(pool, workflow, task, machine)
    pool.fleet.release(task, event.time)
    task.outcome, task.finish, task.ran_on = "finished", event.time, ran_on
    task.start = event.time - (event.run_time or 0.0) if start is None else start
    workflow.last_finish = max(workflow.last_finish, event.time)
    if ran_on:
        pool.history.runs.append(Run(ran_on, *task.key, task.start, task.finish))
    if machine:
        blame.note_success(pool, task, machine, event.time)
        transfers.record_fetches(pool, workflow, task, machine, event.time)
        seconds = event.run_time
        # Where moving the inputs took most of the time, the rest says little about speed.
        is_timed = seconds is None and event.timed
        if is_timed and start is not None and event.time - start > 2 * task.transfer_seconds:
            seconds = event.time - start - task.transfer_seconds
        if seconds:
            _learn(pool, workflow, task, machine, seconds)
    task.predicted = None


def _learn(
    pool: PoolState, workflow: Workflow, task: Task, machine: Machine, seconds: float
) -> None:
    task.measured_workload = seconds * machine.speed
    update_speeds(pool, pool.estimates.observe(task, machine.spec, seconds, workflow.runs))
    task.residual = pool.estimates.residual(task.spec, task.measured_workload * task.speedup)


def _stop(pool: PoolState, workflow: Workflow, task: Task, event: events.TaskStopped) -> None:
    machine = pool.fleet.by_id.get(event.machine_id or task.machine_id or "")
    if event.reason == "cancelled":
        if event.still_running and machine and machine.state != "lost" and not task.machine_id:
            enqueue(pool, workflow, task, machine)
        cancel(pool, workflow, task, event, event.still_running)
        return
    note_ending(pool, task, event.time, event.reason, event.machine_id)
    take_off(pool, task, event.time)
    if event.reason == "withdrawn":
        task.withdrawn_at = max(task.withdrawn_at, event.time)
        ask_for_again(pool, workflow, task)
        return
    pool.line.leave(task)
    workflow.cancelled_tasks -= task.outcome == "cancelled"
    task.outcome = task.assignment = task.ran_on = None
    task.voided_at = max(task.voided_at, event.time)
    if event.reason == "failed" and machine:
        blame.note_failure(pool, task, machine, event.time)


def cancel(
    pool: PoolState,
    workflow: Workflow,
    task: Task,
    event: events.WorkflowChanged | events.TaskStopped,
    still_running: bool,
) -> None:
    time = event.time
    note_ending(pool, task, time, "cancelled")
    if workflow.engine is not None:
        kind = pool.notices.kind_of(task.key)
        if not event.by_operator:
            pool.notices.drop(task.key)
        elif kind != "cancel" and (kind or task.offer or task.machine_id):
            pool.notices.post(workflow.engine, "cancel", task.key)
    if not still_running:
        take_off(pool, task, time)
    if task.outcome is None:
        workflow.cancelled_tasks += 1
        workflow.last_finish = max(workflow.last_finish, time)
    task.outcome = "cancelled"
    pool.fleet.note_changed([task])


def update_speeds(pool: PoolState, machine_ids: Iterable[str]) -> None:
    for machine_id in machine_ids:
        pool.fleet.set_speed(pool.fleet.by_id[machine_id], pool.estimates.speeds.of(machine_id))
