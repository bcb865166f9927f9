"""How long a task's inputs take to reach a machine. They move one after another."""

from collections.abc import Iterable, Mapping
from itertools import chain, repeat
from math import inf

import numpy as np

from service.core.files import Copy, distinct, file_key
from service.core.forecast.table import Column, FleetTable, Mask
from service.core.machines import Machine
from service.core.specs import Input
from service.core.state import PoolState
from service.core.task import Task
from service.core.workflow import Workflow

# A file with more copies than this has them looked at as columns.
_MANY_COPIES = 16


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
    saved = np.zeros(len(table.machines))
    for source in distinct(task.spec.inputs):
        holder = _holder(pool, workflow, source)
        sizes[holder] = sizes.get(holder, 0.0) + source.size
        copies = {} if source.id is None else pool.files.of(file_key(workflow.id, source))
        one_by_one: Iterable[str] = copies
        if len(copies) > _MANY_COPIES and table.machines:
            has_it, one_by_one = _split_copies(copies, table, _written_at(workflow, source), now)
            saved += table.seconds_to_fetch({holder: source.size}) * has_it
        for row in (table.rows[each] for each in one_by_one if each in table.rows):
            if copy := _copy_on(pool, workflow, source, machine := table.machines[row]):
                fetch = _fetch(source, holder, machine)
                saved[row] += fetch - _wait_for(copy, machine, task, now, fetch)
    seconds = table.seconds_to_fetch(sizes)
    left = seconds - saved
    return np.where(left > 1e-9 * seconds, left, 0.0)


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


def _split_copies(
    copies: Mapping[str, Copy], table: FleetTable, written_at: float, now: float
) -> tuple[Mask, list[str]]:
    """Return the rows whose copies are whole and still hold, and the machines that are fetching."""
    rows = np.fromiter(map(table.rows.get, copies, repeat(-1)), np.int64)
    since, ready_at = np.fromiter(chain.from_iterable(copies.values()), float).reshape(-1, 2).T
    holds = (rows >= 0) & (since >= np.maximum(table.cleared_at[rows], written_at))
    has_it = np.zeros(len(table.machines), np.bool_)
    has_it[rows[holds & (ready_at <= now)]] = True
    return has_it, [table.machines[row].id for row in rows[holds & (ready_at > now)].tolist()]


def _written_at(workflow: Workflow, source: Input) -> float:
    """Return the time before which a copy is of an older file."""
    if source.task_id is None:
        return -inf
    return max(workflow.arrival, workflow.by_id[source.task_id].voided_at)


def _copy_on(pool: PoolState, workflow: Workflow, source: Input, machine: Machine) -> Copy | None:
    """Return the machine's copy, unless the machine has restarted or the file was written again."""
    if source.id is None:
        return None
    copy = pool.files.of(file_key(workflow.id, source)).get(machine.id)
    holds = copy and copy.since >= max(machine.cleared_at, _written_at(workflow, source))
    return copy if holds else None


def _wait_for(copy: Copy, machine: Machine, task: Task, now: float, fetch: float) -> float:
    """Return for how long a task that starts beside the copy's first reader waits for it."""
    is_full = machine.waiting or machine.busy_slots + task.spec.slots > machine.spec.slots
    return 0.0 if is_full else min(max(copy.ready_at - now, 0.0), fetch)
