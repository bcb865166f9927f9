"""Cursors, several engines on one pool, cancels, and calls that are refused."""

import pytest

from service.core import commands
from service.core.commands import Submission
from service.core.dag import Dag
from service.core.errors import SchedulerError
from service.core.reports import Report
from service.core.specs import TaskSpec
from service.scheduling.requests import reporting, syncing
from service.scheduling.requests.asks import Ask
from service.scheduling.requests.calls import Addition, Call
from service.scheduling.requests.dispatching import dispatch
from service.scheduling.requests.task_states import TaskState
from support.dispatching import Site, machine, placed, task


def operate(site, *report, **fields):
    with site.transaction() as transaction:
        return reporting.apply_reports(transaction, [Report(*report, **fields)], 0.0)


def sync(site, engine, **workflows):
    listed = [syncing.WorkflowState(name, tasks) for name, tasks in workflows.items()]
    with site.transaction() as transaction:
        state = syncing.EngineState(None, listed, engine=engine)
        ready = syncing.sync(transaction, state, None, site.now)
    site.pool.validate()
    return [each.key for each in ready]


def test_an_assignment_is_listed_until_the_cursor_passes_it_or_its_task_starts():
    site = Site(machine("m", 2))
    first = site.submit("w", [task("a", 2), task("b", 1)])
    again = site.call(after=0)
    assert [e.assignment for e in again.assignments] == [e.assignment for e in first.assignments]
    assert (placed(site.call(after=1)), placed(site.call(after=2))) == ({"b": "m"}, {})
    started = [Report("task_started", None, "w", "a")]
    assert placed(site.call(after=None, events=started)) == {"b": "m"}


def test_a_call_that_is_sent_again_writes_nothing():
    site = Site(machine("m"))
    site.submit("w", [task("a", 2), task("b", 1)])
    site.cursors.clear()
    assert placed(site.submit("w", [task("a", 2), task("b", 1)])) == {"a": "m"}
    assert site.events == []


def test_a_lost_machines_tasks_are_listed_to_their_own_engine_until_it_offers_them():
    site = Site(machine("m", 2))
    site.submit("w", [task("a", 5)], "one")
    site.submit("v", [task("b", 5)], "two")
    lost = site.call("one", 1, events=[Report("machine_lost", machine_id="m")])
    assert lost.place_again == [("w", "a")]
    assert site.call("two").place_again == site.call("two", after=0).place_again == [("v", "b")]
    assert site.call("two", after=0, ready=[Ask("v", "b")]).place_again == []


def test_a_reset_takes_a_task_out_of_the_line():
    site = Site(machine("m"))
    site.submit("w", [task("a", 2), task("b", 1)])
    site.call(events=[Report("task_reset", None, "w", "b")])
    assert placed(site.finish("w", "a", time=2)) == {}
    assert placed(site.call(ready=[Ask("w", "b")])) == {"b": "m"}


def contended():
    """The slot comes free at 10 s, and the task of engine "two" is first in line."""
    site = Site(machine("m"))
    site.submit("w", [task("a", 10), task("b", 5)], "one")
    site.submit("v", [task("c", 5)], "two", priority=1)
    answer = site.finish("w", "a", engine="one", time=10)
    assert (placed(answer), 10 < answer.ask_again_by <= 30) == ({}, True)
    return site


def test_room_is_kept_for_the_engine_whose_turn_it_is():
    site = contended()
    assert site.waiting_for("v", "c").reason == "engine"
    assert placed(site.call("two", 29)) == {"c": "m"}


def test_a_silent_engine_loses_its_turn_until_it_calls_again():
    site = contended()
    assert placed(site.call("one", 30)) == {"b": "m"}
    assert "'two' is silent" in site.waiting_for("v", "c").detail
    site.submit("x", [task("d", 1)], "one")
    site.call("two", 34)
    assert placed(site.finish("w", "b", engine="one", time=35)) == {}
    assert placed(site.call("two")) == {"c": "m"}


def test_a_task_that_waits_for_a_silent_engines_room_names_the_workflow():
    site = Site(machine("m"), machine("n"))
    site.submit("live", [task("a", 10)], "two")
    site.submit("gone", [task("a", 10)], "one")
    site.submit("w", [task("b", 5)], "two")
    assert "gone" not in site.waiting_for("w", "b").detail
    site.call("two", 30)
    detail = site.waiting_for("w", "b").detail
    assert "'gone' holds room on 'n', and its engine 'one' is silent" in detail


@pytest.mark.parametrize("types", ["x", "xx", "xyz", [None] * 3])
def test_retries_wait_an_hour_for_another_machine_and_then_one_goes_back(types):
    site = Site(machine("m"), machine("n", 3))
    site.submit("sensor", [TaskSpec("s", 1e6, candidates=("m",))])
    tasks = [task(f"t{n}", 10, type=each) for n, each in enumerate(types)]
    site.submit("w", tasks)
    failures = [Report("task_failed", None, "w", each.id) for each in tasks]
    answer = site.call(time=5, events=failures, ready=[Ask("w", each.id) for each in tasks])
    assert (placed(answer), answer.ask_again_by) == ({}, 3605)
    assert site.waiting_for("w", "t0").detail == "it has failed on 'n', and waits for 'm'"
    assert placed(site.call(time=3604)) == {}
    assert [*placed(site.call(time=3605)).values()] == ["n"]


def test_an_engine_whose_call_is_open_is_not_silent():
    site = contended()
    with site.presence.waiting("two"):
        assert placed(site.call("one", 500)) == {}


