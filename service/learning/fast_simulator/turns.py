"""One task's sort key, and its turn to choose a machine, as in a cycle of `BackfillPermit`."""

from math import inf, nextafter
from typing import NamedTuple

import numpy as np

from service.core.failures import FAILURE_PATIENCE
from service.learning.fast_simulator import state as changes
from service.learning.fast_simulator.state import State, fits, seconds_to_fill, span_of
from service.learning.fast_simulator.world import NONE, Records, World, record_type
from service.policies.arrays import Doubles, Floats
from service.policies.compiled import compiled
from service.policies.dispatch import costs
from service.policies.dispatch.candidates import candidate_rows
from service.policies.dispatch.costs import (
    TaskFacts,
    TurnFacts,
    cost_terms,
    fill_stranding,
    order_terms,
)
from service.policies.dispatch.features import (
    PoolFacts,
    describe_candidates,
    describe_task,
    fill_free_shares,
)
from service.policies.dispatch.lookahead import NEXT_TASKS, look_ahead
from service.policies.ensemble.dispatch_actors import (
    GRAPH_WIDTH,
    DispatchActors,
    embed,
    machine_costs,
    sort_keys,
)
from service.scheduling.depths import depths_for
from service.scheduling.permit.backfill import (
    MOST_RESERVATIONS,
    SHORTEST_WAIT,
)
from service.scheduling.permit.line import LATENESS
from service.scheduling.permit.reservations import find_earliest_starts, with_reservation
from service.scheduling.permit.room import INSTANT
from service.scheduling.precedence import aged_key, aging_limits

STARTED, RESERVED, PASSED_OVER = range(3)
# `room_as_of` is the number of starts when `has_room` was worked out, plus one.
_NEED = record_type("has_room room_as_of", "latest_start")
# Of the longest task that the machine was given in this cycle.
_MACHINE = record_type("", "cautious expected")
_COUNTS = record_type("starts reservations is_room_left sampled", "backlog again_by")


class Cycle(NamedTuple):
    """The working arrays of a cycle. Only the embeddings and the sample outlast one."""

    needs: Records
    machines: Records
    # It has one record.
    counts: Records
    columns: Doubles
    not_before: Doubles
    windows: Doubles
    next_tasks: Doubles
    embeddings: Floats
    # It is filled with the machine head's inputs, if it has rows.
    sample: Floats

    @classmethod
    def of(cls, world: World, sample: Floats) -> "Cycle":
        machines = world.machines
        columns = np.zeros((costs.MACHINE_ROWS, len(machines)))
        columns[costs.SPEED], columns[costs.BAND] = machines["speed"], machines["band"]
        columns[costs.SLOTS] = machines["slots"]
        return cls(
            needs=np.zeros(len(world.needs), _NEED),
            machines=np.zeros(len(machines), _MACHINE),
            counts=np.zeros(1, _COUNTS),
            columns=columns,
            not_before=np.zeros(len(machines)),
            windows=np.zeros(len(machines)),
            next_tasks=np.zeros((NEXT_TASKS, 3)),
            embeddings=np.zeros((len(world.tasks), 1, GRAPH_WIDTH), np.float32),
            sample=sample,
        )


@compiled
def begin(world: World, state: State, cycle: Cycle) -> PoolFacts:
    """Drop the last cycle's reservations, and describe the pool."""
    totals, counts, free_capacity = state.totals[0], cycle.counts[0], 0.0
    totals["cycle"] += 1
    counts["reservations"] = counts["is_room_left"] = 0
    counts["backlog"], counts["again_by"] = 0.0, inf
    for need in range(len(cycle.needs)):
        cycle.needs[need]["room_as_of"], cycle.needs[need]["latest_start"] = 0, -inf
    for row in range(len(cycle.machines)):
        cycle.machines[row]["cautious"], cycle.columns[costs.RESERVED_SLOTS, row] = -inf, 0.0
        free_capacity += state.machines[row]["free_slots"] * world.machines[row]["speed"]
    recent, capacity = world.workflows[totals["arrived"] - 1], world.capacities[0]
    rate = changes.arrival_rate(world, state)
    return PoolFacts(
        typical_span=recent["typical_span"],
        size=capacity / world.fastest,
        busy_share=1 - free_capacity / capacity,
        backlog=seconds_to_fill(state.unplaced_use, len(state.workflows), world.capacities),
        arrival_rate=rate,
        load=rate * max(recent["mean_work"] / capacity, recent["mean_seconds"]),
        span_inequality=recent["span_inequality"],
    )


