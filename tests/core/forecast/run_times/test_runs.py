import random

import pytest

from service.core.specs import MachineSpec, TaskSpec
from support.learning_pool import LearningPool


def started(learner, count, running, **fields):
    tasks = learner.submit(*(TaskSpec(f"t{n}", type="map", **fields) for n in range(count))).tasks
    for task in tasks[:running]:
        learner.start(task)
    return tasks


def after_runs_of(*seconds, **fields):
    learner = LearningPool()
    for each in seconds:
        learner.run_side_by_side("map", [each * (0.95 + 0.02 * n) for n in range(6)], **fields)
    return learner


@pytest.mark.parametrize("seconds", [10, 1000])
@pytest.mark.parametrize("history", [[100] * 6, [30, 300, 100, 20, 500, 100]])
@pytest.mark.parametrize("hint", [None, 100])
def test_finished_tasks_tell_of_their_siblings_and_not_of_other_workflows(seconds, history, hint):
    learner = after_runs_of(*history, workload=hint)
    usual = learner.seconds("map", workload=hint)["m"]
    tasks = started(learner, 20, 4, workload=hint)
    for task in tasks[:4]:
        learner.finish(task, seconds)
    assert tasks[-1].workload == pytest.approx(seconds, rel=0.3)
    if hint is None:
        assert usual / 3 < learner.seconds("map")["m"] < usual * 3


def test_a_short_task_that_finishes_first_does_not_make_its_running_siblings_short():
    learner = after_runs_of(30, 300, 100, 20, 500, 100)
    tasks = started(learner, 20, 10)
    learner.finish(tasks[0], 5)
    learner.run("other", 200)
    assert tasks[-1].workload > 150


@pytest.mark.parametrize("history", [[], [100] * 6])
def test_tasks_that_run_on_raise_the_estimate_though_none_has_finished(history):
    learner = after_runs_of(*history)
    tasks = started(learner, 20, 8)
    learner.run("other", 5000)
    assert 5000 <= tasks[-1].workload < 20_000


@pytest.mark.parametrize("hint", [None, 100])
def test_one_task_that_hangs_does_not_make_its_siblings_endless(hint):
    learner = after_runs_of(*[100] * 6, workload=hint)
    tasks = started(learner, 20, 4, workload=hint)
    for task in tasks[:3]:
        learner.finish(task, 100)
    learner.run("other", 3e7)
    assert tasks[-1].workload < 150


def test_true_hints_stand_while_their_tasks_run():
    learner = LearningPool()
    specs = [TaskSpec(f"t{n}", 10.0 * (n + 1), "map") for n in range(30)]
    tasks = learner.submit(*specs).tasks
    for task in tasks:
        learner.start(task)
    for task in tasks:
        learner.finish(task, task.spec.workload)
        assert [each.workload for each in tasks] == [each.workload for each in specs]


@pytest.mark.parametrize("absurd", [1e-9, 3.2e7])
@pytest.mark.parametrize("before", [0, 1, 2, 30])
@pytest.mark.parametrize("fields", [{}, {"size": 1e9}, {"workload": 100}])
@pytest.mark.parametrize("speed", [1, None])
def test_one_absurd_report_does_no_lasting_harm(absurd, before, fields, speed):
    learner = LearningPool(*(MachineSpec(name, speed, kind="k") for name in "abm"))
    for number in range(before + 90):
        learner.run("map", absurd if number == before else 100, "abm"[number % 3], **fields)
    assert learner.seconds("map", **fields) == pytest.approx(dict.fromkeys("abm", 100), rel=0.15)
    assert learner.pool.estimates.cautious_workload(task := learner.task("map", **fields)) < (
        3 * task.workload
    )


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.lognormvariate(4, 0.8),
        lambda rng: rng.uniform(1, 200),
        lambda rng: 50 * rng.paretovariate(2.5),
    ],
    ids=["log-normal", "uniform", "long-tailed"],
)
def test_the_mean_and_the_90th_percentile_hold_whatever_the_distribution(draw):
    learner, rng, seen = LearningPool(), random.Random(3), []
    for _ in range(150):
        learner.run_side_by_side("map", run_times := [draw(rng) for _ in range(8)])
        seen += run_times
    accuracy = learner.pool.estimates.accuracy
    assert 0.07 < accuracy.outran / accuracy.count < 0.13
    assert learner.seconds("map")["m"] == pytest.approx(sum(seen) / len(seen), rel=0.25)
    assert learner.pool.fleet.by_id["m"].speed == 1


@pytest.mark.parametrize("history", [[], [100] * 6])
def test_late_reports_do_not_disturb_true_hints(history):
    learner = after_runs_of(*history, workload=100)
    tasks = started(learner, 20, 8, workload=100)
    learner.run("other", 5000)
    assert tasks[-1].workload == 100
