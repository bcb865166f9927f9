"""A workflow and its machines as arrays, for the compiled loops."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from service.core.dag import Dag
from service.planning.request import Rental
from service.policies.arrays import Doubles, Ints

_SECONDS_AN_HOUR = 3600


class Problem(NamedTuple):
    # By task and machine. A run time is infinite where the task may not run.
    run_time: Doubles
    # For the inputs that no parent writes.
    fetch_time: Doubles
    # Task t's parents, and the bytes from each, are at parent_offsets[t]:parent_offsets[t + 1].
    parent_offsets: Ints
    parents: Ints
    edge_bytes: Doubles
    child_offsets: Ints
    children: Ints
    workload: Doubles
    # The workload on the longest path from a task's children to an exit.
    work_after: Doubles
    # HEFT's upward rank, and the tasks from the highest rank down, which puts parents first.
    urgency: Doubles
    most_urgent_first: Ints
    speed: Doubles
    price_per_second: Doubles
    seconds_per_byte: Doubles
    # The machine before this one that differs from it only by name, or -1.
    twin: Ints
    billing_unit: float

    @property
    def task_count(self) -> int:
        return len(self.workload)

    @property
    def machine_count(self) -> int:
        return len(self.speed)


def build_problem(dag: Dag, rentals: Sequence[Rental], billing_unit: float) -> Problem:
    workload = np.array(dag.workloads, float)
    speed = np.array([rental.machine.speed or 1.0 for rental in rentals], float)
    price = np.array([rental.price_per_hour for rental in rentals]) / _SECONDS_AN_HOUR
    seconds_per_byte = 1 / np.array([rental.machine.bandwidth or np.inf for rental in rentals])

    run_time = workload[:, None] / speed
    for task, spec in enumerate(dag.specs):
        if spec.labels or spec.candidates is not None:
            run_time[task, [not rental.may_run(spec) for rental in rentals]] = np.inf
    fetch_time = _fetch_times(dag, rentals, seconds_per_byte)
    edge_bytes = _edge_bytes(dag)

    mean_run_time = run_time.mean(axis=1, where=np.isfinite(run_time))
    urgency = _upward_ranks(dag, mean_run_time, edge_bytes, float(seconds_per_byte.mean()))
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
        work_after=np.array(dag.path_to_exit) - workload,
        urgency=urgency,
        most_urgent_first=parents_first[np.argsort(-urgency[parents_first], kind="stable")],
        speed=speed,
        price_per_second=price,
        seconds_per_byte=seconds_per_byte,
        twin=_twins(np.vstack([speed, price, seconds_per_byte, run_time, fetch_time]).T),
        billing_unit=float(billing_unit),
    )


def _offsets(lists: list[list[int]]) -> Ints:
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
    """Transfers do not slow each other, so the longest one counts."""
    positions: dict[str | None, int] = {each.machine.id: at for at, each in enumerate(rentals)}
    times = np.zeros((len(dag), len(rentals)))
    for task, spec in enumerate(dag.specs):
        for source in spec.inputs:
            if source.task_id is None:
                pace = seconds_per_byte
                if (holder := positions.get(source.machine_id)) is not None:
                    pace = np.maximum(pace, pace[holder])
                    pace[holder] = 0
                times[task] = np.maximum(times[task], source.size * pace)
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


def _twins(descriptions: Doubles) -> Ints:
    last_seen: dict[bytes, int] = {}
    twins = np.empty(len(descriptions), np.int64)
    for machine, description in enumerate(descriptions):
        twins[machine] = last_seen.get(description.tobytes(), -1)
        last_seen[description.tobytes()] = machine
    return twins
