"""`/assign` and plain batches under the teacher: each task joins a machine's queue at once.

Every task takes one slot and no resources.
"""

from math import inf

import numpy as np

from service.learning.fast_simulator import state as changes
from service.learning.fast_simulator.state import State, span_of
from service.learning.fast_simulator.world import NONE, World
from service.policies.arrays import Doubles, Floats
from service.policies.base import queueing_sort_key
from service.policies.baselines.teacher import TeacherWeights, teacher_costs
from service.policies.compiled import compiled
from service.policies.features.candidate_features import LOOKAHEAD_TASKS, DecisionFacts
from service.policies.features.situation import SPAN_SHARE, describe_rows, first_of_each_band


@compiled
def queue_all(world: World, state: State, teacher: TeacherWeights, record: Floats) -> None:
    """Queue the tasks that the last event made ready. Fill [decision, candidate, feature]."""
    totals, machines = state.totals[0], world.machines
    _retime_queues(world, state)
    speeds, bands = machines["speed"].copy(), machines["band"].copy()
    starts, finishes, transfers = np.empty((3, len(machines)))
    for task in _in_order(world, state):
        shape, now = world.shapes[world.tasks[task]["shape"]], totals["now"]
        changes.fill_transfers(world, state, task, transfers)
        for row in range(len(machines)):
            starts[row] = max(state.slot_free_at[world.first_slots[row]], now)
            seconds = shape["workload"] / speeds[row] + transfers[row]
            finishes[row] = starts[row] + seconds if world.suitable[shape["need"], row] else inf
        upcoming, facts = _describe(world, state, task)
        rows, _ = first_of_each_band(finishes, bands, facts.unit)
        slots = world.first_slots, state.slot_free_at
        features = describe_rows(
            rows, starts, finishes, speeds, bands, slots[0], slots[1], now, upcoming, facts
        )
        if totals["cycle"] < len(record):
            for place in np.ndindex(features.shape):
                record[totals["cycle"], place[0], place[1]] = features[place]
        totals["cycle"] += 1
        row = rows[teacher_costs(teacher, features).argmin()]
        changes.place(world, state, task, row, transfers[row], starts[row])
        _book(world, state, row, state.tasks[task]["finish"])
    totals["waiting"] = 0


@compiled
def _in_order(world: World, state: State) -> list[int]:
    turns = []
    for task in state.line[: state.totals[0]["waiting"]]:
        shape, key = world.shapes[world.tasks[task]["shape"]], 0.0
        if world.is_batched:
            # They are all of one workflow, so its span and work make no difference.
            path = (shape["workload"] + shape["path_after"]) / world.fastest
            key = queueing_sort_key(0.0, -path, path, shape["workload"] / world.fastest)
        turns.append((key, shape["position"], task))
    turns.sort()
    return [task for _, _, task in turns]


@compiled
def _retime_queues(world: World, state: State) -> None:
    """Lay out every queue behind its running tasks, and renew the workflows' horizons."""
    for workflow in state.workflows[: state.totals[0]["arrived"]]:
        workflow["horizon"] = -inf
    for machine in state.machines:
        machine["is_stale"] |= machine["first_queued"] != NONE
    changes.update_forecast(world, state)
    changes.update_slots(world, state)
    for row in range(len(state.machines)):
        task = state.machines[row]["first_queued"]
        while task != NONE:
            own = state.tasks[task]
            own["finish"] = state.slot_free_at[world.first_slots[row]] + own["seconds"]
            _book(world, state, row, own["finish"])
            changes.extend_horizon(world, state, task)
            task = own["behind"]


@compiled
def _book(world: World, state: State, row: int, finish: float) -> None:
    """Take the machine's first slot until `finish`, and keep its slots in order."""
    free_at, slot = state.slot_free_at, world.first_slots[row]
    while slot + 1 < world.first_slots[row + 1] and free_at[slot + 1] < finish:
        free_at[slot] = free_at[slot + 1]
        slot += 1
    free_at[slot] = finish


@compiled
def _describe(world: World, state: State, task: int) -> tuple[Doubles, DecisionFacts]:
    """Return the workflow's upcoming tasks and the decision's facts, as `Situation` has them."""
    number, totals = world.tasks[task]["workflow"], state.totals[0]
    workflow, recent = state.workflows[number], world.workflows[totals["arrived"] - 1]
    upcoming, count, seen, more_urgent = np.empty(3 * LOOKAHEAD_TASKS), 0, 0, 0
    for each in range(workflow["most_urgent"], world.workflows[number]["end"]):
        other, shape = state.tasks[each], world.shapes[world.tasks[each]["shape"]]
        if other["machine"] == NONE and other["unplaced_parents"] == 0:
            if each != task and seen < LOOKAHEAD_TASKS:
                wait = max(0.0, other["release"] - totals["now"]) * (
                    other["unfinished_parents"] > 0
                )
                upcoming[count], upcoming[count + 1] = wait, shape["workload"]
                upcoming[count + 2] = shape["path_after"]
                count += 3
            seen, more_urgent = seen + 1, more_urgent + (each < task)
    shape, fastest, capacity = (
        world.shapes[world.tasks[task]["shape"]],
        world.fastest,
        world.capacities[0],
    )
    spans = world.workflows[number]["critical_path"] / fastest + recent["typical_span"]
    rate = changes.arrival_rate(world, state)
    return upcoming[:count], DecisionFacts(
        fastest=fastest,
        capacity=capacity,
        unit=shape["workload"] / fastest + SPAN_SHARE * spans,
        path_after=shape["path_after"],
        work_after=shape["work_after"],
        remaining_span=span_of(world, state, number),
        unplaced_work=state.unplaced_use[number, 0],
        frontier_tasks=float(seen),
        more_urgent_tasks=float(more_urgent),
        other_unplaced_work=state.unplaced_use[-1, 0] - state.unplaced_use[number, 0],
        other_workflows=totals["arrived"] - totals["finished"] - 1.0,
        typical_span=recent["typical_span"],
        span_inequality=recent["span_inequality"],
        arrival_rate=rate,
        recent_load=rate * recent["mean_work"] / capacity,
        scatter=world.scatter,
    )
