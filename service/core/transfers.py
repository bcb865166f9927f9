"""How long a task's inputs take to reach a machine. They move one after another."""

from collections.abc import Iterator
from math import inf

import numpy as np

from service.core.files import Copy, distinct, file_key
from service.core.forecast.table import Column, FleetTable
from service.core.machines import Machine
from service.core.specs import Input
from service.core.state import PoolState
from service.core.task import Task
from service.core.workflow import Workflow


def seconds_to(pool: PoolState, workflow: Workflow, task: Task, machine: Machine) -> float:
    sizes: dict[Machine | None, float] = {}
    waits = 0.0
    for source in distinct(task.spec.inputs):
        holder = _holder(pool, workflow, source)
        if copy := _copy_on(pool, workflow, source, machine):
            waits += _wait_for(copy, machine, task, pool.now, _fetch(source, holder, machine))
        else:
            sizes[holder] = sizes.get(holder, 0.0) + source.size
    fetches = (machine.spec.seconds_to_fetch(n, h.spec if h else None) for h, n in sizes.items())
    return waits + sum(fetches)


def seconds_to_each(
    pool: PoolState, workflow: Workflow, task: Task, table: FleetTable, now: float
) -> Column:
    """Return `seconds_to` for every row of the table."""
    sizes: dict[Machine | None, float] = {}
    saved: dict[int, float] = {}
    for source in distinct(task.spec.inputs):
        holder = _holder(pool, workflow, source)
        sizes[holder] = sizes.get(holder, 0.0) + source.size
        for machine, copy in _copies(pool, workflow, source) if source.id is not None else ():
            if (row := table.rows.get(machine.id)) is not None:
                fetch = _fetch(source, holder, machine)
                saved[row] = (
                    saved.get(row, 0.0) + fetch - _wait_for(copy, machine, task, now, fetch)
                )
    seconds = table.seconds_to_fetch(sizes)
    if saved:
        rows = [*saved]
        left = seconds[rows] - [*saved.values()]
        seconds[rows] = np.where(left > 1e-9 * seconds[rows], left, 0.0)
    return seconds


def record_fetches(
    pool: PoolState, workflow: Workflow, task: Task, machine: Machine, ready_at: float
) -> None:
    """Note that the machine gets the task's named inputs, by that time."""
    for source in task.spec.inputs:
        if source.id is not None:
            copy = _copy_on(pool, workflow, source, machine) or Copy(pool.now, inf)
            copy = copy._replace(ready_at=min(copy.ready_at, ready_at))
            pool.files.put(file_key(workflow.id, source), machine.id, copy)


def abandon_fetches(pool: PoolState, task: Task, time: float) -> None:
    """Forget the copies that a task which leaves its machine early had yet to fetch."""
    machine_id = task.machine_id or ""
    for source in task.spec.inputs if task.transfer_seconds else ():
        key = file_key(task.workflow_id, source)
        if (copy := pool.files.of(key).get(machine_id)) and copy.ready_at > time:
            pool.files.drop(key, machine_id)


def _holder(pool: PoolState, workflow: Workflow, source: Input) -> Machine | None:
    """Return the machine that has the original. None is outside the pool."""
    holder_id = source.machine_id
    if source.task_id is not None:
        parent = workflow.by_id[source.task_id]
        holder_id = parent.machine_id or parent.ran_on
    return pool.fleet.by_id.get(holder_id or "")


def _fetch(source: Input, holder: Machine | None, machine: Machine) -> float:
    return machine.spec.seconds_to_fetch(source.size, holder.spec if holder else None)


def _copies(pool: PoolState, workflow: Workflow, source: Input) -> Iterator[tuple[Machine, Copy]]:
    for machine_id in pool.files.of(file_key(workflow.id, source)):
        machine = pool.fleet.by_id.get(machine_id)
        if machine and (copy := _copy_on(pool, workflow, source, machine)):
            yield machine, copy


def _copy_on(pool: PoolState, workflow: Workflow, source: Input, machine: Machine) -> Copy | None:
    """Return the machine's copy, unless the machine has restarted or the file was written again."""
    if source.id is None:
        return None
    copy = pool.files.of(file_key(workflow.id, source)).get(machine.id)
    if copy is None or copy.since < machine.cleared_at:
        return None
    if source.task_id is None:
        return copy
    written_from = max(workflow.arrival, workflow.by_id[source.task_id].voided_at)
    return copy if copy.since >= written_from else None


def _wait_for(copy: Copy, machine: Machine, task: Task, now: float, fetch: float) -> float:
    """Return for how long a task that starts beside the copy's first reader waits for it."""
    is_full = machine.waiting or machine.busy_slots + task.spec.slots > machine.spec.slots
    return 0.0 if is_full else min(max(copy.ready_at - now, 0.0), fetch)
