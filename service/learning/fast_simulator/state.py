"""What changes in a run of the fast simulator, and how a task's start and end change it."""

from math import ceil, inf, log
from typing import NamedTuple

import numpy as np

from service.core.forecast.timeline import OVERRUN_FACTOR
from service.core.resources import TOLERANCE
from service.learning.fast_simulator.world import NONE, Records, World, record_type
from service.policies.arrays import Doubles, Ints
from service.policies.compiled import compiled

# `finish` is as expected, and `end` is the real one. `turn` and `reserved_in` are cycles' numbers.
_TASK = record_type(
    "machine behind failed_on unfinished_parents unplaced_parents turn reserved_in is_embedded",
    "offered release transfer start seconds finish end",
)
# `most_urgent` is its first unplaced task. The fields from `cycle` on hold for that cycle only.
_WORKFLOW = record_type(
    "most_urgent unfinished frontier placed cycle",
    "horizon reserved_finish aging_starts aging_overrides",
)
_MACHINE = record_type("free_slots is_stale first_queued last_queued", "")
_TOTALS = record_type("arrived finished running waiting cycle", "now flowtime wake_at")


class State(NamedTuple):
    tasks: Records
    workflows: Records
    machines: Records
    # It has one record.
    totals: Records
    # The running tasks by expected finish, and the waiting ones by group and number.
    running: Ints
    line: Ints
    # Unplaced work times slots, and times each resource, for each workflow and last for the pool.
    unplaced_use: Doubles
    # These three are as in `FleetTable`.
    free_resources: Doubles
    slot_free_at: Doubles
    slot_resources: Doubles

    @classmethod
    def of(cls, world: World) -> "State":
        tasks, machines = np.zeros(len(world.tasks), _TASK), np.zeros(len(world.machines), _MACHINE)
        tasks["machine"] = tasks["failed_on"] = tasks["behind"] = machines["first_queued"] = NONE
        parents = world.shapes["parents"][world.tasks["shape"]]
        tasks["unfinished_parents"] = tasks["unplaced_parents"] = parents
        machines["free_slots"], machines["is_stale"] = world.machines["slots"], True
        slots, totals = world.first_slots[-1], np.zeros(1, _TOTALS)
        totals["wake_at"] = inf
        return cls(
            tasks=tasks,
            workflows=np.zeros(len(world.workflows), _WORKFLOW),
            machines=machines,
            totals=totals,
            running=np.zeros(len(tasks), np.int64),
            line=np.zeros(len(tasks), np.int64),
            unplaced_use=np.zeros((len(world.workflows) + 1, len(world.capacities))),
            free_resources=world.resources.copy(),
            slot_free_at=np.zeros(slots),
            slot_resources=np.zeros((slots, world.resources.shape[1])),
        )


@compiled
def arrive(world: World, state: State) -> None:
    totals = state.totals[0]
    given, workflow = world.workflows[totals["arrived"]], state.workflows[totals["arrived"]]
    totals["arrived"] += 1
    workflow["most_urgent"], workflow["unfinished"] = given["first"], given["end"] - given["first"]
    workflow["horizon"] = -inf
    for task in range(given["first"], given["end"]):
        _count_unplaced(world, state, task, 1.0)
        if state.tasks[task]["unfinished_parents"] == 0:
            workflow["frontier"] += 1
            _offer(world, state, task)


@compiled
def place(world: World, state: State, task: int, row: int, transfer: float, start: float) -> None:
    """Give the task to the machine in that row, where it starts now or else joins the queue."""
    own, shape, machine = (
        state.tasks[task],
        world.shapes[world.tasks[task]["shape"]],
        state.machines[row],
    )
    own["machine"], own["transfer"] = row, transfer
    own["seconds"] = transfer + shape["workload"] / world.machines[row]["speed"]
    own["finish"] = start + own["seconds"]
    if machine["free_slots"]:
        _start(world, state, task)
    elif machine["first_queued"] == NONE:
        machine["first_queued"] = machine["last_queued"] = task
    else:
        state.tasks[machine["last_queued"]]["behind"] = task
        machine["last_queued"] = task
    _count_placed(world, state, task, 1)
    state.workflows[world.tasks[task]["workflow"]]["placed"] += 1
    extend_horizon(world, state, task)


