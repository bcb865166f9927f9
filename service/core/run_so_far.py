"""Brings a workflow's estimates in line with its own finished and running tasks."""

from collections import Counter, defaultdict

from service.core.forecast.run_times.runs import TypeKey, key_of
from service.core.state import PoolState
from service.core.task import Task
from service.core.workflow import Workflow

# A workflow is looked at after one event for this many tasks and runs, so each costs a constant.
_ITEMS_PER_CHANGE, _MOST_AT_ONCE = 32, 256
# A task with a hint is a lower bound only once it is this far past its estimate.
_LATE = 1.1


def update_runs_if_due(pool: PoolState, workflow: Workflow, time: float) -> None:
    """Count one change, and publish the offsets of the workflow's runs if that is due."""
    runs = workflow.runs
    runs.changes += 1
    if runs.changes * _ITEMS_PER_CHANGE >= len(workflow.on_machines) + len(runs.by_type):
        _update_runs(pool, workflow, time)


def catch_up_runs(pool: PoolState, workflow: Workflow) -> None:
    """Publish the offsets before paths are measured, if the types have moved beneath them."""
    runs = workflow.runs
    is_behind = runs.by_type and runs.as_of != pool.estimates.revision
    if is_behind and len(workflow.on_machines) + len(runs.by_type) <= _MOST_AT_ONCE:
        _update_runs(pool, workflow, pool.now)


def _update_runs(pool: PoolState, workflow: Workflow, time: float) -> None:
    runs, machines = workflow.runs, pool.fleet.by_id
    runs.changes, runs.as_of = 0, pool.estimates.revision
    running: defaultdict[TypeKey, list[tuple[Task, float]]] = defaultdict(list)
    counts: Counter[TypeKey] = Counter()
    for task in workflow.on_machines:
        spec, machine = task.spec, machines[task.machine_id or ""]
        if spec.type is not None and task in machine.running:
            counts[key := key_of(spec)] += 1
            done = (time - task.start - task.transfer_seconds) * machine.speed * task.speedup
            if done > (0.0 if spec.workload is None else _LATE * task.guess):
                running[key].append((task, done))
    # A run whose tasks have all finished keeps the offset that it had then.
    unfinished = {k for k, run in runs.by_type.items() if run.finished < runs.task_counts[k]}
    for key in sorted(unfinished | running.keys()):
        pool.estimates.update_run(runs, key, counts[key], running.get(key, ()))