@compiled
def has_room(world: World, state: State, cycle: Cycle, need: int) -> bool:
    known, slots = cycle.needs[need], world.needs[need]["slots"]
    if known["room_as_of"] != cycle.counts[0]["starts"] + 1:
        known["room_as_of"], known["has_room"] = cycle.counts[0]["starts"] + 1, False
        for row in range(len(state.machines)):
            free = state.machines[row]["free_slots"]
            if free >= slots and world.suitable[need, row]:
                known["has_room"] |= fits(
                    slots, world.amounts, need, free, state.free_resources, row
                )
    return bool(known["has_room"])


@compiled
def may_reserve(cycle: Cycle, group: int) -> bool:
    reservations, is_first = (
        cycle.counts[0]["reservations"],
        cycle.needs[group]["latest_start"] == -inf,
    )
    depth = depths_for(len(cycle.machines)).reservations
    return bool(reservations < depth or (is_first and reservations < MOST_RESERVATIONS))


@compiled
def sort_key(
    world: World, state: State, cycle: Cycle, actors: DispatchActors, pool: PoolFacts, task: int
) -> tuple[float, float]:
    """Return the key that `Precedence` makes of the actor's."""
    number, facts = world.tasks[task]["workflow"], _facts(world, state, task)
    workflow, totals = state.workflows[number], state.totals[0]
    if workflow["cycle"] != totals["cycle"]:
        recent = world.workflows[totals["arrived"] - 1]
        workflow["cycle"], workflow["reserved_finish"] = totals["cycle"], -inf
        workflow["aging_starts"], workflow["aging_overrides"] = aging_limits(
            recent["typical_seconds"], recent["largest_seconds"], pool.backlog, facts.work_left
        )
    if not state.tasks[task]["is_embedded"]:
        state.tasks[task]["is_embedded"], row = True, world.tasks[task]["shape"]
        nodes, one_hop = world.shapes[row]["nodes"], world.shapes[row]["one_hop"]
        embedding = embed(
            actors.graph_layers, world.nodes[row, :nodes], world.links[row, :one_hop, :nodes].copy()
        )
        for column in range(GRAPH_WIDTH):
            cycle.embeddings[task, 0, column] = embedding[0, column]
    features, first, second = describe_task(facts, pool), actors.order_first, actors.order_second
    key = sort_keys(first, second, cycle.embeddings[task], features, facts, pool.typical_span)[0]
    age = totals["now"] - world.workflows[number]["arrival"]
    due = -inf if age > workflow["aging_overrides"] else inf
    if age > workflow["aging_starts"]:
        slack = facts.span - (facts.run_time + facts.path_after)
        terms = order_terms(facts.work_left, slack, facts.run_time, facts.width, pool.typical_span)
        key = aged_key(key, sum(terms), age - workflow["aging_starts"])
    return due, key


