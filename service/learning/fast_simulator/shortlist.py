"""One cycle over the waiting line, which takes tasks in the order of `scheduling.shortlist`."""

from math import floor, frexp, inf, ldexp
from typing import NamedTuple

import numpy as np

from service.learning.fast_simulator import turns
from service.learning.fast_simulator.state import State, update_forecast
from service.learning.fast_simulator.turns import Cycle, has_room, may_reserve
from service.learning.fast_simulator.world import NONE, Records, World, record_type
from service.policies.compiled import compiled
from service.policies.dispatch.features import PoolFacts
from service.policies.ensemble.dispatch_actors import DispatchActors
from service.scheduling.depths import depths_for
from service.scheduling.permit.reservations import no_reservations
from service.scheduling.shortlist import OLDEST, SMALLEST

_IN_ORDER, _SHORTEST, _ENDED = range(3)
# A bundle's `next` and `end` are places in the line. Its `task` is the one that has a key, if any.
_BUNDLE = record_type("next end workflow is_entered task", "work due key")
# A group's last bundle stands for its longest-waiting task. `source` gave its task in turn, and
# `other` is the first of its other bundles.
_GROUP = record_type(
    "need first end first_bundle last_bundle longest phase misses tried source other", ""
)


class Shortlist(NamedTuple):
    groups: Records
    bundles: Records

    @classmethod
    def of(cls, world: World) -> "Shortlist":
        needs = len(world.needs)
        return cls(np.zeros(needs, _GROUP), np.zeros(len(world.tasks) + needs, _BUNDLE))


@compiled
def run_cycle(
    world: World, state: State, cycle: Cycle, lists: Shortlist, actors: DispatchActors
) -> None:
    totals, pool = state.totals[0], turns.begin(world, state, cycle)
    groups, bundles = lists.groups[: _sort_into_groups(world, state, lists)], lists.bundles
    totals["wake_at"] = inf
    if not _can_go_on(world, state, cycle, groups):
        return
    update_forecast(world, state)
    reservations, misses = no_reservations(world.amounts.shape[1]), 0
    depths = depths_for(len(world.machines))
    for number in range(len(groups)):
        _advance(world, state, cycle, actors, pool, groups, bundles, number)
    while _can_go_on(world, state, cycle, groups):
        number = _first_group(world, groups, bundles)
        group = groups[number]
        task = bundles[group["source"]]["task"]
        outcome, reservations = turns.take_turn(
            world, state, cycle, actors, pool, task, reservations
        )
        state.tasks[task]["turn"] = totals["cycle"]
        group["tried"] += 1
        if group["phase"] == _SHORTEST and outcome != turns.STARTED:
            group["phase"] = _ENDED
            continue
        if outcome == turns.PASSED_OVER:
            group["misses"] += 1
            misses += 1
            if group["misses"] >= depths.misses_of_a_group and misses >= depths.misses_of_a_cycle:
                shape = world.shapes[world.tasks[task]["shape"]]
                seconds = world.needs[shape["need"]]["seconds_per_work"] * shape["workload"]
                untried = group["end"] - group["first"] - group["tried"]
                cycle.counts[0]["backlog"] += untried * 0.5 * seconds
                group["phase"] = _SHORTEST
        _advance(world, state, cycle, actors, pool, groups, bundles, number)
    if cycle.counts[0]["is_room_left"]:
        totals["wake_at"] = cycle.counts[0]["again_by"]
    left = 0
    for task in state.line[: totals["waiting"]]:
        state.line[left] = task
        left += state.tasks[task]["machine"] == NONE
    totals["waiting"] = left


@compiled
def _sort_into_groups(world: World, state: State, lists: Shortlist) -> int:
    """Fill in the groups and their bundles, and return the number of groups."""
    groups, bundles, line = lists.groups, lists.bundles, state.line
    count = used = place = 0
    while place < state.totals[0]["waiting"]:
        group, need = groups[count], world.shapes[world.tasks[line[place]]["shape"]]["group"]
        group["need"], group["first"], group["first_bundle"] = need, place, used
        group["phase"], group["misses"], group["tried"], group["source"] = _IN_ORDER, 0, 0, NONE
        while place < state.totals[0]["waiting"]:
            given = world.tasks[line[place]]
            if world.shapes[given["shape"]]["group"] != need:
                break
            if place == group["first"] or given["workflow"] != bundles[used - 1]["workflow"]:
                bundle, (fraction, exponent) = (
                    bundles[used],
                    frexp(state.unplaced_use[given["workflow"], 0]),
                )
                bundle["next"], bundle["workflow"] = place, given["workflow"]
                bundle["is_entered"], bundle["task"] = False, NONE
                bundle["work"] = ldexp(float(floor(fraction * 8)), exponent - 3)
                used += 1
            place += 1
            bundles[used - 1]["end"] = place
        group["end"], group["last_bundle"] = place, used
        count, used = count + 1, used + 1
    return count


@compiled
def _can_go_on(world: World, state: State, cycle: Cycle, groups: Records) -> bool:
    for group in groups:
        if group["phase"] != _ENDED and has_room(world, state, cycle, group["need"]):
            return True
    return False


