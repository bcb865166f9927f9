"""A workflow and its machines as arrays, for the compiled loops."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from service.core.dag import Dag
from service.core.resources import SLOTS
from service.core.specs import MachineSpec, TaskSpec
from service.planning.request import DEFAULT_BILLING, Billing, Rental
from service.policies.arrays import Bools, Doubles, Ints

_SECONDS_PER_HOUR = 3600


class Problem(NamedTuple):
    # By task and machine. A run time is infinite where the task may not run.
    run_time: Doubles
    # The time to fetch the inputs that no parent writes.
    fetch_time: Doubles
    # Task t's parents, and the bytes from each, are at parent_offsets[t]:parent_offsets[t + 1].
    parent_offsets: Ints
    parents: Ints
    edge_bytes: Doubles
    child_offsets: Ints
    children: Ints
    workload: Doubles
    # The workload times the slots.
    work: Doubles
    # By task or machine, and resource: the slots, and then each other that can keep a task waiting.
    # They have no columns if every machine runs one task at a time.
    needs: Doubles
    capacity: Doubles
    # The workload on the longest path from a task's children to an exit.
    work_after: Doubles
    # HEFT's upward rank, and the tasks from the highest rank down, which puts parents first.
    upward_rank: Doubles
    heft_order: Ints
    speed: Doubles
    # The work that a machine does in a second when it is full of this workflow's tasks.
    throughput: Doubles
    price_per_second: Doubles
    seconds_per_byte: Doubles
    # Twins are machines that differ only by name. This is each machine's previous twin, or -1.
    previous_twin: Ints
    billing_unit: float
    bills_span: bool

    @property
    def task_count(self) -> int:
        return len(self.workload)

    @property
    def machine_count(self) -> int:
        return len(self.speed)

    @property
    def shares_machines(self) -> bool:
        """Whether any machine can run several tasks at once."""
        return bool(self.needs.shape[1])

    @property
    def price_of_work(self) -> Doubles:
        return self.price_per_second / self.throughput

    @property
    def types(self) -> Ints:
        """Each machine's first twin."""
        types = np.arange(self.machine_count)
        for machine in np.flatnonzero(self.previous_twin >= 0):
            types[machine] = types[self.previous_twin[machine]]
        return types


def build_problem(
    dag: Dag, rentals: Sequence[Rental], billing_unit: float, billing: Billing = DEFAULT_BILLING
) -> Problem:
    workload = np.array(dag.workloads, float)
    speed = np.array([rental.machine.speed or 1.0 for rental in rentals], float)
    price = np.array([rental.price_per_hour for rental in rentals]) / _SECONDS_PER_HOUR
    seconds_per_byte = 1 / np.array([rental.machine.bandwidth or np.inf for rental in rentals])

    run_time = workload[:, None] / speed
    for task, spec in enumerate(dag.specs):
        if spec.labels or spec.candidates is not None:
            run_time[task, [not rental.may_run(spec) for rental in rentals]] = np.inf
    needs, capacity = _amounts(dag, rentals)
    for needed, available in zip(needs.T, capacity.T, strict=True):
        run_time[needed[:, None] > available] = np.inf
    work, fits = workload * needs[:, 0], np.isfinite(run_time)
    throughput = speed * _usable_slots(workload, needs, capacity, fits)
    contested = _contested(needs, capacity, fits)
    needs, capacity = (np.ascontiguousarray(each[:, contested]) for each in (needs, capacity))
    fetch_time = _fetch_times(dag, rentals, seconds_per_byte)
    edge_bytes = _edge_bytes(dag)

    traits = np.vstack([speed, price, seconds_per_byte, run_time, fetch_time, capacity.T]).T
    mean_run_time = run_time.mean(axis=1, where=fits)
    upward_rank = _upward_ranks(dag, mean_run_time, edge_bytes, float(seconds_per_byte.mean()))
    parents_first = np.array(dag.order, np.int64)
    return Problem(
        run_time=run_time,
        fetch_time=fetch_time,
        parent_offsets=_offsets(dag.parents),
        parents=np.fromiter(chain.from_iterable(dag.parents), np.int64),
        edge_bytes=np.fromiter(chain.from_iterable(edge_bytes), float),
        child_offsets=_offsets(dag.children),
        children=np.fromiter(chain.from_iterable(dag.children), np.int64),
        workload=workload,
        work=work,
        needs=needs,
        capacity=capacity,
        work_after=np.array(dag.path_to_exit) - workload,
        upward_rank=upward_rank,
        heft_order=parents_first[np.argsort(-upward_rank[parents_first], kind="stable")],
        speed=speed,
        throughput=throughput,
        price_per_second=price,
        seconds_per_byte=seconds_per_byte,
        previous_twin=_previous_twins(traits),
        billing_unit=float(billing_unit),
        bills_span=billing == "span",
    )


