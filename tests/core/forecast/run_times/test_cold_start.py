import random
from itertools import product

import pytest

from service.core.forecast.run_times.cold_start import MAX_TIMINGS
from service.core.specs import MachineSpec
from service.scheduling.trials import narrow_to_a_trial
from service.storage.formats.snapshots import decode_snapshot, encode_snapshot
from support.learning_pool import LearningPool


def undeclared(*names):
    return LearningPool(*(MachineSpec(name, None) for name in names))


def test_a_type_seen_only_on_a_slow_machine_is_corrected_with_that_machine():
    learner = undeclared("fast", "slow")
    learner.run("fit", 80, "slow")
    learner.run("prepare", 24, "slow")
    learner.run("prepare", 3, "fast")
    learner.run("prepare", 3, "fast")
    assert learner.seconds("fit") == pytest.approx({"fast": 10, "slow": 80}, rel=0.3)


def test_machines_that_share_no_type_are_compared_through_a_third():
    learner = undeclared("a", "b", "c")
    for _ in range(3):
        for type, seconds, machine in (
            ("x", 1, "a"),
            ("y", 40, "c"),
            ("y", 20, "b"),
            ("x", 2, "b"),
        ):
            learner.run(type, seconds, machine)
    assert learner.seconds("y") == pytest.approx({"a": 10, "b": 20, "c": 40}, rel=0.15)


def test_a_machine_that_gets_the_large_inputs_is_not_taken_for_slow():
    learner = undeclared("a", "b")
    for size, machine in ((1, "a"), (10, "b"), (3, "a"), (30, "b"), (2, "a"), (90, "b")):
        learner.run("align", 5 * size, machine, size=size)
    assert learner.seconds("align", size=10) == pytest.approx({"a": 50, "b": 50}, rel=0.25)


def test_one_task_that_hangs_does_not_make_its_machine_slow():
    learner = undeclared("a", "b")
    for _ in range(6):
        for machine in "ab":
            learner.run("x", 10, machine)
    learner.run("x", 100_000, "b")
    seconds = learner.seconds("x")
    assert seconds["b"] < 1.3 * seconds["a"]


@pytest.mark.parametrize(
    ("machine", "task"),
    [
        (MachineSpec("other", 2), {}),
        (MachineSpec("other", None, kind="large"), {}),
        (MachineSpec("other", None), {"workload": 5}),
    ],
)
def test_a_speed_a_kind_or_a_hint_ends_it_for_good(machine, task):
    learner = undeclared("a")
    learner.declare(machine)
    learner.run("x", 10, "a")
    assert learner.pool.estimates.cold_start.timings
    learner.run("x", 10, "other", **task)
    learner.run("x", 10, "a")
    assert not learner.pool.estimates.cold_start.timings


def test_it_ends_by_itself_and_the_filter_goes_on_from_there():
    learner, rng, speeds = undeclared("a", "b"), random.Random(1), {"a": 1, "b": 4}
    for count in range(1, MAX_TIMINGS + 20):
        machine, workload = rng.choice("ab"), rng.choice([10, 200])
        learner.run(str(workload), workload / speeds[machine] * rng.uniform(0.9, 1.1), machine)
        assert len(learner.pool.estimates.cold_start.timings) == count * (count <= MAX_TIMINGS)
    assert learner.seconds("200") == pytest.approx({"a": 200, "b": 50}, rel=0.1)


def test_it_goes_on_after_a_restart():
    learner = undeclared("fast", "slow")
    learner.run("fit", 80, "slow")
    learner.run("prepare", 24, "slow")
    learner.pool = decode_snapshot(encode_snapshot(learner.pool))
    learner.run("prepare", 3, "fast")
    learner.run("prepare", 3, "fast")
    assert learner.seconds("fit") == pytest.approx({"fast": 10, "slow": 80}, rel=0.3)


def test_a_type_that_keeps_to_one_machine_gets_one_trial_elsewhere_once_that_is_cheap():
    learner = undeclared("gpu", "cpu1", "cpu2")
    for machine, seconds in {"gpu": 10, "cpu1": 50, "cpu2": 50}.items():
        for _ in range(3):
            learner.run("heavy", seconds, machine)

    def trial():
        context = learner.context(learner.task("light"))
        narrow_to_a_trial(context)
        return "gpu" in {machine.id for machine in context.ruled_out()}

    for _ in range(8):
        learner.run("light", 20, "gpu")
        assert not trial()
    for _ in range(12):
        learner.run("light", 20, "gpu")
    assert trial()
    learner.start(learner.task("light"), "cpu1")
    assert not trial()


@pytest.mark.parametrize("changed", [{("x", "a"), ("x", "b")}, {("x", "b"), ("y", "b")}])
def test_a_type_or_a_machine_that_changes_is_not_averaged_with_its_past(changed):
    learner, pairs = undeclared("a", "b"), list(product("xy", "ab"))
    for factor in [1] * 10 + [8] * 5:
        for pair in pairs:
            learner.run(pair[0], 10 * (factor if pair in changed else 1), pair[1])
    for type, machine in pairs:
        expected = 80 if (type, machine) in changed else 10
        assert learner.seconds(type)[machine] == pytest.approx(expected, rel=0.3)


def test_a_speedup_is_not_counted_twice():
    learner = undeclared("a", "b")
    truth = {"x": {"a": 10, "b": 10}, "y": {"a": 100, "b": 10}}
    for _, type, machine in product(range(15), "xy", "ab"):
        learner.run(type, truth[type][machine], machine)
    for type, seconds in truth.items():
        assert learner.seconds(type) == pytest.approx(seconds, rel=0.3)
