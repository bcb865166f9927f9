"""Plans for machines with slots and resources, and billing by span."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from service.api.routes.plans import PlanIn
from service.core.errors import InvalidInputError
from service.planning import front
from service.planning.request import METHOD_NAMES
from support.plan_checks import (
    check_answer,
    check_matches,
    check_plan,
    list_schedule_points,
    random_instances_body,
)
from support.planning import PLANNER, plan, points_of

QUICK = {"max_evaluations": 200}


def body_of(tasks, machines, **more):
    """Tasks take 10 s unless they say otherwise, and each second of a machine costs 1."""
    return {
        "tasks": [{"id": name, "workload": 10, **task} for name, task in tasks.items()],
        "machines": [
            {"id": name, "speed": 1, "price_per_hour": 3600, **machine}
            for name, machine in machines.items()
        ],
        "billing_unit": 1,
        **more,
    }


@pytest.mark.parametrize(
    ("need", "seconds"),
    [
        ({}, 10),
        ({"slots": 2}, 20),
        ({"slots": 4}, 60),
        ({"resources": {"memory": 4e9}}, 30),
        ({"resources": {"licence": 0.1}}, 20),
        ({"slots": 2, "resources": {"gpu": 1}}, 60),
    ],
    ids=str,
)
def test_six_tasks_run_as_many_at_once_as_there_is_room_for(need, seconds):
    machine = {"slots": 6, "resources": {"memory": 8e9, "licence": 0.3, "gpu": 1}}
    body = body_of(dict.fromkeys("abcdef", need), {"m": machine})
    assert points_of(plan(body, **QUICK)) == [(seconds, seconds)]


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize(
    ("billing", "unit", "cost"), [("held", 1, 120), ("span", 1, 220), ("span", 50, 250)]
)
def test_span_billing_pays_for_the_idle_time_between_tasks(slots, billing, unit, cost):
    tasks = {
        "a": {"candidates": ["x"]},
        "b": {"workload": 100, "parents": ["a"], "candidates": ["y"]},
        "c": {"parents": ["b"], "candidates": ["x"]},
    }
    body = body_of(
        tasks, {name: {"slots": slots} for name in "xy"}, billing=billing, billing_unit=unit
    )
    assert points_of(plan(body, **QUICK)) == [(120, cost)]


def test_a_gpu_is_leased_only_for_the_task_that_needs_it():
    tasks = {
        "prepare": {"workload": 100, "slots": 4},
        "train": {"parents": ["prepare"], "resources": {"gpu": 1}},
    }
    gpu = {"slots": 4, "resources": {"gpu": 1}, "price_per_hour": 36_000}
    body = body_of(tasks, {"gpu": gpu, "cpu": {"slots": 4}}, billing="span")
    assert points_of(plan(body, **QUICK)) == [(110, 200)]


@pytest.mark.parametrize("need", [{"slots": 2}, {"resources": {"memory": 2e9}}], ids=str)
def test_the_checker_catches_an_overfilled_machine(need):
    body = body_of({"a": need, "b": need}, {"m": {"slots": 3, "resources": {"memory": 3e9}}})
    [only] = plan(body, **QUICK)["plans"]
    check_plan(body, only)
    only["assignments"][1].update(start=9, finish=19)
    with pytest.raises(AssertionError, match="overfills"):
        check_plan(body, {**only, "makespan": 19, "cost": 19})


@pytest.mark.parametrize(
    ("task", "words"),
    [
        ({"slots": 16}, "needs 16 slots, and no machine has over 8 slots"),
        ({"resources": {"memory": 2**36}}, "64 GiB of memory, and no machine has over 32 GiB"),
        ({"slots": 8, "resources": {"memory": 2**35}}, "8 slots and 32 GiB .* has all of that"),
        ({"slots": 4, "candidates": ["tall"]}, "no machine that it may run on has over 2 slots"),
    ],
    ids=["slots", "memory", "both", "candidates"],
)
def test_a_task_that_fits_no_machine_is_told_what_they_lack(task, words):
    machines = {"wide": {"slots": 8}, "tall": {"slots": 2, "resources": {"memory": 2**35}}}
    with pytest.raises(InvalidInputError, match=f"task 'a' .*{words}") as refusal:
        plan(body_of({"a": task}, machines))
    assert refusal.value.code == "unplaceable_task"


def test_too_many_kinds_of_resource_are_refused():
    amounts = {"resources": dict.fromkeys("abcdefghi", 1)}
    with pytest.raises(InvalidInputError, match="there are 9 in all, and a plan takes at most 8"):
        plan(body_of({"a": amounts}, {"m": amounts}))


def ladder(**more):
    """Twelve tasks, on types whose list schedules are each faster and dearer than the last."""
    machines = {f"m{n}": {"slots": n, "price_per_hour": 3600 * n**1.5} for n in (1, 2, 3, 4, 6, 12)}
    return body_of({name: {} for name in "abcdefghijkl"}, machines, billing="span", **more)


def test_the_list_schedules_are_matched_even_with_no_time():
    request = PlanIn(**ladder(), methods=["tfp-rl"]).checked()
    object.__setattr__(request, "time_limit", 0)
    answer = PLANNER.plan(request).model_dump()
    check_answer(ladder(), answer)
    check_matches(answer, list_schedule_points(ladder()))


def test_thinning_passes_max_plans_only_to_match_the_list_schedules(monkeypatch):
    body = ladder(max_evaluations=1000)
    lists, whole = list_schedule_points(body), points_of(plan(body))
    fewest = next(
        count
        for count in range(1, len(whole))
        for some in combinations(whole, count)
        if all(any(a <= x and b <= y * (1 + 1e-9) for a, b in some) for x, y in lists)
    )
    assert 1 < fewest < len(whole) - 1
    for max_plans in (1, fewest + 1):
        answer = plan(body, max_plans=max_plans)
        check_matches(answer, lists)
        assert len(answer["plans"]) == max(fewest, max_plans)
    for point in whole[1:3]:
        answer = plan(body, max_plans=1, deadline=point[0])
        check_matches(answer, lists)
        assert points_of(answer)[answer["choice"]["index"]] == point

    monkeypatch.setattr(front, "_MAX_FRONT_SIZE", 2)
    check_matches(plan(body), lists)


def test_the_default_finds_a_schedule_that_no_list_schedule_has():
    """Starting `wide` at once would hold up the long chain, so a slot must stay idle."""
    tasks = {
        "first": {"workload": 1},
        "second": {"workload": 10, "parents": ["first"], "slots": 3},
        "third": {"workload": 10, "parents": ["second"]},
        "wide": {"slots": 2},
    }
    body = body_of(tasks, {"m": {"slots": 3}})
    assert np.min(list_schedule_points(body)) == 30
    assert points_of(plan(body, **QUICK)) == [(21, 21)]


@settings(max_examples=15)
@given(st.data())
def test_extreme_amounts_give_valid_plans(data):
    def one_of(*values):
        return data.draw(st.sampled_from(values))

    body = random_instances_body(one_of(0, 2), one_of(1, 4), one_of(1, 2))
    body["billing_unit"] = one_of(1e-3, 1e9)
    for task in body["tasks"]:
        task["workload"], task["slots"] = one_of(0, 5e-324, 1, 1e18), one_of(1, 4096)
        task["resources"] = {"memory": one_of(0, 1, 1e15), "licence": one_of(0, 1e-6)}
    for machine in body["machines"]:
        machine["speed"], machine["price_per_hour"] = one_of(1e-9, 1e18), one_of(0, 1, 1e12)
        machine["slots"], machine["resources"] = 4096, {"memory": 1e15, "licence": one_of(1e-6, 1)}
    answer = plan(body, methods=list(METHOD_NAMES), max_evaluations=20)
    check_answer(body, answer)
    check_matches(answer, list_schedule_points(body))
