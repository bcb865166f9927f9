"""A compiled simulator that runs only the teacher, for its search over some 100 million decisions.

It models first-in, first-out slots, noisy run times and batches, and nothing else. The features are
the service's own, and a test compares its flowtimes with the real simulator's. No figure that
the project reports comes from it.
"""

from math import inf
from typing import NamedTuple

import numpy as np

from service.core.dag import Dag
from service.core.forecast.arrivals import ARRIVALS_REMEMBERED, OUTLIER_RATIO
from service.core.forecast.table import speed_bands
from service.policies.arrays import Doubles, Floats, Ints
from service.policies.baselines.teacher import TeacherWeights, teacher_costs
from service.policies.compiled import compiled
from service.policies.features.candidate_features import (
    LOOKAHEAD_TASKS,
    DecisionFacts,
    describe_candidates,
)
from service.policies.features.situation import SPAN_SHARE
from service.simulation.scenario import Scenario

_UNPLACED, _PLACED, _FINISHED = range(3)
_NONE = -1
# A task past its estimate is expected to need this share of the time that it has had.
_OVERRUN_SHARE = 0.4
NO_RECORD = np.zeros((0, 0, 0), np.float32)


class World(NamedTuple):
    """A scenario as arrays. Tasks are numbered across workflows, and each slot is a machine."""

    speeds: Doubles
    bands: Ints
    arrivals: Doubles
    # Workflow i has the tasks from first_task[i] to first_task[i + 1], and so on for children.
    first_task: Ints
    first_child: Ints
    children: Ints
    parent_counts: Ints
    workloads: Doubles
    true_workloads: Doubles
    paths_after: Doubles
    work_after: Doubles
    # Each workflow's tasks, longest path first.
    by_urgency: Ints
    batched: bool
    scatter: float

    @classmethod
    def of(cls, scenario: Scenario) -> "World":
        speeds = [scenario.true_speed(m) for m in scenario.machines for _ in range(m.slots)]
        band_of = dict(zip(speeds, speed_bands(np.array(speeds)).tolist(), strict=True))
        # Numbered as the pool first has them, which is the order of the service's candidates.
        in_order = list(dict.fromkeys(band_of[speed] for speed in speeds))
        columns = {dag: _columns(dag) for dag in {arrival.dag for arrival in scenario.arrivals}}
        each = [columns[arrival.dag] for arrival in scenario.arrivals]
        first_task = np.cumsum([0, *(len(arrival.dag) for arrival in scenario.arrivals)])

        def joined(name: str) -> Doubles:
            return np.concatenate([arrays[name] for arrays in each])

        def renumbered(name: str) -> Ints:
            counts = [len(arrays[name]) for arrays in each]
            return np.array(joined(name) + np.repeat(first_task[:-1], counts), np.int64)

        hints = joined("workloads")
        truth = np.concatenate([a.true_dag.workloads for a in scenario.arrivals], dtype=float)
        errors = np.log((truth + 1e-300) / (hints + 1e-300))
        return cls(
            speeds=np.array(speeds, float),
            bands=np.array([in_order.index(band_of[speed]) for speed in speeds]),
            arrivals=np.array([arrival.time for arrival in scenario.arrivals], float),
            first_task=first_task,
            first_child=np.cumsum([0, *joined("child_counts")], dtype=np.int64),
            children=renumbered("children"),
            parent_counts=joined("parent_counts").astype(np.int64),
            workloads=hints,
            true_workloads=truth,
            paths_after=joined("paths_after"),
            work_after=joined("work_after"),
            by_urgency=renumbered("by_urgency"),
            batched=scenario.asking == "batch",
            scatter=float(np.sqrt(np.mean(errors**2))),
        )


def _columns(dag: Dag) -> dict[str, Doubles]:
    work_after = [0.0] * len(dag)
    for task in reversed(dag.order):
        for child in dag.children[task]:
            work_after[task] += (dag.workloads[child] + work_after[child]) / len(dag.parents[child])
    paths = dag.path_to_exit
    columns = {
        "workloads": dag.workloads,
        "paths_after": [max((paths[c] for c in children), default=0) for children in dag.children],
        "work_after": work_after,
        "parent_counts": [len(parents) for parents in dag.parents],
        "child_counts": [len(children) for children in dag.children],
        "children": [child for children in dag.children for child in children],
        "by_urgency": sorted(range(len(dag)), key=lambda task: -paths[task]),
    }
    return {name: np.array(column, float) for name, column in columns.items()}


class _Tasks(NamedTuple):
    state: Ints
    unplaced_parents: Ints
    unfinished_parents: Ints
    # The next task in its machine's queue.
    behind: Ints
    release: Doubles
    finish: Doubles


