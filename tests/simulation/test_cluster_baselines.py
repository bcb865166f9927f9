import pytest

from service.core.dag import Dag
from service.core.specs import MachineSpec, TaskSpec
from service.simulation.baselines import BASELINES, run_baseline, times_alone
from service.simulation.scenario import Arrival, Scenario
from support.builders import dag


def job(time, name, seconds, slots=1, priority=0, **resources):
    spec = TaskSpec(name, seconds, slots=slots, resources=tuple(sorted(resources.items())))
    return Arrival(time, name, Dag([spec]), priority=priority)


def starts(scenario, baseline):
    return {each.task_id: each.start for each in run_baseline(scenario, baseline).attempts}


@pytest.mark.parametrize(
    ("baseline", "expected"),
    [
        ("first-fit", [0, 0, 1]),
        ("easy-backfill", [0, 0, 1]),
        ("spread", [0, 1, 2]),
        ("fastest-fit", [2, 2, 1]),
    ],
)
def test_each_picks_its_own_machine_among_those_with_room(baseline, expected):
    pool = [MachineSpec(name, 1, 4, resources=(("memory", 10),)) for name in "abc"]
    arrivals = [job(time, f"j{time}", 100, memory=4) for time in range(3)]
    scenario = Scenario(pool, arrivals, true_speeds={"b": 2, "c": 3})
    assert run_baseline(scenario, baseline).placements == expected


def test_spread_counts_memory_beside_cores():
    pool = [MachineSpec(name, 1, 4, resources=(("memory", 10),)) for name in "ab"]
    arrivals = [job(0, "fat", 9, memory=9), job(1, "wide", 9, slots=2), job(2, "next", 9)]
    assert run_baseline(Scenario(pool, arrivals), "spread").placements == [0, 1, 1]


def test_only_easy_backfill_keeps_the_oldest_tasks_room():
    arrivals = [
        job(0, "first", 100, slots=2),
        job(1, "wide", 10, slots=4),
        job(2, "beside", 500),
        job(3, "long", 500),
        job(4, "short", 96),
    ]
    scenario = Scenario([MachineSpec("m", 1, 5)], arrivals)
    easy = {"first": 0, "beside": 2, "short": 4, "wide": 100, "long": 110}
    assert starts(scenario, "easy-backfill") == easy
    assert starts(scenario, "first-fit") == {**easy, "long": 3, "wide": 502}


@pytest.mark.parametrize("baseline", BASELINES)
def test_a_priority_goes_first_and_then_the_oldest(baseline):
    arrivals = [job(0, "a", 10, 2), job(1, "b", 10, 2), job(2, "c", 10), job(3, "d", 10, 2, 1)]
    scenario = Scenario([MachineSpec("m", 1, 2)], arrivals)
    assert starts(scenario, baseline) == {"a": 0, "d": 10, "b": 20, "c": 30}


def test_the_time_alone_goes_by_the_true_values_and_ignores_the_other_workflows():
    arrivals = [Arrival(5, "one", dag(a=1), dag(a=40)), Arrival(5, "two", dag(a=8, b=3))]
    scenario = Scenario([MachineSpec("x", 1), MachineSpec("y", 1)], arrivals, {"y": 4})
    assert times_alone(scenario, [1, 0]) == [3, 10]
