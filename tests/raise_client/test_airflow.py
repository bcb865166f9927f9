"""The executor in a real Airflow, with Celery workers, Redis and the service.

They take minutes, and install Airflow, so they run only when asked for:

    AIRFLOW=1 ./scripts/test -n0 tests/raise_client/test_airflow.py
"""

import os
import signal
import subprocess
from collections import Counter
from functools import partial

import pytest
from airflow_support import QUEUED_TIMEOUT, Airflow, seconds_between

from examples.airflow.cluster import HERE, Worker

pytestmark = pytest.mark.skipif(
    not os.environ.get("AIRFLOW"), reason="these install and run Airflow; set AIRFLOW=1 for them"
)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    subprocess.run([HERE / "install"], check=True)
    with Airflow(tmp_path_factory.mktemp("airflow")) as cluster:
        cluster.start_without_service()
        yield cluster


@pytest.fixture
def airflow(cluster):
    cluster.start_service()
    yield cluster
    cluster.open_all_gates()
    cluster.wait_for(
        lambda: not any(m["queued"] for m in cluster.machines().values()), "free slots"
    )
    assert not cluster.faults()


def test_a_run_finishes_though_the_service_is_down_from_the_start(cluster):
    cluster.kill_service()
    run = cluster.run("needs")
    assert run.wait() == "success"
    assert {run.workers()[name] for name in ("gpu0", "gpu1")} == {"big"}
    assert set(run.starts().values()) == {1}


def test_a_run_is_a_workflow_with_its_edges_types_and_owner(airflow):
    run = airflow.run("shapes")
    assert run.wait() == "success"
    workflow, tasks = run.workflow("finished"), run.tasks()
    assert workflow["owner"] == "vision"
    assert {name for name, task in tasks.items() if task["status"] != "finished"} == {"unchosen"}
    assert tasks["mapped[2]"]["parents"] == ["items"]
    assert tasks["mapped[2]"]["type"] == tasks["mapped[0]"]["type"] == "shapes.mapped"
    assert tasks["group.b[1]"]["parents"] == ["group.a[1]"]
    joined = {"chosen", "unchosen", "mapped[0]", "group.b[0]", "group.b[1]"}
    assert set(tasks["join"]["parents"]) == joined
    assert len(run.workers()) == 9
    for name, worker in run.workers().items():
        assert tasks[name]["assignment_id"]
        assert tasks[name]["machine_id"] == worker


def test_resources_and_queues_choose_the_worker(airflow):
    run = airflow.run("needs", gated=["gpu0", "gpu1"])
    airflow.wait_for(lambda: len(run.starts()) == 4, "all but one to start")
    (waiting,) = {"gpu0", "gpu1"} - run.starts().keys()
    assert run.tasks()[waiting]["resources"] == {"gpu": 1, "memory": 6 * 2**30}
    assert run.tasks()[waiting]["waiting_for"]["reason"] == "resource"
    run.open_gate()
    assert run.wait() == "success"
    workers = run.workers()
    assert [workers[name] for name in ("gpu0", "gpu1", "queued", "moved")] == [
        *("big", "big", "small", "small")
    ]
    assert run.instance("queued")["queue"] == "solo"
    assert run.instance("gpu0")["queue"] == "default"
    assert 'executor_config["raise"] is wrong. resources.memory' in run.warnings()["wrong"]


def test_a_pool_limits_its_tasks(airflow):
    airflow.call("POST", "pools", name="narrow", slots=1)
    run = airflow.run("pooled", gated=["p0", "p1"])
    airflow.wait_for(run.starts, "a start")
    assert {run.instance(name)["state"] for name in ("p0", "p1")} == {"running", "scheduled"}
    run.open_gate()
    assert run.wait() == "success"


def test_a_users_weight_counts_across_dags_and_a_default_total_does_not(airflow):
    blocker = airflow.block_solo_queue()
    # The first task of `long` has a total weight of 3, and the urgent one has 2.
    long, urgent = airflow.run("long"), airflow.run("urgent")
    long.wait_until_held("s0")
    urgent.wait_until_held("only")
    blocker.open_gate()
    assert (long.wait(), urgent.wait()) == ("success", "success")
    order = [each["run"] for each in airflow.records() if each["run"] in (long.id, urgent.id)]
    assert order == [urgent.id, *[long.id] * 3]
    assert airflow.reported("priority", long) == {"s0": 0, "s1": 0, "s2": 0}
    assert airflow.reported("priority", urgent) == {"only": 1}


def test_held_tasks_outlast_the_queued_timeout_and_take_no_parallelism(airflow):
    blocker = airflow.block_solo_queue()
    runs = [airflow.run("one") for _ in range(airflow.parallelism + 1)]
    for run in runs:
        run.wait_until_held("only")
    assert airflow.run("plain").wait() == "success"

    def has_outlasted():
        instance = runs[0].instance("only")
        return seconds_between(instance["scheduled_when"], None) > 1.5 * QUEUED_TIMEOUT

    airflow.wait_for(has_outlasted, "the timeout to pass")
    blocker.open_gate()
    assert {run.wait() for run in runs} == {"success"}
    assert not airflow.call("GET", "eventLogs?event=stuck in queued reschedule")["event_logs"]
    assert {run.instance("only")["try_number"] for run in runs} == {1}