class _Machines(NamedTuple):
    running: Ints
    last: Ints
    started: Doubles
    true_end: Doubles
    free_at: Doubles


class _Recent(NamedTuple):
    """Statistics of the latest arrivals."""

    number: int
    since: float
    mean_work: float
    typical_span: float
    span_inequality: float


@compiled
def mean_flowtime(world: World, teacher: TeacherWeights, record: Floats) -> float:
    """Return the teacher's mean flowtime. Fill `record`, [decision, candidate, feature]."""
    count, slots, workflows = len(world.workloads), len(world.speeds), len(world.arrivals)
    tasks = _Tasks(
        np.zeros(count, np.int64),
        world.parent_counts.copy(),
        world.parent_counts.copy(),
        np.full(count, _NONE),
        np.zeros(count),
        np.zeros(count),
    )
    machines = _Machines(
        np.full(slots, _NONE),
        np.full(slots, _NONE),
        np.zeros(slots),
        np.full(slots, inf),
        np.zeros(slots),
    )
    paths = world.workloads + world.paths_after
    owners, ready = np.empty(count, np.int64), np.empty(count, np.int64)
    critical_paths, work = np.zeros(workflows), np.zeros(workflows)
    for workflow in range(workflows):
        first, end = world.first_task[workflow], world.first_task[workflow + 1]
        owners[first:end] = workflow
        critical_paths[workflow] = paths[first:end].max()
        work[workflow] = world.workloads[first:end].sum()
    unplaced_work, tasks_left = work.copy(), np.diff(world.first_task)
    fastest, capacity = world.speeds.max(), world.speeds.sum()
    recent = _Recent(0, 0.0, 0.0, 0.0, 0.0)
    arrived = finished = decisions = 0
    total_flowtime = all_unplaced_work = 0.0

    while finished < workflows:
        machine, ready_count = int(machines.true_end.argmin()), 0
        if arrived < workflows and world.arrivals[arrived] <= machines.true_end[machine]:
            now, workflow, arrived = world.arrivals[arrived], arrived, arrived + 1
            all_unplaced_work += work[workflow]
            recent = _recent(world.arrivals[:arrived], critical_paths, work, fastest)
            for task in range(world.first_task[workflow], world.first_task[workflow + 1]):
                ready[ready_count] = task
                ready_count += world.parent_counts[task] == 0
        else:
            now, task = machines.true_end[machine], machines.running[machine]
            workflow, tasks.state[task] = owners[task], _FINISHED
            _start(world, machines, machine, tasks.behind[task], now)
            tasks_left[workflow] -= 1
            if tasks_left[workflow] == 0:
                finished += 1
                total_flowtime += now - world.arrivals[workflow]
            for edge in range(world.first_child[task], world.first_child[task + 1]):
                ready[ready_count] = child = world.children[edge]
                tasks.unfinished_parents[child] -= 1
                ready_count += tasks.unfinished_parents[child] == 0
        if ready_count and world.scatter:
            _retime_queues(world, tasks, machines, now)

        for turn in range(ready_count):
            for later in range(turn + 1, ready_count if world.batched else 0):
                if paths[ready[later]] > paths[ready[turn]]:
                    ready[turn], ready[later] = ready[later], ready[turn]
            task = ready[turn]
            upcoming, span, frontier, more_urgent = _outlook(
                world, tasks, workflow, task, now, fastest
            )
            spans = critical_paths[workflow] / fastest + recent.typical_span
            arrival_rate = recent.number / (now - recent.since + recent.typical_span)
            facts = DecisionFacts(
                fastest=fastest,
                capacity=capacity,
                unit=world.workloads[task] / fastest + SPAN_SHARE * spans,
                path_after=world.paths_after[task],
                work_after=world.work_after[task],
                remaining_span=span,
                unplaced_work=unplaced_work[workflow],
                frontier_tasks=frontier,
                more_urgent_tasks=more_urgent,
                other_unplaced_work=all_unplaced_work - unplaced_work[workflow],
                other_workflows=arrived - finished - 1.0,
                typical_span=recent.typical_span,
                span_inequality=recent.span_inequality,
                arrival_rate=arrival_rate,
                recent_load=arrival_rate * recent.mean_work / capacity,
                scatter=world.scatter,
            )
            picks, candidates, slot_rows = _candidates(world, machines.free_at, task, now)
            features = describe_candidates(candidates, slot_rows, upcoming, facts)
            if decisions < len(record):
                for place in np.ndindex(features.shape):
                    record[decisions, place[0], place[1]] = features[place]
            decisions += 1
            _place(
                world, tasks, machines, task, picks[teacher_costs(teacher, features).argmin()], now
            )
            unplaced_work[workflow] -= world.workloads[task]
            all_unplaced_work -= world.workloads[task]
    return total_flowtime / workflows


