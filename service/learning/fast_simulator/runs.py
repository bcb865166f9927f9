"""The fast simulator's event loop."""

from math import inf

import numpy as np

from service.learning.fast_simulator.queueing import queue_all
from service.learning.fast_simulator.shortlist import Shortlist, run_cycle
from service.learning.fast_simulator.state import State, arrive, end
from service.learning.fast_simulator.turns import Cycle
from service.learning.fast_simulator.world import NONE, World
from service.policies.arrays import Floats
from service.policies.baselines.teacher import TeacherWeights
from service.policies.compiled import compiled, long_running
from service.policies.ensemble.dispatch_actors import MACHINE_INPUTS, DispatchActors

# Compiled code cannot be interrupted, so a run that makes no progress must end by itself.
_MOST_CYCLES_OF_A_TASK = 20
_NO_SAMPLE = np.zeros((0, MACHINE_INPUTS), np.float32)
_NO_RECORD = np.zeros((0, 0, 0), np.float32)


def dispatched(world: World, actor: DispatchActors, sample: Floats = _NO_SAMPLE) -> State:
    """Run the world through `/dispatch` under one actor. Fill `sample` with that actor's inputs."""
    state = State.of(world)
    _dispatch_all(world, state, Cycle.of(world, sample), Shortlist.of(world), actor)
    return state


def queued(world: World, teacher: TeacherWeights, record: Floats = _NO_RECORD) -> State:
    """Run the world through `/assign`. Fill `record`, [decision, candidate, feature]."""
    state = State.of(world)
    _queue_all(world, state, teacher, record)
    return state


def mean_flowtime(state: State) -> float:
    """Return infinity if the policy left a workflow unfinished."""
    return float(state.totals[0]["flowtime"] / len(state.workflows))


@long_running
def _dispatch_all(
    world: World, state: State, cycle: Cycle, lists: Shortlist, actor: DispatchActors
) -> None:
    totals = state.totals[0]
    while totals["finished"] < len(world.workflows):
        if totals["now"] == inf or totals["cycle"] > _MOST_CYCLES_OF_A_TASK * len(world.tasks):
            totals["flowtime"] = inf
            return
        following, index = _next_event(world, state)
        # All that happens at one instant goes into one call.
        if following > totals["now"] >= totals["wake_at"]:
            run_cycle(world, state, cycle, lists, actor)
            continue
        totals["now"] = totals["wake_at"] = min(following, max(totals["wake_at"], totals["now"]))
        if totals["now"] == following < inf:
            _apply(world, state, index)


@compiled
def _queue_all(world: World, state: State, teacher: TeacherWeights, record: Floats) -> None:
    totals = state.totals[0]
    while totals["finished"] < len(world.workflows):
        totals["now"], index = _next_event(world, state)
        _apply(world, state, index)
        if totals["waiting"]:
            queue_all(world, state, teacher, record)


@compiled
def _next_event(world: World, state: State) -> tuple[float, int]:
    """Return its time, and the index of the running task that ends, or NONE for an arrival."""
    totals, first, index = state.totals[0], (inf, NONE, 0.0), NONE
    if totals["arrived"] < len(world.workflows):
        first = world.workflows[totals["arrived"]]["arrival"], NONE, 0.0
    for each in range(totals["running"]):
        task = state.tasks[state.running[each]]
        if task["end"] <= first[0] and (task["end"], task["machine"], task["start"]) < first:
            first, index = (task["end"], task["machine"], task["start"]), each
    return first[0], index


@compiled
def _apply(world: World, state: State, index: int) -> None:
    if index == NONE:
        arrive(world, state)
    else:
        end(world, state, index)