@compiled
def take_turn(
    world: World,
    state: State,
    cycle: Cycle,
    actors: DispatchActors,
    pool: PoolFacts,
    task: int,
    reservations: Doubles,
) -> tuple[int, Doubles]:
    """Start the task, or have it reserve or wait. Return which, and the reservations after it."""
    number, shape = world.tasks[task]["workflow"], world.shapes[world.tasks[task]["shape"]]
    counts, workflow, columns = cycle.counts[0], state.workflows[number], cycle.columns
    now, need, facts = state.totals[0]["now"], shape["need"], _facts(world, state, task)
    slots, starts = (
        world.needs[need]["slots"],
        _fill_columns(world, state, cycle, task, reservations),
    )
    age = now - world.workflows[number]["arrival"]
    turn = TurnFacts(
        fastest=world.fastest,
        slots=float(slots),
        reserved_span=max(facts.span, workflow["reserved_finish"] - now),
        reservations=float(counts["reservations"]),
        caution=shape["caution"],
        risk=shape["risk"],
        is_protected=1.0 if age > workflow["aging_starts"] else 0.0,
    )
    row = _choose(cycle, actors, pool, task, facts, turn, _next_tasks(world, state, cycle, task))
    start, seconds = starts[row], columns[costs.SECONDS, row]
    if start <= now:
        transfer, latest = columns[costs.TRANSFER, row], cycle.machines[row]
        cautious = shape["workload"] * shape["caution"] / columns[costs.SPEED, row] + transfer
        if (cautious, seconds) > (latest["cautious"], latest["expected"]):
            latest["cautious"], latest["expected"] = cautious, seconds
        changes.place(world, state, task, row, transfer, now)
        counts["starts"] += 1
        return STARTED, reservations
    counts["is_room_left"] |= has_room(world, state, cycle, need)
    if not may_reserve(cycle, shape["group"]):
        counts["backlog"] += world.needs[need]["seconds_per_work"] * shape["workload"]
        return PASSED_OVER, reservations
    finish, group = start + seconds, cycle.needs[shape["group"]]
    counts["reservations"] += 1
    state.tasks[task]["reserved_in"] = state.totals[0]["cycle"]
    columns[costs.RESERVED_SLOTS, row] += slots
    group["latest_start"] = max(start, group["latest_start"])
    workflow["reserved_finish"] = max(workflow["reserved_finish"], finish + facts.path_after)
    late = start + LATENESS * (finish - start)
    if _avoided_row(world, state, task, need) != NONE:
        late = min(late, state.tasks[task]["offered"] + FAILURE_PATIENCE)
    again = max(late, now + max(SHORTEST_WAIT, np.spacing(now)))
    counts["again_by"] = min(counts["again_by"], again)
    finish = max(finish, nextafter(start, inf))
    return RESERVED, with_reservation(reservations, row, start, finish, slots, world.amounts[need])


@compiled
def _avoided_row(world: World, state: State, task: int, need: int) -> int:
    """Return the machine that has failed the task, for as long as the task keeps off it."""
    own = state.tasks[task]
    if own["failed_on"] == NONE or state.totals[0]["now"] >= own["offered"] + FAILURE_PATIENCE:
        return NONE
    return NONE if world.suitable[need].sum() == 1 else int(own["failed_on"])


@compiled
def _facts(world: World, state: State, task: int) -> TaskFacts:
    number, shape = world.tasks[task]["workflow"], world.shapes[world.tasks[task]["shape"]]
    fastest, need, totals = world.fastest, world.needs[shape["need"]], state.totals[0]
    return TaskFacts(
        run_time=shape["workload"] / fastest,
        path_after=shape["path_after"] / fastest,
        work_after=shape["work_after"] / fastest,
        width=need["width"],
        pool_share=need["seconds_per_work"] * fastest,
        span=span_of(world, state, number),
        critical_path=world.workflows[number]["critical_path"] / fastest,
        work_left=seconds_to_fill(state.unplaced_use, number, world.capacities),
        slot_work_left=max(0.0, state.unplaced_use[number, 0]) / world.capacities[0],
        frontier_tasks=float(state.workflows[number]["frontier"]),
        placed_tasks=float(state.workflows[number]["placed"]),
        rivals=totals["arrived"] - totals["finished"] - 1.0,
    )


