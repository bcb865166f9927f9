import pytest

from service.planning.request import METHOD_NAMES, PlanRequest
from support.plan_checks import (
    area_under,
    check_answer,
    check_matches,
    list_schedule_points,
    random_body,
    random_instances_body,
    share_of_exhaustive_front,
)
from support.planning import plan, points_of


@pytest.mark.parametrize("method", METHOD_NAMES)
@pytest.mark.parametrize("seed", range(4))
def test_every_plan_of_every_method_passes_the_checker(method, seed):
    body = random_body(seed, 25, 6)
    body["machines"] += [{**body["machines"][0], "id": name, "labels": ["gpu"]} for name in "gh"]
    body["tasks"][0]["labels"] = ["gpu"]
    body["tasks"][1]["candidates"] = ["m2", "m3"]
    body["tasks"][2]["inputs"] += [{"size": 5e9}]
    body["tasks"][3]["inputs"] += [{"size": 5e9, "machine_id": "m1"}]
    answer = plan(body, methods=[method], max_evaluations=16 if "rl" in method else 400)
    check_answer(body, answer)
    assert {each["method"] for each in answer["plans"]} == {method}


@pytest.mark.parametrize("method", METHOD_NAMES)
@pytest.mark.parametrize("seed", range(6))
def test_every_method_plans_instances_and_matches_the_list_schedules(method, seed, monkeypatch):
    body = random_instances_body(seed, 20, 4)
    if seed % 2:  # Equal finishes, and tasks of no length.
        for task in body["tasks"]:
            task["workload"] = task["workload"] // 200 * 200
    options = {"methods": [method], "max_evaluations": 4 if "rl" in method else 100}
    answer = plan(body, **options, max_plans=[1, 3, 50][seed // 2])
    check_answer(body, answer)
    check_matches(answer, list_schedule_points(body))

    # The list schedules must not hide a method whose own plans are wrong.
    monkeypatch.setattr(PlanRequest, "has_baselines", False)
    own = plan(body, **options)
    check_answer(body, own)
    assert {each["method"] for each in own["plans"]} == {method}


@pytest.mark.parametrize("seed", range(12))
def test_the_default_finds_the_exhaustive_front_of_a_tiny_case(seed):
    body = random_body(seed, *[(6, 2), (5, 3), (4, 4)][seed % 3], density=0.5)
    answer = plan(body)
    check_answer(body, answer)
    assert 0.99 <= share_of_exhaustive_front(body, answer) <= 1 + 1e-9


@pytest.mark.parametrize(
    ("method", "gain"), [("nsga2", 1.1), ("ecmsmoo", 1.1), ("local-search", 1.005)]
)
def test_a_search_improves_on_its_start(method, gain):
    body = random_body(0, 30, 6, density=0.1)
    early, late = (plan(body, methods=[method], max_evaluations=n) for n in (50, 2000))
    corner = [1.1 * max(axis) for axis in zip(*points_of(early), strict=True)]
    assert area_under(points_of(late), corner) > gain * area_under(points_of(early), corner)


def test_a_seed_and_a_count_of_evaluations_decide_the_plans():
    body = random_body(0, 20, 5)
    first, again, other = (
        plan(body, methods=list(METHOD_NAMES), max_evaluations=60, seed=seed) for seed in (1, 1, 2)
    )
    assert first["plans"] == again["plans"] != other["plans"]
