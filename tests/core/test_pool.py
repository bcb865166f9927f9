import pytest

from service.core.dag import Dag
from service.core.events import MachinesDeclared, TaskFinished, WorkflowSubmitted
from service.core.fleet import MAX_SPEED_BANDS
from service.core.pool import Pool
from service.core.specs import MachineSpec, TaskSpec
from support.builders import dag, finish, machines, place, pool_with


@pytest.fixture
def queue_of_three():
    pool = pool_with(dag(a=10, b=20, c=30), m=2)
    return pool, [place(pool, task, "m") for task in "abc"]


def times(*tasks):
    return [(task.start, task.finish) for task in tasks]


def test_tasks_queue_first_in_first_out(queue_of_three):
    pool, tasks = queue_of_three
    assert times(*tasks) == [(0, 5), (5, 15), (15, 30)]
    assert pool.fleet.by_id["m"].plan.free_at == [30]


@pytest.mark.parametrize("reported", [1, 9])
def test_an_early_or_late_finish_moves_the_queue(queue_of_three, reported):
    pool, (_, b, c) = queue_of_three
    finish(pool, "a", reported)
    assert times(b, c) == [(reported, reported + 10), (reported + 10, reported + 25)]
    assert pool.workflow("w").projected_finish(reported, 2) == reported + 25


def test_a_finish_out_of_turn_closes_the_gap(queue_of_three):
    pool, (a, _, c) = queue_of_three
    finish(pool, "b", 3)
    assert pool.fleet.by_id["m"].queue == [a, c]
    assert times(a, c) == [(0, 5), (5, 20)]


def test_a_new_speed_retimes_the_queue_but_not_what_was_answered(queue_of_three):
    pool, tasks = queue_of_three
    pool.apply(MachinesDeclared("virtual", machines(m=10)))
    assert times(*tasks) == [(0, 1), (1, 3), (3, 6)]
    assert tasks[2].assignment.expected_finish == 30


def test_flowtime_ends_at_the_latest_finish_whatever_the_order_of_reports(queue_of_three):
    pool, _ = queue_of_three
    assert finish(pool, "c", 40) is None
    assert finish(pool, "a", 5) is None
    assert finish(pool, "b", 15).flowtime == 40
    assert (pool.now, pool.total_flowtime, pool.total_lower_bound) == (40, 40, 15)


def test_the_projection_counts_placed_tasks_as_placed_and_others_at_the_fastest_speed():
    pool = pool_with(dag(a=8, b=(8, "a"), c=4), slow=1, fast=4)
    workflow = pool.workflow("w")
    assert workflow.projected_finish(0, 4) == 4
    place(pool, "a", "slow")
    assert workflow.projected_finish(0, 4) == 8 + 2


def test_the_oldest_finished_workflows_are_forgotten():
    pool = Pool(finished_tasks_kept=2)
    for name in "xyz":
        pool.apply(WorkflowSubmitted(0, name, dag(a=1)))
        pool.apply(TaskFinished(1, name, "a"))
    assert list(pool.finished) == ["y", "z"]
    assert pool.finished_count == 3


def test_many_speeds_fall_into_few_bands():
    pool = pool_with(dag(a=1), **{f"m{i}": i + 1 for i in range(100)})
    speeds = [[machine.speed for machine in band] for band in pool.fleet.bands]
    assert len(speeds) == MAX_SPEED_BANDS
    assert [speed for band in reversed(speeds) for speed in band] == list(range(1, 101))


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_the_order_of_reports_does_not_change_the_queue(queue_of_three, order):
    pool, (_, _, c) = queue_of_three
    for task in order:
        finish(pool, task, {"a": 5, "b": 50}[task])
    assert times(c) == [(50, 65)]


def test_slots_are_booked_in_turn():
    pool = Pool()
    pool.apply(MachinesDeclared("virtual", (MachineSpec("m", 1, slots=3),)))
    sizes = {"a": (10, 1), "b": (20, 1), "c": (5, 2), "d": (1, 1)}
    pool.apply(
        WorkflowSubmitted(0, "w", Dag(TaskSpec(t, w, slots=s) for t, (w, s) in sizes.items()))
    )
    # d would fit at once, but its turn comes after c's.
    assert times(*(place(pool, task, "m") for task in sizes)) == [
        (0, 10),
        (0, 20),
        (10, 15),
        (15, 16),
    ]


def test_one_freak_workflow_does_not_set_the_pools_scale():
    pool = pool_with(dag(a=1e12), m=1)
    for name in "xyz":
        pool.apply(WorkflowSubmitted(0, name, dag(a=10)))
    assert pool.typical_span == 10
