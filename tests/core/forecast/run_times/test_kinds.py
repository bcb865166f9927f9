import random
from collections import Counter
from dataclasses import replace
from itertools import product
from statistics import fmean
from types import SimpleNamespace

import pytest

from service.core.dag import Dag
from service.core.forecast.run_times import speedups
from service.core.resources import GPU
from service.core.specs import MachineSpec, TaskSpec
from service.policies.rules import EFT
from service.scheduling.trials import narrow_to_a_trial
from service.simulation import engine
from service.simulation.in_process import InProcessScheduler, simulate
from service.simulation.scenario import Arrival, Scenario
from simulator_client.workloads.distortions import without_workloads
from support.learning_pool import LearningPool

SECONDS = {"heavy": 100, "light": 20, "other": 50}


def fed(true_speedups, tasks=300, noise=0.1, speed=1):
    kinds = {"c1": "cpu", "c2": "cpu", "g1": "gpu", "g2": "gpu"}
    learner = LearningPool(*(MachineSpec(name, speed, kind=kind) for name, kind in kinds.items()))
    rng = random.Random(4)
    for _ in range(tasks):
        type, machine = rng.choice(list(SECONDS)), rng.choice(list(kinds))
        seconds = SECONDS[type] / true_speedups.get((type, kinds[machine]), 1)
        learner.run(type, seconds * rng.lognormvariate(0, noise), machine)
    return learner


@pytest.mark.parametrize("factor", [10, 2, 0.25])
@pytest.mark.parametrize("speed", [1, None])
def test_a_speedup_is_learned_for_its_type_alone_and_holds_on_a_new_machine(factor, speed):
    learner = fed({("heavy", "gpu"): factor}, speed=speed)
    learner.declare(MachineSpec("g3", speed, kind="gpu"))
    for type, seconds in SECONDS.items():
        on_gpus = seconds / (factor if type == "heavy" else 1)
        expected = {"c1": seconds, "c2": seconds} | dict.fromkeys(("g1", "g2", "g3"), on_gpus)
        assert learner.seconds(type) == pytest.approx(expected, rel=0.2), type


def test_noise_is_not_taken_for_a_speedup():
    assert fed({}, tasks=600, noise=0.5).pool.estimates.speedups.factors == {}


@pytest.mark.parametrize(("ratio", "is_published"), [(1.6, False), (4, True)])
def test_machines_that_declare_no_difference_need_a_large_speedup(ratio, is_published):
    learner = LearningPool(*(MachineSpec(name, 1) for name in "abc"))
    for _ in range(20):
        for machine in "abc":
            learner.run("even", 10, machine)
            learner.run("uneven", 100 / (ratio if machine == "c" else 1), machine)
    assert bool(learner.pool.estimates.speedups.factors) == is_published


def test_a_move_of_a_kinds_speed_is_not_taken_for_a_speedup():
    learned = speedups.Speedups()

    def finish(type, kind, number, kind_term=0.0):
        task = SimpleNamespace(workflow_id=f"w{number}", start=number, finish=number)
        learned.observe(
            type, kind, speedups.Sample(task, 0.0, kind_term, 0.0, 0.02, 1, False, False, True)
        )

    for number in range(5):
        for type, kind in product(("one", "other"), "abc"):
            finish(type, kind, number)
    finish("one", "c", 5, kind_term=0.3)
    assert learned.factors == {}


@pytest.mark.parametrize("speed", [1, None])
def test_a_new_machine_starts_from_its_kind(speed):
    learner = fed({(type, "gpu"): 0.25 for type in SECONDS}, speed=speed)
    learner.declare(MachineSpec("g3", speed, kind="gpu"), MachineSpec("c3", speed, kind="cpu"))
    seconds = learner.seconds("other")
    assert (seconds["c3"], seconds["g3"]) == pytest.approx((50, 200), rel=0.2)


def test_machines_that_have_run_nothing_follow_their_kind():
    slow = [MachineSpec(f"s{n}", kind="slow") for n in range(5)]
    learner = LearningPool(MachineSpec("m", 1), *slow)
    for machine, seconds in [("m", 10), ("s0", 40)] * 10:
        learner.run("map", seconds, machine, workload=10)
    assert learner.seconds("map", workload=10)["s4"] == pytest.approx(40, rel=0.15)