def _amounts(dag: Dag, rentals: Sequence[Rental]) -> tuple[Doubles, Doubles]:
    """Return what each task needs and each machine has, of slots and each resource in demand."""
    names = [SLOTS, *sorted({name for spec in dag.specs for name, _ in spec.resources})]
    holders: list[TaskSpec | MachineSpec] = [*dag.specs, *(rental.machine for rental in rentals)]
    amounts = [{SLOTS: each.slots, **dict(each.resources)} for each in holders]
    table = np.array([[each.get(name, 0) for name in names] for each in amounts], float)
    return table[: len(dag)], table[len(dag) :]


def _contested(needs: Doubles, capacity: Doubles, fits: Bools) -> Bools:
    """Return a mask of the slots, and of the resources that can run out before the slots do."""
    shared = (capacity[:, 0] > 1) & fits.any(0)
    most_held = (needs / needs[:, :1]).max(0) * capacity[shared, :1]
    contested: Bools = (most_held > capacity[shared]).any(0)
    contested[0] = shared.any()
    return contested


def _usable_slots(workload: Doubles, needs: Doubles, capacity: Doubles, fits: Bools) -> Doubles:
    """Return the slots that each machine can keep busy before another resource runs out."""
    held = fits.T @ (np.maximum(workload, 1e-100)[:, None] * needs)
    # How long the tasks that fit would take with each resource in full use.
    seconds = (held / np.maximum(capacity, 1e-100)).max(1)
    slots = np.divide(held[:, 0], seconds, out=np.ones(len(held)), where=seconds > 0)
    return np.where(capacity[:, 0] > 1, np.maximum(slots, 1), 1)


def _offsets(lists: list[tuple[int, ...]]) -> Ints:
    return np.cumsum([0, *map(len, lists)], dtype=np.int64)


def _edge_bytes(dag: Dag) -> list[list[float]]:
    sizes = []
    for spec, parents in zip(dag.specs, dag.parents, strict=True):
        from_parent: defaultdict[str | None, float] = defaultdict(float)
        for source in spec.inputs:
            from_parent[source.task_id] += source.size
        sizes.append([from_parent[dag.specs[parent].id] for parent in parents])
    return sizes


def _fetch_times(dag: Dag, rentals: Sequence[Rental], seconds_per_byte: Doubles) -> Doubles:
    """Return the time of each task's longest fetch, since transfers do not slow each other."""
    positions: dict[str | None, int] = {each.machine.id: at for at, each in enumerate(rentals)}
    times = np.zeros((len(dag), len(rentals)))
    for task, spec in enumerate(dag.specs):
        for source in spec.inputs:
            if source.task_id is None:
                per_byte = seconds_per_byte
                if (holder := positions.get(source.machine_id)) is not None:
                    per_byte = np.maximum(per_byte, per_byte[holder])
                    per_byte[holder] = 0
                times[task] = np.maximum(times[task], source.size * per_byte)
    return times


def _upward_ranks(
    dag: Dag, run_time: Doubles, edge_bytes: list[list[float]], seconds_per_byte: float
) -> Doubles:
    ranks = [0.0] * len(dag)
    for task in reversed(dag.order):
        ranks[task] += float(run_time[task])
        for parent, size in zip(dag.parents[task], edge_bytes[task], strict=True):
            ranks[parent] = max(ranks[parent], ranks[task] + size * seconds_per_byte)
    return np.array(ranks)


def _previous_twins(traits: Doubles) -> Ints:
    last_seen: dict[bytes, int] = {}
    twins = np.empty(len(traits), np.int64)
    for machine, row in enumerate(traits):
        twins[machine] = last_seen.get(row.tobytes(), -1)
        last_seen[row.tobytes()] = machine
    return twins
