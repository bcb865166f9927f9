import pytest

from service.core.dag import Dag
from service.core.events import MachinesDeclared, TaskFinished, WorkflowSubmitted
from service.core.forecast.table import MAX_SPEED_BANDS
from service.core.pool import Pool
from service.core.specs import MachineSpec, TaskSpec
from support.builders import dag, finish, machines, place, pool_with


@pytest.fixture
def queue_of_three():
    pool = pool_with(dag(a=10, b=20, c=30), m=2)
    return pool, [place(pool, task, "m") for task in "abc"]


def times(pool, *tasks):
    timeline = pool.forecast.timeline(pool.fleet.by_id["m"], pool.now)
    places = [timeline.places[task] for task in tasks]
    return [(timeline.starts[place], timeline.finishes[place]) for place in places]


def test_tasks_queue_first_in_first_out(queue_of_three):
    pool, tasks = queue_of_three
    assert times(pool, *tasks) == [(0, 5), (5, 15), (15, 30)]
    assert pool.forecast.table(0).free_at().tolist() == [30]


@pytest.mark.parametrize("reported", [1, 9])
def test_an_early_or_late_finish_moves_the_queue(queue_of_three, reported):
    pool, (_, b, c) = queue_of_three
    finish(pool, "a", reported)
    assert times(pool, b, c) == [(reported, reported + 10), (reported + 10, reported + 25)]
    assert pool.projected_finish(pool.workflow("w"), reported) == reported + 25


def test_a_finish_out_of_turn_closes_the_gap(queue_of_three):
    pool, (a, _, c) = queue_of_three
    finish(pool, "b", 3)
    assert pool.fleet.by_id["m"].queue == [a, c]
    assert times(pool, a, c) == [(0, 5), (5, 20)]


def test_a_new_speed_retimes_the_queue_but_not_what_was_answered(queue_of_three):
    pool, tasks = queue_of_three
    pool.apply(MachinesDeclared("virtual", machines(m=10)))
    assert times(pool, *tasks) == [(0, 1), (1, 3), (3, 6)]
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
    assert pool.projected_finish(workflow, 0) == 4
    place(pool, "a", "slow")
    assert pool.projected_finish(workflow, 0) == 8 + 2


def test_the_oldest_finished_workflows_are_forgotten():
    pool = Pool(finished_tasks_kept=2)
    for name in "xyz":
        pool.apply(WorkflowSubmitted(0, name, dag(a=1)))
        pool.apply(TaskFinished(1, name, "a"))
    assert list(pool.finished) == ["y", "z"]
    assert pool.finished_count == 3


def test_many_speeds_fall_into_few_bands():
    pool = pool_with(dag(a=1), **{f"m{i}": i + 1 for i in range(100)})
    table = pool.forecast.table(0)
    speeds = [table.speeds[table.bands == band].tolist() for band in sorted({*table.bands})]
    assert len(speeds) == MAX_SPEED_BANDS
    assert [speed for band in reversed(speeds) for speed in band] == list(range(1, 101))


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_the_order_of_reports_does_not_change_the_queue(queue_of_three, order):
    pool, (_, _, c) = queue_of_three
    for task in order:
        finish(pool, task, {"a": 5, "b": 50}[task])
    assert times(pool, c) == [(50, 65)]


def test_slots_are_booked_in_turn():
    pool = Pool()
    pool.apply(MachinesDeclared("virtual", (MachineSpec("m", 1, slots=3),)))
    sizes = {"a": (10, 1), "b": (20, 1), "c": (5, 2), "d": (1, 1)}
    pool.apply(
        WorkflowSubmitted(0, "w", Dag(TaskSpec(t, w, slots=s) for t, (w, s) in sizes.items()))
    )
    # d would fit at once, but its turn comes after c's.
    assert times(pool, *(place(pool, task, "m") for task in sizes)) == [
        (0, 10),
        (0, 20),
        (10, 15),
        (15, 16),
    ]


def test_one_outlier_does_not_set_the_pools_scale():
    pool = pool_with(dag(a=1e12), m=1)
    for name in "xyz":
        pool.apply(WorkflowSubmitted(0, name, dag(a=10)))
    assert pool.typical_span == 10


@pytest.mark.parametrize(
    "damage",
    [
        lambda pool, task: setattr(pool.fleet.by_id["m"], "busy_slots", 0),
        lambda pool, task: pool.fleet.by_id["m"].waiting.pop(task),
        lambda pool, task: setattr(task, "placed", False),
        lambda pool, task: setattr(task, "unfinished_parents", 1),
        lambda pool, task: setattr(pool, "unfinished_tasks", 0),
        lambda pool, task: setattr(pool, "unplaced_work", 5.0),
        lambda pool, task: pool.workflow("w").paths.frontier.append(task.urgency),
        # These change a fact without `apply`, and so leave the forecast stale.
        lambda pool, task: setattr(task, "transfer_seconds", 1.0),
        lambda pool, task: setattr(task, "path_after", 1.0),
        lambda pool, task: setattr(pool.fleet.by_id["m"], "speed", 3.0),
    ],
)
def test_validate_finds_a_broken_invariant(queue_of_three, damage):
    pool, tasks = queue_of_three
    pool.validate()
    damage(pool, tasks[-1])
    with pytest.raises(AssertionError):
        pool.validate()
