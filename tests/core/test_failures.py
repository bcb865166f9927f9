import pytest

from service.api import predictions
from service.core import failures
from service.core.specs import MachineSpec
from service.scheduling.trials import narrow_to_a_trial
from support.learning_pool import LearningPool

KINDS = {"s1": "small", "s2": "small", "s3": "small", "big": "large"}


@pytest.fixture
def learner():
    return LearningPool(*(MachineSpec(name, 1, kind=kind) for name, kind in KINDS.items()))


def fail_on(learner, *machines, then=None, type="merge"):
    task = learner.task(type)
    for machine in machines:
        learner.fail(task, machine)
    if then:
        learner.start(task, then)
        learner.finish(task, 10)


def trial_for(learner, task=None):
    narrow_to_a_trial(context := learner.context(task or learner.task("merge")))
    is_back = context.options()[0].machine.id != "big"
    return context.options()[0].machine.id if is_back else None


def test_failures_on_two_machines_of_a_kind_count_for_the_kind_and_the_type_alone(learner):
    fail_on(learner, "s1", then="big")
    assert learner.ruled_out("merge") == {}
    fail_on(learner, "s2", then="big")
    learner.declare(MachineSpec("s4", 1, kind="small"))
    assert learner.ruled_out("merge") == dict.fromkeys(["s1", "s2", "s3", "s4"], "fails_this_type")
    assert learner.ruled_out("index") == {}


def test_one_bad_machine_does_not_count_for_its_kind_and_needs_no_retries(learner):
    fail_on(learner, "s1")
    fail_on(learner, "s1")
    assert learner.ruled_out("merge") == {"s1": "fails_this_type"}


@pytest.mark.parametrize(
    "attempts", [["s1", "s2", "s3", "big"] * 2, ["s1", "big"], ["s1", "s2", "s3"]]
)
def test_tasks_that_fail_everywhere_condemn_no_machine(learner, attempts):
    for _ in range(10):
        fail_on(learner, *attempts)
        learner.run("index", 5, "big")
    assert (learner.ruled_out("merge"), learner.ruled_out("index")) == ({}, {})


def test_two_broken_machines_do_not_excuse_each_other(learner):
    for number in range(4):
        fail_on(learner, "s1", "s2", type=f"type-{number}")
    assert learner.ruled_out("index") == {"s1": "keeps_failing"}


def test_a_place_is_tried_again_ever_more_seldom_and_a_success_clears_it(learner):
    fail_on(learner, "s1", "s2", then="big")
    waits = []
    for _ in range(8):
        waits.append(0)
        while not (machine := trial_for(learner)):
            learner.run("merge", 10, "big")
            waits[-1] += 1
        fail_on(learner, "s3" if len(waits) % 2 else machine)
    assert waits == [15, 16, 16, 16, 32, 64, 128, 256]
    learner.run("merge", 10, "s2")
    assert "s2" not in learner.ruled_out("merge")


def test_what_is_remembered_is_bounded(learner, monkeypatch):
    monkeypatch.setattr(failures, "MAX_RECORDS", 6)
    for number in range(20):
        fail_on(learner, "s1", type=f"type-{number}")
    assert list(learner.pool.type_failures.by_type) == ["type-17", "type-18", "type-19"]


def test_two_chance_failures_do_not_leave_a_whole_kind_idle():
    fast = [MachineSpec(f"f{n}", 10, kind="fast") for n in range(5)]
    learner = LearningPool(MachineSpec("slow", 1), *fast)
    fail_on(learner, "f0")
    fail_on(learner, "f1")
    assert predictions.types(learner.pool, 10)[0].avoids == ["kind fast"]

    def goes_to():
        narrow_to_a_trial(context := learner.context(task := learner.task("merge", workload=100)))
        learner.start(task, machine := context.options()[0].machine.id)
        return task, machine

    (trial, first), (_, second) = goes_to(), goes_to()
    assert (first, second) == ("f0", "slow")
    learner.finish(trial, 10)
    assert learner.ruled_out("merge") == {}