def test_a_retry_is_placed_afresh_on_another_worker(airflow):
    run = airflow.run("flaky")
    assert run.wait() == "success"
    run.workflow("finished")
    assert {each["worker"] for each in run.records()} == {"big", "small"}
    assert run.tasks()["flaky"]["failures"] == 1


def test_a_failed_run_is_not_finished_and_runs_under_a_new_id_once_cleared(airflow):
    run = airflow.run("failing")
    assert run.wait() == "failed"
    failed = run.workflow("cancelled")
    run.open_gate()
    run.clear("broken", "last")
    assert run.wait() == "success"
    assert run.workflow("finished")["id"] != failed["id"]
    assert run.starts() == {"first": 1, "broken": 2, "last": 1}
    assert run.tasks()["last"]["assignment_id"]


def test_a_held_task_and_a_running_one_can_be_cleared_or_marked(airflow):
    blocker = airflow.block_solo_queue()
    cleared, marked = airflow.run("one"), airflow.run("one")
    cleared.wait_until_held("only")
    marked.wait_until_held("only")
    cleared.clear("only")
    airflow.call("PATCH", f"{marked.path}/taskInstances/only", new_state="success")
    blocker.clear("only")
    airflow.wait_for(lambda: cleared.starts() or blocker.starts()["only"] == 2, "the slot to free")
    blocker.open_gate()
    for run in (blocker, cleared, marked):
        assert run.wait() == "success"
        run.workflow("finished")
    assert (blocker.starts(), cleared.starts(), marked.starts()) == ({"only": 2}, {"only": 1}, {})
    assert blocker.tasks()["only"]["failures"] == 0


def test_only_a_poking_sensor_keeps_its_slot_and_no_wait_is_learned(airflow):
    run = airflow.run("waiting")
    airflow.wait_for(lambda: run.starts()["rescheduled"] >= 4, "some pokes")
    airflow.wait_for(lambda: run.instance("deferred")["state"] == "deferred", "the deferral")
    airflow.wait_for(lambda: not airflow.machines()["big"]["queued"], "the slots to free")
    assert run.tasks()["poking"]["machine_id"] == "small"
    run.open_gate()
    assert run.wait() == "success"
    run.workflow("finished")
    reported = airflow.reported("run_time", run)
    assert reported["poking"] == run.instance("poking")["duration"]
    for name in ("deferred", "rescheduled"):
        instance = run.instance(name)
        assert run.tasks()[name]["failures"] == 0
        assert instance["try_number"] == 1
        # Only what came after it was last scheduled counts.
        assert reported[name] <= seconds_between(instance["scheduled_when"], instance["end_date"])


def test_a_callback_passes_straight_through(airflow):
    run = airflow.run("deadline", gated=["only"])
    airflow.wait_for((airflow.folder / "deadline-missed").exists, "the callback")
    run.open_gate()
    assert run.wait() == "success"


def test_an_operators_cancel_stops_the_run_which_can_then_be_cleared(airflow):
    run = airflow.run("wide", gated=["part"])
    airflow.wait_for(lambda: len(run.starts()) == 3, "the workers to fill")
    airflow.service.report([{"type": "workflow_cancelled", "workflow_id": run.workflow()["id"]}])
    assert run.wait() == "failed"
    airflow.wait_for(lambda: not any(m["queued"] for m in airflow.machines().values()), "the stop")
    assert len(run.records()) == 3
    run.open_gate()
    run.clear("part", "last")
    assert run.wait() == "success"
    run.workflow("finished")


@pytest.mark.parametrize("cancel", [{"type": "workflow_cancelled"}, {"type": "task_cancelled"}])
def test_a_cancelled_task_is_not_retried_and_its_teardown_runs(airflow, cancel):
    run = airflow.run("tidy", gated=["only"])
    airflow.wait_for(run.starts, "the start")
    task = {"task_id": "only"} if cancel["type"] == "task_cancelled" else {}
    airflow.service.report([cancel | task | {"workflow_id": run.workflow()["id"]}])
    assert run.wait() == "failed"
    assert run.starts() == {"only": 1, "cleanup": 1}


def test_a_workflow_that_was_cancelled_for_its_new_id_does_not_fail_its_run(airflow):
    run = airflow.run("long", gated=["s0"])
    airflow.wait_for(run.starts, "the start")
    old = run.workflow()["id"]
    airflow.service.submit_workflow(f"{old}~renamed", [{"id": "s0"}])
    cancels = [{"type": "workflow_cancelled", "workflow_id": id} for id in (f"{old}~renamed", old)]
    airflow.service.report(cancels)
    listed = partial(airflow.service.workflows, q=run.prefix, status="running")
    airflow.wait_for(lambda: listed()["workflows"], "another id")
    run.open_gate()
    assert run.wait() == "success"
    assert run.starts() == {"s0": 1, "s1": 1, "s2": 1}


