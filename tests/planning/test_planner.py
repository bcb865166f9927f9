import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from service.api.routes.plans import PlanIn
from service.planning.request import METHOD_NAMES
from support.plan_checks import (
    check_answer,
    check_plan,
    random_body,
)
from support.planning import PLANNER, plan, points_of


def fork(**more):
    """`a` feeds `b` and `c`, and a transfer takes 2 s."""
    child = {"workload": 10, "parents": ["a"], "inputs": [{"task_id": "a", "size": 200}]}
    machine = {"speed": 1, "price_per_hour": 3600}
    return {
        "tasks": [{"id": "a", "workload": 10}, {"id": "b", **child}, {"id": "c", **child}],
        "machines": [{"id": "x", "bandwidth": 100, **machine}, {"id": "y", **machine}],
        "billing_unit": 1,
        **more,
    }


@pytest.mark.parametrize(
    ("unit", "front"),
    [(1, [(22, 20 + 12), (30, 30)]), (10, [(22, 20 + 20), (30, 30)]), (25, [(22, 25 + 25)])],
)
def test_a_fork_costs_what_it_does_on_paper(unit, front):
    assert points_of(plan(fork(billing_unit=unit))) == front


def test_a_machine_is_not_billed_between_its_leases():
    body = fork()
    body["tasks"] = [
        {"id": "a", "workload": 5, "candidates": ["x"]},
        {"id": "b", "workload": 100, "parents": ["a"], "candidates": ["y"]},
        {"id": "c", "workload": 5, "parents": ["b"], "candidates": ["x"]},
    ]
    assert points_of(plan(body)) == [(110, 110)]
    # Now `x` must stay up to hold the output of `a`.
    body["tasks"][2]["parents"].append("a")
    assert points_of(plan(body)) == [(110, 210)]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda plan: plan.update(cost=plan["cost"] - 1),
        lambda plan: plan.update(makespan=20),
        lambda plan: plan["assignments"].pop(1),
        lambda plan: plan["assignments"][1].update(start=9, finish=19),
        lambda plan: plan["assignments"][2].update(start=11, finish=21) or plan.update(makespan=21),
        lambda plan: plan["assignments"][2].update(machine_id=plan["assignments"][1]["machine_id"]),
    ],
    ids=["cost", "makespan", "missing", "precedence", "transfer", "overlap"],
)
def test_the_checker_catches_a_spoiled_plan(spoil):
    fastest = plan(fork(), methods=["moheft"])["plans"][0]
    check_plan(fork(), fastest)
    spoil(fastest)
    with pytest.raises(AssertionError):
        check_plan(fork(), fastest)


def test_there_is_a_plan_even_with_no_time():
    request = PlanIn(**(body := random_body(0, 60, 4)), methods=["tfp-rl"]).checked()
    object.__setattr__(request, "time_limit", 0)
    answer = PLANNER.plan(request).model_dump()
    check_answer(body, answer)
    assert {each["method"] for each in answer["plans"]} == {"heft"}


@pytest.mark.parametrize(
    ("limits", "index", "met", "over"),
    [
        ({"deadline": 30}, 1, True, (0, 0)),
        ({"deadline": 29}, 0, True, (0, 0)),
        ({"deadline": 20}, 0, False, (2, 0)),
        ({"budget": 32}, 0, True, (0, 0)),
        ({"budget": 31}, 1, True, (0, 0)),
        ({"budget": 0}, 1, False, (0, 30)),
        ({"deadline": 25, "budget": 31}, 0, False, (0, 1)),
    ],
)
def test_a_deadline_or_a_budget_picks_a_plan(limits, index, met, over):
    expected = {"index": index, "met": met, "over_deadline": over[0], "over_budget": over[1]}
    assert plan(fork(**limits), methods=["moheft"])["choice"] == expected


def test_thinning_keeps_the_ends_and_the_chosen_plan():
    body = {**random_body(0, 20, 6), "methods": ["moheft"], "max_evaluations": 600}
    whole = points_of(plan(body, max_plans=200))
    assert len(whole) > 8
    answer = plan(body, max_plans=3, deadline=whole[1][0])
    assert points_of(answer) == [whole[0], whole[1], whole[-1]]
    assert answer["choice"]["index"] == 1
    assert points_of(plan(body, max_plans=1, deadline=whole[1][0])) == [whole[1]]


@settings(max_examples=40)
@given(st.data())
def test_extreme_numbers_give_valid_plans(data):
    def one_of(*values):
        return data.draw(st.sampled_from(values))

    body = random_body(one_of(0, 1, 2), one_of(1, 2, 4), one_of(1, 3))
    body["billing_unit"] = one_of(1e-3, 1, 1e9)
    for task in body["tasks"]:
        task["workload"] = one_of(0, 5e-324, 1e-200, 1, 1e18)
        task["inputs"] = [{**each, "size": one_of(0, 1e18)} for each in task["inputs"]]
    for machine in body["machines"]:
        machine["speed"], machine["bandwidth"] = one_of(1e-9, 1, 1e18), one_of(1e-9, 1e18, None)
        machine["price_per_hour"] = one_of(0, 5e-324, 1, 1e12)
    check_answer(body, plan(body, methods=list(METHOD_NAMES), max_evaluations=60, budget=0))