@compiled
def _start(world: World, state: State, task: int) -> None:
    totals, own, given = state.totals[0], state.tasks[task], world.tasks[task]
    seconds = given["truth"] / world.machines[own["machine"]]["true_speed"] + own["transfer"]
    if given["fails_after"] < inf and own["failed_on"] == NONE:
        seconds *= given["fails_after"]
    own["start"], own["end"] = totals["now"], totals["now"] + seconds
    own["finish"] = totals["now"] + own["seconds"]
    totals["running"] += 1
    _sift(state.running, state.tasks, totals["running"] - 1, task)
    _hold(world, state, task, 1)


@compiled
def extend_horizon(world: World, state: State, task: int) -> None:
    given = world.tasks[task]
    workflow, path = state.workflows[given["workflow"]], world.shapes[given["shape"]]["path_after"]
    workflow["horizon"] = max(
        workflow["horizon"], state.tasks[task]["finish"] + path / world.fastest
    )


@compiled
def end(world: World, state: State, index: int) -> None:
    """End the task at that index among the running ones. One that fails is offered again."""
    totals, task = state.totals[0], state.running[index]
    own, given = state.tasks[task], world.tasks[task]
    workflow, shape = state.workflows[given["workflow"]], world.shapes[given["shape"]]
    totals["running"] -= 1
    for later in range(index, totals["running"]):
        state.running[later] = state.running[later + 1]
    _hold(world, state, task, -1)
    machine = state.machines[own["machine"]]
    if machine["first_queued"] != NONE:
        _start(world, state, machine["first_queued"])
        machine["first_queued"] = state.tasks[machine["first_queued"]]["behind"]
    workflow["placed"] -= 1
    workflow["horizon"] = -inf
    if given["fails_after"] < inf and own["failed_on"] == NONE:
        own["failed_on"], own["machine"], own["behind"] = own["machine"], NONE, NONE
        _count_placed(world, state, task, -1)
        _offer(world, state, task)
        return
    first = world.workflows[given["workflow"]]["first"]
    for edge in range(shape["first_child"], shape["end_child"]):
        child = first + world.children[edge]
        state.tasks[child]["unfinished_parents"] -= 1
        if state.tasks[child]["unfinished_parents"] == 0:
            _offer(world, state, child)
    workflow["unfinished"] -= 1
    if workflow["unfinished"] == 0:
        totals["finished"] += 1
        totals["flowtime"] += totals["now"] - world.workflows[given["workflow"]]["arrival"]


@compiled
def update_forecast(world: World, state: State) -> None:
    """Expect more of the tasks that have overrun, as `Timeline` does, and renew the horizons."""
    now = state.totals[0]["now"]
    for index in range(state.totals[0]["running"]):
        task = state.running[index]
        own = state.tasks[task]
        if own["start"] + own["seconds"] < now:
            seconds = max(own["seconds"], 1e-6)
            steps = ceil(log((now - own["start"]) / seconds) / log(OVERRUN_FACTOR)) + 1
            own["finish"] = own["start"] + seconds * OVERRUN_FACTOR**steps
            state.machines[own["machine"]]["is_stale"] = True
        _sift(state.running, state.tasks, index, task)
        extend_horizon(world, state, task)


@compiled
def update_slots(world: World, state: State) -> None:
    """Work out, for each machine that has changed, when its slots and resources come free."""
    for row in range(len(state.machines)):
        if not state.machines[row]["is_stale"]:
            continue
        state.machines[row]["is_stale"] = False
        slot, free = world.first_slots[row], state.free_resources[row].copy()
        for _ in range(state.machines[row]["free_slots"]):
            state.slot_free_at[slot] = -inf
            for column in range(len(free)):
                state.slot_resources[slot, column] = free[column]
            slot += 1
        for index in range(state.totals[0]["running"]):
            task = state.running[index]
            if state.tasks[task]["machine"] == row:
                need = world.shapes[world.tasks[task]["shape"]]["need"]
                for column in range(len(free)):
                    free[column] += world.amounts[need, column]
                for _ in range(world.needs[need]["slots"]):
                    state.slot_free_at[slot] = state.tasks[task]["finish"]
                    for column in range(len(free)):
                        state.slot_resources[slot, column] = free[column]
                    slot += 1


@compiled
def fits(slots: int, amounts: Doubles, need: int, free_slots: int, free: Doubles, row: int) -> bool:
    if free_slots < slots:
        return False
    for column in range(amounts.shape[1]):
        if free[row, column] < amounts[need, column] - TOLERANCE:
            return False
    return True


@compiled
def span_of(world: World, state: State, workflow: int) -> float:
    """Return the time from now to the workflow's projected finish."""
    own, now, path = state.workflows[workflow], state.totals[0]["now"], 0.0
    if own["most_urgent"] < world.workflows[workflow]["end"]:
        shape = world.shapes[world.tasks[own["most_urgent"]]["shape"]]
        path = shape["workload"] + shape["path_after"]
    span: float = max(own["horizon"], now + path / world.fastest) - now
    return span