@compiled
def _fill_columns(
    world: World, state: State, cycle: Cycle, task: int, reservations: Doubles
) -> Doubles:
    """Describe every machine for the task, and return its earliest start on each."""
    changes.update_slots(world, state)
    shape, columns = world.shapes[world.tasks[task]["shape"]], cycle.columns
    need, now, cautious = (
        shape["need"],
        state.totals[0]["now"],
        shape["workload"] * shape["caution"],
    )
    slots, just_after = world.needs[need]["slots"], now + max(INSTANT, np.spacing(now))
    changes.fill_transfers(world, state, task, columns[costs.TRANSFER])
    failed_on = _avoided_row(world, state, task, need)
    for row in range(len(state.machines)):
        speed, transfer = columns[costs.SPEED, row], columns[costs.TRANSFER, row]
        free, latest = state.machines[row]["free_slots"], cycle.machines[row]
        is_free = fits(slots, world.amounts, need, free, state.free_resources, row)
        window, is_allowed = (
            cautious / speed + transfer,
            world.suitable[need, row] and row != failed_on,
        )
        cycle.not_before[row] = now if is_free else just_after
        is_beside = latest["expected"] < window <= latest["cautious"]
        cycle.windows[row] = latest["expected"] if is_beside else window
        columns[costs.SECONDS, row] = shape["workload"] / speed + transfer if is_allowed else inf
        columns[costs.SIZE, row] = world.sizes[need, row]
        columns[costs.RARITY, row], columns[costs.FREE_SLOTS, row] = world.rarities[need, row], free
    starts = find_earliest_starts(
        world.first_slots,
        state.slot_free_at,
        state.slot_resources,
        reservations,
        slots,
        world.amounts[need],
        cycle.not_before,
        cycle.windows,
        cycle.windows[:0],
    )
    behind = -inf
    if not may_reserve(cycle, shape["group"]):
        behind = cycle.needs[shape["group"]]["latest_start"]
        behind = max(behind, now) + cycle.counts[0]["backlog"]
    for row in range(len(starts)):
        starts[row] = max(starts[row], behind) if starts[row] > now else starts[row]
        columns[costs.WAIT, row] = starts[row] - now
    fill_free_shares(columns, state.free_resources, world.resources)
    if len(world.capacities) > 1:
        use = state.unplaced_use[len(state.workflows)]
        fill_stranding(columns, world.leftovers[need], use, world.capacities)
    return starts


@compiled
def _next_tasks(world: World, state: State, cycle: Cycle, task: int) -> Doubles:
    workflow, totals = state.workflows[world.tasks[task]["workflow"]], state.totals[0]
    need, count = world.shapes[world.tasks[task]["shape"]]["need"], 0
    number, left = workflow["most_urgent"], min(workflow["frontier"], NEXT_TASKS)
    while left:
        other, shape = state.tasks[number], world.shapes[world.tasks[number]["shape"]]
        if other["machine"] == NONE and other["unplaced_parents"] == 0:
            left -= 1
            if number != task and other["reserved_in"] != totals["cycle"] and shape["need"] == need:
                wait = max(0.0, other["release"] - totals["now"]) * (
                    other["unfinished_parents"] > 0
                )
                row = cycle.next_tasks[count]
                row[0], row[1] = wait, shape["workload"] / world.fastest
                row[2] = shape["path_after"] / world.fastest
                count += 1
        number += 1
    return cycle.next_tasks[:count]


@compiled
def _choose(
    cycle: Cycle,
    actors: DispatchActors,
    pool: PoolFacts,
    task: int,
    facts: TaskFacts,
    turn: TurnFacts,
    next_tasks: Doubles,
) -> int:
    terms = cost_terms(facts, turn, cycle.columns)
    rows = candidate_rows(facts, turn, cycle.columns, terms)
    if len(rows) == 1:
        return int(rows[0])
    features, embedding = describe_task(facts, pool), cycle.embeddings[task]
    spans = look_ahead(turn, cycle.columns, rows, next_tasks)
    candidates = describe_candidates(facts, turn, pool, cycle.columns, terms, rows, spans)
    if len(cycle.sample):
        number = cycle.counts[0]["sampled"]
        cycle.counts[0]["sampled"] = number + 1
        seen, candidate = cycle.sample[number % len(cycle.sample)], candidates[number % len(rows)]
        for column, value in enumerate(
            np.concatenate((embedding[0], features, candidate))[: len(seen)]
        ):
            seen[column] = value
    first, second = actors.machine_first, actors.machine_second
    cheapest: int = rows[machine_costs(first, second, embedding, features, candidates)[0].argmin()]
    return cheapest