@compiled
def _first_group(world: World, groups: Records, bundles: Records) -> int:
    first = NONE
    for number, group in enumerate(groups):
        if group["phase"] != _ENDED and (
            first == NONE or _goes_before(world, bundles, group["source"], groups[first]["source"])
        ):
            first = number
    return first


@compiled
def _advance(
    world: World,
    state: State,
    cycle: Cycle,
    actors: DispatchActors,
    pool: PoolFacts,
    groups: Records,
    bundles: Records,
    number: int,
) -> None:
    """Find the group's next task, and leave it in the bundle `source`. Or end the group."""
    group = groups[number]
    last, is_start = group["last_bundle"], group["source"] == NONE
    if is_start or group["phase"] == _SHORTEST:
        task = _least(world, state, group["first"], group["end"], is_start)
        if task == NONE:
            group["phase"] = _ENDED
            return
        bundles[last]["task"] = group["longest"] = task
        key = turns.sort_key(world, state, cycle, actors, pool, task)
        bundles[last]["due"], bundles[last]["key"] = key
        if not is_start:
            group["source"] = last
            return
    if group["source"] == last:
        bundles[last]["task"] = NONE
    else:
        group["other"] = _next_other(world, state, cycle, actors, pool, groups, bundles, number)
    other, has_longest = group["other"], bundles[last]["task"] != NONE
    is_longest = has_longest and (other == NONE or _goes_before(world, bundles, last, other))
    group["source"], need = last if is_longest else other, group["need"]
    if group["source"] == NONE or not (
        may_reserve(cycle, need) or has_room(world, state, cycle, need)
    ):
        group["phase"] = _ENDED


@compiled
def _next_other(
    world: World,
    state: State,
    cycle: Cycle,
    actors: DispatchActors,
    pool: PoolFacts,
    groups: Records,
    bundles: Records,
    number: int,
) -> int:
    """Return the bundle that has the group's next task, but for its longest-waiting one."""
    group = groups[number]
    first, last, taken = group["first_bundle"], group["last_bundle"], group["source"]
    while True:
        if taken == NONE:
            _enter(world, bundles, first, last, SMALLEST, OLDEST)
        else:
            bundles[taken]["task"] = NONE
            if bundles[taken]["next"] == bundles[taken]["end"]:
                _enter(world, bundles, first, last, 1, 1)
        taken = NONE
        for place in range(first, last):
            bundle = bundles[place]
            if bundle["is_entered"] and bundle["task"] == NONE and bundle["next"] < bundle["end"]:
                bundle["task"] = task = state.line[bundle["next"]]
                bundle["next"] += 1
                bundle["due"], bundle["key"] = turns.sort_key(
                    world, state, cycle, actors, pool, task
                )
            if bundle["task"] != NONE and (
                taken == NONE or _goes_before(world, bundles, place, taken)
            ):
                taken = place
        if taken == NONE or bundles[taken]["task"] != group["longest"]:
            return taken


@compiled
def _enter(
    world: World, bundles: Records, first: int, end: int, smallest: int, oldest: int
) -> None:
    """Add to the shortlist that many bundles with the least work left, and that many oldest."""
    for step in range(smallest + oldest):
        best, least = NONE, (inf, inf, 0)
        for place in range(first, end):
            bundle, workflow = bundles[place], world.workflows[bundles[place]["workflow"]]
            rank = (
                bundle["work"] if step < smallest else 0.0,
                workflow["arrival"],
                workflow["id_rank"],
            )
            if not bundle["is_entered"] and rank < least:
                best, least = place, rank
        if best == NONE:
            return
        bundles[best]["is_entered"] = True


@compiled
def _least(world: World, state: State, first: int, end: int, by_offer: bool) -> int:
    """Return the untried task in that part of the line that was offered first, or is shortest."""
    best, least = NONE, (inf, 0, 0)
    for task in state.line[first:end]:
        given, own = world.tasks[task], state.tasks[task]
        shape, id_rank = world.shapes[given["shape"]], world.workflows[given["workflow"]]["id_rank"]
        rank = own["offered"] if by_offer else shape["workload"], id_rank, shape["position"]
        if own["turn"] != state.totals[0]["cycle"] and rank < least:
            best, least = task, rank
    return best


@compiled
def _goes_before(world: World, bundles: Records, one: int, other: int) -> bool:
    ours, theirs = bundles[one], bundles[other]
    if (ours["due"], ours["key"]) != (theirs["due"], theirs["key"]):
        return bool((ours["due"], ours["key"]) < (theirs["due"], theirs["key"]))
    a, b = world.tasks[ours["task"]], world.tasks[theirs["task"]]
    if a["workflow"] == b["workflow"]:
        return bool(world.shapes[a["shape"]]["position"] < world.shapes[b["shape"]]["position"])
    first, second = world.workflows[a["workflow"]], world.workflows[b["workflow"]]
    return bool((first["arrival"], first["id_rank"]) < (second["arrival"], second["id_rank"]))
