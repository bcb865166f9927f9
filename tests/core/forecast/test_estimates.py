import random
from dataclasses import replace

import pytest

from service.core.forecast.estimates import Estimates
from service.core.specs import MachineSpec, TaskSpec
from service.core.task import Task
from service.models.loading import Model
from service.policies.rules import EFT
from service.simulation.in_process import simulate
from simulator_client.workloads import distortions
from support.builders import stream

SPEEDS = {"a": 1, "b": 2, "c": 4, "d": 8}
WORKLOADS = {"map": 100, "reduce": 7}


def task_of(kind, hint):
    spec = TaskSpec("t", hint, kind)
    return Task("w", 0, "t", spec, spec, hint or 1, 0.0)


def declared(speeds=SPEEDS):
    estimates = Estimates()
    estimates.speeds.declare(MachineSpec(name, speed) for name, speed in speeds.items())
    return estimates


def feed(estimates, runs, speeds=SPEEDS, workloads=WORKLOADS, hints=WORKLOADS, noise=0.0):
    rng = random.Random(runs)
    for _ in range(runs):
        kind, machine = rng.choice(list(workloads)), rng.choice(list(speeds))
        seconds = workloads[kind] / speeds[machine] * rng.lognormvariate(0, noise)
        estimates.observe(task_of(kind, hints.get(kind)), MachineSpec(machine), seconds)


def speeds_of(estimates):
    return {name: estimates.speeds.of(name) for name in SPEEDS}


def workload_of(estimates, kind, hint=None):
    return estimates.workload(task_of(kind, hint))


def test_true_hints_are_left_exactly_as_they_are():
    estimates = declared()
    feed(estimates, 500)
    assert (speeds_of(estimates), workload_of(estimates, "map", 123.4)) == (SPEEDS, 123.4)
    assert estimates.revision == 0


def test_workloads_are_learned_by_type():
    estimates = declared()
    feed(estimates, 40, hints={})
    assert {kind: workload_of(estimates, kind) for kind in WORKLOADS} == pytest.approx(
        WORKLOADS, rel=0.03
    )
    assert 7 < workload_of(estimates, "never seen") < 100


def test_bias_in_the_hints_is_learned_and_not_blamed_on_machines():
    estimates = declared()
    feed(estimates, 300, hints={"map": 0.1, "reduce": 21})
    found = [workload_of(estimates, "map", 0.2), workload_of(estimates, "reduce", 21)]
    assert found == pytest.approx([200, 7], rel=0.05)
    assert speeds_of(estimates) == pytest.approx(SPEEDS, rel=0.05)


@pytest.mark.parametrize(("noise", "runs", "tolerance"), [(0, 60, 0.05), (0.3, 400, 0.2)])
def test_a_machine_that_slows_down_after_a_long_time_is_noticed(noise, runs, tolerance):
    estimates = declared()
    feed(estimates, 3000, noise=noise)
    feed(estimates, runs, speeds=SPEEDS | {"d": 2}, noise=noise)
    assert speeds_of(estimates) == pytest.approx(SPEEDS | {"d": 2}, rel=tolerance)
    assert estimates.speeds.in_doubt == {"d"}


def test_a_type_that_grows_is_noticed():
    estimates = declared()
    feed(estimates, 1000, hints={})
    feed(estimates, 60, workloads=WORKLOADS | {"map": 500}, hints={})
    assert workload_of(estimates, "map") == pytest.approx(500, rel=0.05)
    assert speeds_of(estimates) == pytest.approx(SPEEDS, rel=0.05)


@pytest.mark.parametrize("seconds", [1e-7, 1e9])
def test_an_outlier_changes_little(seconds):
    estimates = declared()
    feed(estimates, 200)
    estimates.observe(task_of("map", 100), MachineSpec("d"), seconds)
    assert speeds_of(estimates) == pytest.approx(SPEEDS, rel=0.05)
    assert workload_of(estimates, "map", 100) == pytest.approx(100, rel=0.05)


def test_with_no_hints_at_all_run_times_are_still_learned():
    estimates = declared(dict.fromkeys(SPEEDS))
    feed(estimates, 400, hints={})
    for machine, speed in SPEEDS.items():
        seconds = workload_of(estimates, "map") / estimates.speeds.of(machine)
        assert seconds == pytest.approx(100 / speed, rel=0.06)


def test_a_machine_that_seems_to_speed_up_puts_the_others_in_doubt():
    estimates = declared()
    feed(estimates, 200)
    feed(estimates, 20, speeds={"d": 80})
    assert estimates.speeds.in_doubt == {"a", "b", "c"}
    feed(estimates, 100, speeds=SPEEDS | {"d": 80})
    assert (estimates.speeds.in_doubt, estimates.speeds.of("d")) == (
        set(),
        pytest.approx(80, rel=0.05),
    )


def test_a_newly_declared_speed_replaces_what_was_learned():
    estimates = declared()
    feed(estimates, 100, speeds=SPEEDS | {"d": 2})
    estimates.speeds.declare([MachineSpec("d", 8)])
    assert estimates.speeds.of("d") == pytest.approx(2, rel=0.05)
    estimates.speeds.declare([MachineSpec("d", 16)])
    assert estimates.speeds.of("d") == 16


@pytest.mark.parametrize(
    "distort",
    [
        distortions.without_workloads,
        distortions.without_speeds,
        lambda s: distortions.with_slow_machines(s, {f"s96-{i}": 0.25 for i in (1, 2, 3)}),
    ],
)
def test_learning_wins_back_most_of_what_wrong_hints_cost(distort):
    scenario = distort(stream(120, rate=18))
    truth = simulate(scenario.with_true_hints(), EFT).mean_flowtime
    assert simulate(scenario, EFT, learns_estimates=False).mean_flowtime > 1.3 * truth
    assert simulate(scenario, Model.load().ensemble()).mean_flowtime < 1.15 * truth


def test_deferring_beats_eft_on_wide_workflows():
    scenario = stream(30, rate=9, shapes=["cybershake:100", "inspiral:100", "sipht:100"])
    deferring = simulate(replace(scenario, asking="defer"), EFT).mean_flowtime
    assert deferring < 0.92 * simulate(scenario, EFT).mean_flowtime
