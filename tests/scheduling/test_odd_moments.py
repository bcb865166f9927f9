"""Calls and reports that come at moments when they are easy to misread."""

import pytest

from service.core import archive
from service.core.commands import Submission
from service.core.dag import Dag
from service.core.reports import Report
from service.scheduling.requests import reporting, syncing
from service.scheduling.requests.asks import Ask
from service.scheduling.requests.task_states import TaskState
from service.storage.formats.snapshots import empty_pool
from support.dispatching import GIB, Site, machine, placed, task


def ids(answer):
    return [each.assignment.assignment_id for each in answer.assignments]


def operate(site, *reports):
    with site.transaction() as transaction:
        reporting.apply_reports(transaction, reports, 0.0)


def sync(site, *states):
    with site.transaction() as transaction:
        state = syncing.EngineState(None, [syncing.WorkflowState("w", states)], engine="e")
        syncing.sync(transaction, state, None, site.now)


def test_an_idle_machine_has_all_of_its_memory_after_odd_amounts():
    site = Site(machine("m", 8, memory=512 * GIB))
    amounts = {"a": 77.3 * GIB, "b": 157.4 * GIB, "c": 189.9 * GIB}
    site.submit("w", [task(name, 1, memory=amount) for name, amount in amounts.items()])
    site.finish("w", *amounts, time=1)
    assert site.pool.fleet.by_id["m"].free_resources == {"memory": 512 * GIB}
    assert placed(site.submit("v", [task("all", 1, memory=512 * GIB)])) == {"all": "m"}


@pytest.mark.parametrize("time", [0.0, None])
def test_attempts_that_fail_within_one_tick_are_told_apart_by_the_cursor(time):
    site = Site(machine("m"))
    cursor = site.submit("w", [task("a", 1)]).cursor
    attempt = [Report(f"task_{kind}", time, "w", "a", None, "m") for kind in ("started", "failed")]
    for expected in ("a2", "a3"):
        for _ in range(2):
            answer = site.call(after=cursor, events=attempt, ready=[Ask("w", "a")])
            assert ids(answer) == [expected]
        cursor = answer.cursor
    assert site.pool.workflow("w").task("a").failed_on == ("m", "m")


def test_an_undated_failure_that_is_sent_again_later_does_not_fail_the_next_attempt():
    site = Site(machine("m"), machine("n"))
    cursor = site.submit("w", [task("a", 1)]).cursor
    failure = {"events": [Report("task_failed", None, "w", "a")], "ready": [Ask("w", "a")]}
    for time in (1, 2, 3):
        assert ids(site.call(time=time, after=cursor, **failure)) == ["a2"]
    assert site.pool.workflow("w").task("a").failed_on == ("m",)
    assert ids(site.call(time=4, **failure)) == ["a3"]


def test_a_withdrawn_task_that_starts_after_all_has_the_gpu_that_it_was_told():
    site = Site(machine("m", 4, gpu=2))
    site.submit("w", [task("a", 2, gpu=1), task("b", 1, gpu=1)])
    operate(site, Report("machine_restarted", 1, machine_id="m"))
    site.call(time=2, events=[Report("task_started", 2, "w", "b", "a2")])
    [again] = site.call(ready=[Ask("w", "a")]).assignments
    assert again.assignment.gpus == (0,)


def test_a_sync_does_not_lift_the_cancel_of_a_task_that_is_not_ready_yet():
    site, tasks = Site(machine("m")), [task("a", 1), task("b", 1, parents=("a",))]
    site.submit("w", tasks, "e")
    operate(site, Report("task_cancelled", None, "w", "b"))
    sync(site, TaskState(tasks[0], "running", "m"), TaskState(tasks[1]))
    assert site.call("e", ready=[Ask("w", "b")]).cancel == [("w", "b")]


def test_a_sync_that_is_sent_again_leaves_a_cancelled_task_cancelled():
    site, spec = Site(machine("m")), task("a", 1)
    site.submit("w", [spec], "e")
    operate(site, Report("task_cancelled", None, "w", "a"))
    for _ in range(2):
        sync(site, TaskState(spec, "finished"))
        assert site.pool.workflow("w").task("a").status == "cancelled"


def test_a_workflow_that_was_packed_since_the_last_cycle_joins_the_line_again(monkeypatch):
    monkeypatch.setattr(archive, "_UNPACKED_TASKS", 40)
    site, names = Site(validates=False), [f"t{n}" for n in range(30)]
    site.pool = empty_pool()
    site.call(clock="virtual", machines=[machine("m", 32)])
    site.submit("w", [task(name, 1) for name in names])
    site.finish("w", *names, time=1)
    site.call(workflows=[Submission("v", Dag(task(name, 1) for name in names))])
    site.call(events=[Report("workflow_cancelled", None, "v")])
    resets = [Report("task_reset", 2, "w", name) for name in names]
    answer = site.call(time=2, events=resets, ready=[Ask("w", name) for name in names])
    assert len(answer.assignments) == 30


def test_machines_that_are_declared_again_unchanged_are_not_matched_to_the_line_again():
    site, asked = Site(machine("m", memory=GIB), validates=False), []
    site.submit("w", [task(f"t{n}", 1, memory=n + 1) for n in range(3)])
    site.call("another", time=1, machines=[machine("m", memory=GIB)])
    assert site.pool.line.groups(asked.append)
    assert not asked