def test_a_wrong_option_is_named_as_the_scheduler_starts(airflow):
    airflow.start_process("wrong", "scheduler", "--skip-serve-logs", AIRFLOW__RAISE__TIMEOUT="soon")
    assert airflow.processes["wrong"].wait(120) != 0
    del airflow.processes["wrong"]
    assert "[raise] section of Airflow's configuration is wrong. timeout" in airflow.log("wrong")


def test_the_service_is_killed_in_mid_run_and_takes_over_again(airflow):
    run = airflow.run("wide", gated=["part"])
    airflow.wait_for(lambda: len(run.starts()) == 3, "the workers to fill")
    airflow.kill_service()
    run.open_gate()
    assert run.wait() == "success"
    assert sorted(run.starts().values()) == [1] * 6
    later = airflow.run("long", gated=["s0"])
    airflow.wait_for(later.starts, "Celery to place a task")
    airflow.start_service()
    run.workflow("finished")
    airflow.wait_for(lambda: later.tasks()["s0"]["machine_id"] == "small", "its worker to be found")
    later.open_gate()
    assert later.wait() == "success"
    assert later.tasks()["s2"]["assignment_id"]
    assert set(later.starts().values()) == {1}


def test_the_scheduler_is_killed_and_its_successor_takes_up_everything(airflow):
    deferred = airflow.run("deferred")
    airflow.wait_for(lambda: deferred.instance("deferred")["state"] == "deferred", "the deferral")
    wide = airflow.run("wide", gated=["part"])
    airflow.wait_for(lambda: len(wide.starts()) == 3, "the workers to fill")
    ids, busy = [run.workflow()["id"] for run in (deferred, wide)], wide.workers()
    airflow.kill("scheduler")
    airflow.start_scheduler()
    airflow.wait_for_log("scheduler", "Queueing tasks through the pool")
    probe = airflow.run("one")
    probe.wait_until_held("only")
    assert {name: wide.tasks()[name]["machine_id"] for name in busy} == busy
    airflow.open_all_gates()
    assert {run.wait() for run in (deferred, wide, probe)} == {"success"}
    assert [run.workflow("finished")["id"] for run in (deferred, wide)] == ids
    assert Counter((each["task"], each["try"]) for each in wide.records()) == {
        (name, 1): 1 for name in wide.tasks()
    }


def test_a_second_scheduler_stands_by_until_the_first_stops(airflow):
    airflow.start_scheduler("second")
    airflow.wait_for_log("second", "Standing by")
    run = airflow.run("wide", gated=["part"])
    airflow.wait_for(lambda: len(run.starts()) == 3, "the workers to fill")
    assert "Trying to enqueue" not in airflow.log("second")
    airflow.stop("scheduler")
    airflow.wait_for_log("second", "Queueing tasks through the pool")
    run.open_gate()
    assert run.wait() == "success"
    run.workflow("finished")
    assert sorted(run.starts().values()) == [1] * 6


def test_workers_come_and_go(airflow):
    run = airflow.run("late")
    airflow.wait_for(lambda: "labelled" in run.warnings(), "the warning")
    assert "no worker" in run.warnings()["labelled"]
    assert not run.starts()
    airflow.start_worker(Worker("new1", queues="default,late"))
    assert run.wait() == "success"
    assert run.workers() == {"labelled": "new1", "unserved": "new1"}
    airflow.wait_for(lambda: not airflow.machines()["new1"]["queued"], "the worker to be idle")

    # A task goes to the queue of a worker that is dead, and not yet missed.
    airflow.processes["new1"].send_signal(signal.SIGSTOP)
    roaming = airflow.run("roaming")
    airflow.wait_for(lambda: roaming.tasks()["roam"]["machine_id"] == "new1", "the assignment")
    airflow.kill("new1")
    airflow.wait_for(lambda: "new1" not in airflow.machines(), "the loss")
    airflow.start_worker(Worker("new2"))
    assert roaming.wait() == "success"
    assert roaming.records() == [{"run": roaming.id, "task": "roam", "try": 1, "worker": "new2"}]
    airflow.kill("new2")


def test_a_fault_in_the_executor_leaves_the_held_tasks_to_celery(cluster):
    cluster.start_service()
    blocker = cluster.block_solo_queue()
    run = cluster.run("long")
    run.wait_until_held("s0")
    (cluster.folder / "fault").touch()
    cluster.wait_for(cluster.faults, "the fault")
    blocker.open_gate()
    assert (blocker.wait(), run.wait()) == ("success", "success")
    assert set(run.starts().values()) == {1}
    probe = cluster.run("one", gated=["only"])
    cluster.wait_for(lambda: probe.tasks()["only"]["machine_id"], "a new session")
    probe.open_gate()
    assert probe.wait() == "success"