def cancelled():
    site = Site(machine("m"))
    site.submit("w", [task("a", 10), task("b", 5), task("c", 1, parents=("a",))], open=True)
    site.submit("v", [task("next", 99)])
    operate(site, "workflow_cancelled", None, "w")
    return site


def test_an_operators_cancel_keeps_the_room_until_the_engine_has_stopped_the_task():
    site = cancelled()
    assert operate(site, "workflow_cancelled", None, "w").ignored == ["repeat"]
    answer = site.call()
    assert (answer.cancel, placed(answer)) == ([("w", "a"), ("w", "b")], {})
    assert site.call().cancel == []
    assert site.call(after=None).cancel == [("w", "a")]
    answer = site.call(after=None, events=[Report("task_cancelled", None, "w", "a")])
    assert (answer.cancel, placed(answer)) == ([], {"next": "m"})


def test_an_engine_that_has_not_heard_of_a_cancel_is_told_and_not_refused():
    site = cancelled()
    answer = site.call(
        tasks=[Addition("w", [task("d")])],
        events=[Report("task_finished", None, "w", "a"), Report("task_failed", None, "w", "d")],
        ready=[Ask("w", "c"), Ask("w", "d"), Ask("w", "e", task("e"))],
    )
    assert ({*answer.cancel}, placed(answer)) == ({("w", n) for n in "bcde"}, {"next": "m"})


def test_a_sync_does_not_lift_an_operators_cancel():
    site = cancelled()
    running = TaskState(task("a", 10), "running", "m")
    waiting = [TaskState(task("b", 5)), TaskState(task("c", 1, parents=("a",)))]
    assert sync(site, "", w=[running, *waiting], v=[TaskState(task("next", 99))]) == [("v", "next")]
    answer = site.call()
    assert (answer.cancel, placed(answer)) == ([("w", "a"), ("w", "b")], {})


def test_an_engines_own_cancel_frees_the_room_and_is_not_listed():
    site = Site(machine("m"))
    site.submit("w", [task("a", 10)])
    site.submit("v", [task("next", 99)])
    answer = site.call(events=[Report("workflow_cancelled", None, "w")])
    assert (answer.cancel, placed(answer)) == ([], {"next": "m"})


def test_a_sync_by_one_engine_leaves_the_others_work():
    site = Site(machine("m", 2))
    site.submit("w", [task("a", 5)], "one")
    site.submit("v", [task("b", 5), task("c", 1, 2)], "two")
    assert sync(site, "one") == []
    assert [site.pool.workflow(name).status for name in "wv"] == ["cancelled", "running"]


def test_work_that_waits_is_abandoned_only_if_its_engine_is_silent():
    site = Site(machine("m"), abandon_after=100)
    site.submit("w", [task("a")], "alive")
    site.submit("v", [task("b")], "alive")
    site.submit("gone", [task("c")], "dead")
    for time in range(20, 300, 20):
        site.call("alive", time)
        for event in commands.end_abandoned(site.pool, time, 100):
            site.pool.apply(event)
    assert list(site.pool.running) == ["w", "v"]
    assert site.call("dead").place_again == [("gone", "c")]


def test_a_silent_engines_running_task_keeps_its_room_for_good():
    site = Site(machine("m"), abandon_after=100)
    site.submit("w", [task("a")], "silent")
    assert commands.end_abandoned(site.pool, 1e6, 100) == []


NEW = Submission("new", Dag([task("x", 1)]), open=True)


@pytest.mark.parametrize(
    ("code", "parts"),
    [
        ("unknown_cursor", {"after": 99}),
        ("clock_conflict", {"clock": "wall"}),
        ("duplicate_workflow", {"workflows": [NEW, NEW]}),
        ("workflow_of_another_engine", {"ready": [Ask("theirs", "a")]}),
        ("workflow_of_another_engine", {"tasks": [Addition("theirs", [task("y")])]}),
        ("task_conflict", {"tasks": [Addition("new", [task("x", 2)])]}),
        ("unknown_parent", {"tasks": [Addition("new", [task("y", parents=("z",))])]}),
        ("unknown_machine", {"events": [Report("machine_lost", machine_id="nowhere")]}),
        ("unknown_task", {"events": [Report("task_finished", None, "new", "y")]}),
        ("invalid_resource", {"events": [Report("task_queued", 0, "new", "x", gpus=(0,))]}),
        ("unknown_task", {"ready": [Ask("new", "y")]}),
        ("unknown_workflow", {"ready": [Ask("other", "y")]}),
        (
            "workflow_closed",
            {
                "events": [Report("workflow_closed", 0, "new")],
                "ready": [Ask("new", "y", task("y"))],
            },
        ),
    ],
)
def test_a_call_is_refused_before_any_of_it_is_applied(code, parts):
    site = Site(machine("m"))
    site.submit("theirs", [task("a", 1)], "other", open=True)
    transaction = site.transaction()
    call = Call(**{"machines": [machine("added")], "workflows": [NEW], **parts})
    with pytest.raises(SchedulerError) as refusal:
        dispatch(transaction, site.policy, call, 0.0)
    assert (refusal.value.code, transaction.events) == (code, [])


def test_each_part_of_a_call_can_name_what_an_earlier_part_has_made():
    site = Site()
    answer = site.call(
        machines=[machine("m", 2)],
        workflows=[NEW],
        tasks=[Addition("new", [task("y", 1, parents=("x",))])],
        events=[Report("task_finished", None, "new", "x", machine_id="m")],
        ready=[Ask("new", "y"), Ask("new", "z", task("z", 1, parents=("x",)))],
    )
    assert placed(answer) == {"y": "m", "z": "m"}
