import gc
import weakref
from dataclasses import replace

import pytest

from service.core.events import TaskDeferred
from service.policies.rules import EFT, EarliestFinish
from service.scheduling import cycle
from service.scheduling.order import ReadyTask, in_order
from service.scheduling.permit.base import Permit
from service.scheduling.permit.batch import BatchPermit
from service.scheduling.requests import assigning
from service.scheduling.transaction import Transaction
from service.simulation.in_process import simulate
from support.builders import Spy, dag, pool_with, stream


def run(pool, policy=EFT, permit=None, priorities=(), explain=False):
    workflow = pool.workflow("w")
    ready = [
        ReadyTask(workflow, task, dict(priorities).get(task.id, 0.0))
        for task in workflow.tasks
        if not task.placed
    ]
    permit = permit or Permit(pool, 0.0)
    with Transaction(pool) as transaction:
        turns = in_order(ready, pool, policy, permit)
        step = cycle.run_cycle(transaction, policy, turns, permit, explain)
    pool.validate()
    return step


def placements(step):
    return [(each.assignment.task_id, each.assignment.expected_finish) for each in step.placed]


class ShortestFirst(EarliestFinish):
    def sort_key(self, pool, workflow, task, now):
        return task.workload


@pytest.mark.parametrize(
    ("policy", "priorities", "expected"),
    [
        (EFT, {}, [("c", 30), ("b", 50), ("a", 60)]),
        (ShortestFirst(), {}, [("a", 10), ("b", 30), ("c", 60)]),
        (ShortestFirst(), {"b": 1}, [("b", 20), ("a", 30), ("c", 60)]),
    ],
)
def test_priority_and_then_the_policy_set_the_order(policy, priorities, expected):
    step = run(pool_with(dag(a=10, b=20, c=30), m=1), policy, priorities=priorities)
    assert placements(step) == expected


def test_a_task_that_waits_keeps_a_reservation_which_later_tasks_see():
    pool = pool_with(dag(a=8, b=8, c=8, d=8), fast=4, slow=1.1)
    step = run(pool, permit=BatchPermit(pool, 0.0))
    # Behind the reservations of b and c, the fast machine would finish d later than the slow one.
    assert placements(step) == [("a", 2), ("d", 8 / 1.1)]
    assert [(task.id, again) for task, again, *_ in step.deferred] == [("b", 4), ("c", 6)]
    assert pool.forecast.table(0.0).free_at().tolist() == [2, 8 / 1.1]


def test_a_task_that_may_wait_no_longer_goes_first_and_is_placed():
    pool = pool_with(dag(long=30, short=10, other=20), m=1)
    pool.apply(TaskDeferred(0.0, "w", "short", deadline=5.0))
    pool.apply(TaskDeferred(0.0, "w", "other", deadline=5.0))
    step = run(pool, permit=BatchPermit(pool, 5.0))
    assert placements(step) == [("other", 25), ("short", 35)]
    assert [task.id for task, *_ in step.deferred] == ["long"]


def test_the_last_decision_is_applied_only_at_the_commit():
    pool = pool_with(dag(a=1), m=1)
    ready = [ReadyTask(pool.workflow("w"), pool.workflow("w").task("a"))]
    with Transaction(pool) as transaction:
        cycle.run_cycle(transaction, EFT, ready, Permit(pool, 0.0))
        assert (len(transaction.events), pool.assignment_count) == (1, 0)
    assert pool.assignment_count == 1


@pytest.mark.parametrize(("explain", "kept"), [(False, 0), (True, 3)])
def test_a_step_keeps_a_value_for_every_machine_only_to_explain(explain, kept):
    contexts = weakref.WeakSet()
    spy = Spy(EFT, lambda context, _: contexts.add(context))
    step = run(pool_with(dag(a=1, b=2, c=3), m=1), spy, explain=explain)
    assert (len(step.placed), len(contexts)) == (3, kept)


@pytest.mark.parametrize("asking", ["single", "batch", "defer", "inline"])
def test_every_simulated_placement_comes_from_the_cycle(asking, monkeypatch):
    placed = []

    def counting(*arguments):
        step = cycle.run_cycle(*arguments)
        placed.extend(step.placed)
        return step

    monkeypatch.setattr(assigning, "run_cycle", counting)
    scenario = replace(stream(2), asking=asking)
    assert len(simulate(scenario, EFT).placements) == len(placed) == scenario.task_count


def test_a_pool_is_freed_without_the_garbage_collector():
    pool = pool_with(dag(a=1, b=(2, "a"), c=3), m=1)
    run(pool)
    parts = [weakref.ref(each) for each in (pool, pool.workflow("w"), pool.fleet.by_id["m"])]
    gc.disable()
    try:
        del pool
        assert [part() for part in parts] == [None] * 3
    finally:
        gc.enable()