def lone_tasks(speedup):
    """The rule alone would never send these to the GPU machine, which is scarce."""
    machines = [MachineSpec(f"c{n}", 1, kind="cpu") for n in range(4)]
    machines.append(MachineSpec("g", 1, resources=((GPU, 1.0),), kind="gpu"))
    dags = [Dag([TaskSpec("t", seconds, type)]) for type, seconds in SECONDS.items()]
    arrivals = [Arrival(1000.0 * n, f"w{n}", dags[n % 3]) for n in range(120)]
    return Scenario(machines, arrivals, asking="dispatch", speedups={("heavy", "g"): speedup})


@pytest.mark.parametrize("asking", ["dispatch", "defer", "single"])
def test_a_few_trials_find_the_type_that_a_scarce_machine_speeds_up(asking):
    outcome = simulate(replace(without_workloads(lone_tasks(5.0)), asking=asking), EFT)
    assert outcome.flowtimes[-60:] == pytest.approx([20, 20, 50] * 20)
    on_gpu = Counter(int(a.workflow_id[1:]) % 3 for a in outcome.attempts if a.machine_id == "g")
    assert 1 <= on_gpu[1] + on_gpu[2] <= 4


def test_trials_on_slow_kinds_cost_a_wide_stage_little():
    machines = [MachineSpec(f"{s}-{n}", s, kind=str(s)) for s in (12, 4, 1) for n in range(10)]
    dag = Dag([TaskSpec(f"t{n}", 120, "map") for n in range(10)])
    arrivals = [Arrival(1000.0 * n, f"w{n}", dag) for n in range(300)]
    flowtimes = simulate(without_workloads(Scenario(machines, arrivals)), EFT).flowtimes
    assert 10 < fmean(flowtimes[1:]) < 10.3


@pytest.mark.parametrize(("between", "within"), [(0, 0), (0, 0.05), (0.5, 0.15)])
def test_busy_machines_do_not_drift_away_from_idle_ones(between, within):
    rng, arrivals = random.Random(1000), []
    for number in range(300):
        scale = 120 * rng.lognormvariate(0, between)
        tasks = [TaskSpec(f"t{n}", scale * rng.lognormvariate(0, within), "map") for n in range(10)]
        arrivals.append(Arrival(10_000.0 * number, f"w{number}", Dag(tasks)))
    machines = [MachineSpec(f"{speed}-{n}", speed) for speed in (12, 2, 1) for n in range(10)]
    scheduler = InProcessScheduler(EFT)
    engine.run(without_workloads(Scenario(machines, arrivals)), scheduler)
    learned = [scheduler.pool.estimates.speeds.of(f"12-{n}") for n in range(10)]
    assert fmean(learned) == pytest.approx(12, rel=0.1)


def test_tasks_whose_hints_hold_are_not_tried_elsewhere():
    assert "g" not in {attempt.machine_id for attempt in simulate(lone_tasks(1.0), EFT).attempts}


def test_what_is_remembered_is_bounded(monkeypatch):
    monkeypatch.setattr(speedups, "MAX_PAIRS", 10)
    learner = fed({("heavy", "gpu"): 10})
    for number in range(50):
        learner.declare(MachineSpec(f"x{number}", 1))
        for _ in range(2):
            learner.run(f"type-{number}", 5, f"x{number}")
    kept = learner.pool.estimates.speedups
    assert [len(each) for each in (kept.pairs, kept.latest_kinds, kept.latest_types)] == [10] * 3
    assert kept.factors == {}


def test_a_type_that_was_slow_on_one_machine_is_tried_there_again():
    learner = LearningPool(MachineSpec("a", 1), MachineSpec("b", 1), MachineSpec("m", 2))
    for _ in range(6):
        for machine, seconds in (("a", 10), ("b", 10), ("m", 5)):
            learner.run("other", seconds, machine, workload=10)
            learner.run("picky", seconds * (10 if machine == "m" else 1), machine, workload=10)
    assert learner.seconds("picky", workload=10)["m"] == pytest.approx(50, rel=0.2)
    for _ in range(500):
        learner.run("picky", 10, "a", workload=10)
    narrow_to_a_trial(context := learner.context(learner.task("picky", workload=10)))
    assert [option.machine.id for option in context.options()] == ["m"]
