import random

import pytest

from service.core import events
from service.core.forecast.estimates import FrozenWorkloads
from service.core.specs import Input, TaskSpec
from support.learning_pool import LearningPool

GB = 1e9


def trained(seconds_for, gigabytes=(1, 3, 2, 8, 5, 10, 1.5, 6) * 3, noise=0.0, **fields):
    learner, rng = LearningPool(), random.Random(1)
    for each in gigabytes:
        seconds = seconds_for(each) * rng.lognormvariate(0, noise)
        learner.run("align", seconds, size=each * GB, **fields)
    return learner


def predicted(learner, gigabytes, **fields):
    return learner.seconds("align", size=gigabytes * GB, **fields)["m"]


@pytest.mark.parametrize(
    "seconds_for",
    [lambda gb: 30 * gb, lambda gb: 200 + 30 * gb, lambda gb: 5 * gb**2, lambda _: 40],
)
@pytest.mark.parametrize("gigabytes", [1, 4, 10])
def test_the_dependence_on_size_is_learned_whatever_its_shape(seconds_for, gigabytes):
    found = predicted(trained(seconds_for), gigabytes)
    assert found == pytest.approx(seconds_for(gigabytes), rel=0.2)


@pytest.mark.parametrize("gigabytes", [0.01, 100, 1000])
@pytest.mark.parametrize(("exponent", "noise"), [(1, 0.0), (1, 0.2), (0, 0.0), (0, 0.2)])
def test_a_size_far_outside_those_seen_follows_the_slope(gigabytes, exponent, noise):
    learner = trained(lambda gb: 30 * gb**exponent, noise=noise)
    most = 2.0 if noise else 1.4
    assert 1 / most < predicted(learner, gigabytes) / (30 * gigabytes**exponent) < most


def test_with_one_size_seen_a_larger_one_takes_longer_but_not_for_ever():
    learner = trained(lambda _: 30, [1] * 5)
    assert 100 < predicted(learner, 10) < predicted(learner, 100) <= predicted(learner, 1e6) < 500


def test_a_steep_step_between_close_sizes_is_not_carried_far():
    learner = trained(lambda gb: 10 if gb == 1 else 1500, [1, 1.25] * 10)
    assert predicted(learner, 1) < 30
    assert 750 < predicted(learner, 1.25) < predicted(learner, 1e6) < 1500 * 300


def test_the_default_size_is_the_sum_of_the_inputs():
    learner = trained(lambda gb: 30 * gb)
    inputs = (Input(2 * GB), Input(6 * GB))
    assert learner.seconds("align", inputs=inputs)["m"] == predicted(learner, 8)


def test_a_hint_that_ignores_size_is_corrected_and_a_true_one_is_not():
    assert predicted(trained(lambda gb: 30 * gb, workload=100), 8, workload=100) > 200
    learner = LearningPool()
    for gigabytes in (1, 3, 9, 27) * 5:
        learner.run("align", 30 * gigabytes, size=gigabytes * GB, workload=30 * gigabytes)
    assert predicted(learner, 500, workload=123) == 123


def test_a_size_that_comes_when_the_task_is_ready_counts_at_once():
    learner = trained(lambda gb: 30 * gb)
    workflow = learner.submit(*(TaskSpec(f"t{n}", type="align") for n in range(200)))
    assert 60 < workflow.tasks[0].workload < 200
    learner.pool.apply(events.TaskRevised(learner.pool.now, workflow.id, "t7", size=20 * GB))
    assert workflow.task("t7").workload == pytest.approx(600, rel=0.1)
    assert workflow.paths.frontier[0] == workflow.task("t7").urgency
    learner.pool.validate()


def test_an_entry_task_that_reads_nothing_has_the_size_of_what_follows_it():
    learner = LearningPool()

    def download(gigabytes):
        reader = TaskSpec("read", 1, parents=("get",), size=gigabytes * GB)
        return learner.submit(TaskSpec("get", type="get"), reader).tasks[0]

    for gigabytes in (1, 4, 2, 8) * 3:
        learner.start(task := download(gigabytes))
        learner.finish(task, 50 * gigabytes)
    assert download(6).workload == pytest.approx(300, rel=0.1)


def after_a_parent_of(learner, scale):
    chain = TaskSpec("a", type="trim"), TaskSpec("b", type="align", parents=("a",))
    parent, child = learner.submit(*chain).tasks
    learner.start(parent)
    learner.finish(parent, 10 * scale)
    return child


@pytest.mark.parametrize(("exponent", "low", "high"), [(1, 330, 480), (0, 85, 120)])
def test_a_task_without_a_size_follows_its_parent_as_far_as_its_type_does(exponent, low, high):
    learner, rng = LearningPool(), random.Random(2)
    for _ in range(80):
        learner.start(child := after_a_parent_of(learner, scale := rng.lognormvariate(0, 0.7)))
        learner.finish(child, 100 * scale**exponent)
    assert low < after_a_parent_of(learner, 4).workload < high


def test_a_parent_that_explains_little_of_the_scatter_is_not_followed():
    learner, rng = LearningPool(), random.Random(2)
    for _ in range(200):
        learner.start(child := after_a_parent_of(learner, scale := rng.lognormvariate(0, 0.3)))
        learner.finish(child, 100 * scale**0.3 * rng.lognormvariate(0, 0.4))
    short, long = after_a_parent_of(learner, 0.6), after_a_parent_of(learner, 1.6)
    assert learner.pool.estimates.workload(short) == learner.pool.estimates.workload(long)


def test_frozen_estimates_give_exactly_the_live_ones():
    learner = trained(lambda gb: 30 * gb, noise=0.3)
    for _ in range(5):
        learner.run("hinted", 50, workload=10)
    fields = [("align", None, 7 * GB), ("align", None, None), ("hinted", 3, 1), ("new", None, 1)]
    specs = [
        TaskSpec(str(each), hint, name, size=size) for each in fields for name, hint, size in [each]
    ]
    frozen = FrozenWorkloads(learner.pool.estimates.freeze_workloads())
    tasks = learner.submit(*specs).tasks
    assert [frozen.workload(task) for task in tasks] == [task.workload for task in tasks]


@pytest.mark.parametrize("gigabytes", [16, 100])
def test_tiny_inputs_with_a_fixed_overhead_do_not_flatten_the_slope_of_large_ones(gigabytes):
    learner = trained(lambda gb: 5 + 30 * gb, (1, 2, 4, 8, 1e-6) * 8)
    assert predicted(learner, gigabytes) == pytest.approx(30 * gigabytes, rel=0.3)


@pytest.mark.parametrize("absurd", [0.001, 3.2e7])
def test_an_absurd_first_report_at_a_size_of_its_own_is_dropped(absurd):
    learner = trained(lambda gb: absurd if gb == 100 else 30 * gb, (100, *(1, 2, 4, 8) * 8))
    assert 1500 < predicted(learner, 100) < 6000