@compiled
def _recent(arrivals: Doubles, critical_paths: Doubles, work: Doubles, fastest: float) -> _Recent:
    first, end = max(0, len(arrivals) - ARRIVALS_REMEMBERED), len(arrivals)
    mean_path, mean_log = max(critical_paths[first:end].mean(), 1e-30), 0.0
    for workflow in range(first, end):
        mean_log += np.log(max(critical_paths[workflow] / mean_path, 1 / OUTLIER_RATIO)) / (
            end - first
        )
    mean_work, inequality = work[first:end].mean(), np.exp(-mean_log) - 1
    return _Recent(end - first, arrivals[first], mean_work, mean_path / fastest, inequality)


@compiled
def _start(world: World, machines: _Machines, machine: int, task: int, now: float) -> None:
    machines.running[machine], machines.started[machine] = task, now
    seconds = inf if task == _NONE else world.true_workloads[task] / world.speeds[machine]
    machines.true_end[machine] = now + seconds


@compiled
def _retime_queues(world: World, tasks: _Tasks, machines: _Machines, now: float) -> None:
    for machine in range(len(world.speeds)):
        task, time = machines.running[machine], machines.started[machine]
        while task != _NONE:
            time += world.workloads[task] / world.speeds[machine]
            if time < now:
                time = now + _OVERRUN_SHARE * (now - machines.started[machine])
            tasks.finish[task], task = time, tasks.behind[task]
        machines.free_at[machine] = time


@compiled
def _outlook(
    world: World, tasks: _Tasks, workflow: int, task: int, now: float, fastest: float
) -> tuple[Doubles, float, float, float]:
    """Return the upcoming tasks, the span left, the frontier's size and the task's rank in it."""
    upcoming = np.empty((LOOKAHEAD_TASKS, 3))
    span = frontier = more_urgent = 0.0
    count = 0
    for place in range(world.first_task[workflow], world.first_task[workflow + 1]):
        other = world.by_urgency[place]
        if tasks.state[other] == _PLACED:
            span = max(span, tasks.finish[other] - now + world.paths_after[other] / fastest)
        elif tasks.state[other] == _UNPLACED and tasks.unplaced_parents[other] == 0:
            span = max(span, (world.workloads[other] + world.paths_after[other]) / fastest)
            if other == task:
                more_urgent = frontier
            elif frontier < LOOKAHEAD_TASKS:
                waits = tasks.unfinished_parents[other] > 0
                upcoming[count, 0] = max(tasks.release[other] - now, 0.0) if waits else 0.0
                upcoming[count, 1] = world.workloads[other]
                upcoming[count, 2] = world.paths_after[other]
                count += 1
            frontier += 1
    return upcoming[:count], span, frontier, more_urgent


@compiled
def _candidates(
    world: World, free_at: Doubles, task: int, now: float
) -> tuple[Ints, Doubles, Doubles]:
    """Return each band's first machine to finish, and the rows for `describe_candidates`."""
    bands = world.bands.max() + 1
    picks, candidates = np.empty(bands, np.int64), np.full((bands, 3), inf)
    slots = np.empty((len(free_at), 3))
    for machine in range(len(free_at)):
        band, speed = world.bands[machine], world.speeds[machine]
        start = max(free_at[machine] - now, 0.0)
        finish = start + world.workloads[task] / speed
        slots[machine, 0], slots[machine, 1], slots[machine, 2] = band, speed, start
        if finish < candidates[band, 2]:
            picks[band] = machine
            candidates[band, 0], candidates[band, 1], candidates[band, 2] = speed, start, finish
    return picks, candidates, slots


@compiled
def _place(
    world: World, tasks: _Tasks, machines: _Machines, task: int, machine: int, now: float
) -> None:
    finish = max(machines.free_at[machine], now) + world.workloads[task] / world.speeds[machine]
    machines.free_at[machine] = tasks.finish[task] = finish
    tasks.state[task] = _PLACED
    if machines.running[machine] == _NONE:
        _start(world, machines, machine, task, now)
    else:
        tasks.behind[machines.last[machine]] = task
    machines.last[machine] = task
    for edge in range(world.first_child[task], world.first_child[task + 1]):
        child = world.children[edge]
        tasks.unplaced_parents[child] -= 1
        tasks.release[child] = max(tasks.release[child], finish)