@compiled
def seconds_to_fill(unplaced_use: Doubles, row: int, capacities: Doubles) -> float:
    """Return for how long a row's unplaced work would fill the resource that it needs most."""
    seconds = 0.0
    for resource in range(len(capacities)):
        seconds = max(seconds, unplaced_use[row, resource] / capacities[resource])
    return seconds


@compiled
def arrival_rate(world: World, state: State) -> float:
    totals = state.totals[0]
    recent = world.workflows[totals["arrived"] - 1]
    seconds: float = totals["now"] - recent["recent_since"] + recent["typical_span"]
    return float(recent["recent_count"]) / seconds


@compiled
def fill_transfers(world: World, state: State, task: int, seconds: Doubles) -> None:
    """Work out how long the task's inputs would take to reach each machine."""
    shape, machines = world.shapes[world.tasks[task]["shape"]], world.machines
    first = world.workflows[world.tasks[task]["workflow"]]["first"]
    seconds[:] = 0.0
    for source in world.inputs[shape["first_input"] : shape["end_input"]]:
        holder = source["holder"]
        if source["parent"] != NONE:
            holder = state.tasks[first + source["parent"]]["machine"]
        limit = inf if holder == NONE else machines[holder]["bandwidth"]
        for row in range(len(machines)):
            if row != holder:
                seconds[row] += source["size"] / min(limit, machines[row]["bandwidth"])


@compiled
def _offer(world: World, state: State, task: int) -> None:
    totals, group = state.totals[0], world.shapes[world.tasks[task]["shape"]]["group"]
    state.tasks[task]["offered"], index = totals["now"], totals["waiting"]
    while index:
        other = state.line[index - 1]
        if (world.shapes[world.tasks[other]["shape"]]["group"], other) < (group, task):
            break
        state.line[index] = other
        index -= 1
    state.line[index] = task
    totals["waiting"] += 1


@compiled
def _sift(running: Ints, tasks: Records, index: int, task: int) -> None:
    """Put the task at that index or before it, in the order of expected finishes."""
    while index and tasks[running[index - 1]]["finish"] > tasks[task]["finish"]:
        running[index] = running[index - 1]
        index -= 1
    running[index] = task


@compiled
def _hold(world: World, state: State, task: int, sign: int) -> None:
    need, row = world.shapes[world.tasks[task]["shape"]]["need"], state.tasks[task]["machine"]
    state.machines[row]["free_slots"] -= sign * world.needs[need]["slots"]
    state.machines[row]["is_stale"] = True
    is_idle = state.machines[row]["free_slots"] == world.machines[row]["slots"]
    for column in range(world.amounts.shape[1]):
        free = state.free_resources[row, column] - sign * world.amounts[need, column]
        # Rounding errors must not leave an idle machine short of a little of its memory.
        state.free_resources[row, column] = world.resources[row, column] if is_idle else free


@compiled
def _count_placed(world: World, state: State, task: int, sign: int) -> None:
    """Count the task as placed, or with a sign of -1 as unplaced again."""
    number, shape = world.tasks[task]["workflow"], world.shapes[world.tasks[task]["shape"]]
    given, workflow = world.workflows[number], state.workflows[number]
    _count_unplaced(world, state, task, -float(sign))
    workflow["frontier"] -= sign
    for edge in range(shape["first_child"], shape["end_child"]):
        child = state.tasks[given["first"] + world.children[edge]]
        workflow["frontier"] -= child["unplaced_parents"] == 0
        child["unplaced_parents"] -= sign
        child["release"] = max(child["release"], state.tasks[task]["finish"] if sign > 0 else 0.0)
        workflow["frontier"] += child["unplaced_parents"] == 0
    first = min(task, workflow["most_urgent"])
    while first < given["end"] and state.tasks[first]["machine"] != NONE:
        first += 1
    workflow["most_urgent"] = first


@compiled
def _count_unplaced(world: World, state: State, task: int, sign: float) -> None:
    number, shape = world.tasks[task]["workflow"], world.shapes[world.tasks[task]["shape"]]
    work, need = sign * shape["workload"], shape["need"]
    for row in (number, len(state.workflows)):
        state.unplaced_use[row, 0] += work * world.needs[need]["slots"]
        for column in range(world.amounts.shape[1]):
            state.unplaced_use[row, 1 + column] += work * world.amounts[need, column]
