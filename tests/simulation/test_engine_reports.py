"""Thirteen cases from the issue trackers of real engines, in the simulator and through the API."""

import random
from collections import Counter
from contextlib import closing
from dataclasses import replace
from itertools import count

import pytest

from service.core.dag import Dag
from service.core.errors import InvalidInputError
from service.core.specs import Input, MachineSpec, TaskSpec
from service.models.loading import Model
from service.simulation import engine
from service.simulation.in_process import simulate
from service.simulation.scenario import (
    Arrival,
    Cancellation,
    Join,
    LostResult,
    MachineIncident,
    Outage,
    Scenario,
    SpeedChange,
)
from simulator_client.files.machines import paper_machines
from simulator_client.replay.http_scheduler import HttpScheduler
from simulator_client.replay.pool_client import PoolClient
from simulator_client.workloads import distortions
from support.builders import dag, machines, stream
from support.clusters import assert_sound, eventful
from support.processes import Server

POOLS = count()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("service"), ["--learner", "off"])
    yield server
    server.kill()


@pytest.fixture
def run(server):
    """Runs a scenario both ways. They must agree, and leave nothing behind in the service."""

    def run(scenario):
        outcome = simulate(scenario, Model.load().ensemble())
        with closing(PoolClient(server.url, f"case-{next(POOLS)}")) as client:
            assert engine.run(scenario, HttpScheduler(client)) == outcome
            run.status = client.call("/status")
        assert run.status["workflows"]["running"] == 0
        assert [m["queued"] for m in run.status["machines"] if m["queued"]] == []
        return outcome

    return run


def every(seconds, workflow, times):
    return [Arrival(seconds * i, f"w{i}", workflow) for i in range(times)]


def bag(size, workload=10, **fields):
    return Dag(TaskSpec(f"t{i}", workload, "step", **fields) for i in range(size))


def machines_used(attempts):
    return Counter(attempt.machine_id for attempt in attempts)


def test_long_tasks_of_unknown_duration_do_not_pile_up_on_one_machine(run):
    """dask/dask#6956. Every fourth task is long, so dealing them out in turn is the worst case."""
    kinds = [("long", 100), *[("short", 1)] * 3] * 4
    mixed = Dag(TaskSpec(f"t{i}", workload, kind) for i, (kind, workload) in enumerate(kinds))
    scenario = Scenario(machines(a=1, b=1, c=1, d=1), every(1000, mixed, 3))
    scenario = distortions.without_workloads(scenario)
    first, *later = run(scenario).flowtimes
    assert first == 400
    assert max(later) < 115
    assert max(run(replace(scenario, asking="defer")).flowtimes) < 210


def test_a_machine_of_unknown_speed_joins_and_takes_its_share(run):
    """dask/distributed#7093."""
    outcome = run(
        Scenario(
            machines(a=1, b=1),
            every(100, bag(16), 12),
            true_speeds={"new": 2},
            incidents=[Join(250, MachineSpec("new"))],
        )
    )
    assert machines_used(outcome.attempts[-16:]) == {"new": 8, "a": 4, "b": 4}
    assert run.status["machines"][2]["estimated_speed"] == pytest.approx(2, rel=0.05)


def test_retries_avoid_a_broken_machine_whose_fast_failures_are_not_speed(run):
    """dask/distributed#1874."""
    broken = MachineIncident(0, "bad", "broken")
    scenario = Scenario(machines(ok=1, bad=4), every(50, bag(2), 60)[1:], incidents=[broken])
    failures = [attempt for attempt in run(scenario).attempts if not attempt.succeeded]
    assert 3 <= len(failures) == len({attempt[:2] for attempt in failures}) < 8
    assert (
        run.status["machines"][1]["estimated_speed"],
        run.status["machines"][1]["observations"],
    ) == (4, 0)

    mended = run(replace(scenario, incidents=[broken, MachineIncident(200, "bad", "repaired")]))
    assert machines_used(mended.attempts[-20:]) == {"bad": 20}


def test_a_machine_restarts_under_its_name_with_its_queue_gone(run):
    """dask/distributed#8600."""
    restart = MachineIncident(15, "only", "restarted")
    outcome = run(Scenario(machines(only=1), every(0, bag(3), 1), incidents=[restart]))
    assert [(a.task_id, a.start) for a in outcome.attempts] == [("t0", 0), ("t1", 15), ("t2", 25)]


def test_a_finished_task_runs_again_when_its_result_is_lost(run):
    """dask/distributed#7870."""
    workflow = dag(a=10, b=30, c=(5, "a", "b"))
    lost = LostResult(25, "w0", "a")
    outcome = run(Scenario(machines(x=1, y=1), every(0, workflow, 1), incidents=[lost]))
    assert [(a.task_id, a.end) for a in outcome.attempts] == [
        ("a", 10),
        ("b", 30),
        ("a", 35),
        ("c", 40),
    ]
    assert run.status["flowtime"]["mean"] == 40


def test_a_cancelled_task_keeps_its_machine_until_it_stops(run):
    """dask/distributed#3681."""
    arrivals = [Arrival(0, "doomed", dag(a=400, b=(1, "a"))), Arrival(20, "next", dag(c=8))]
    outcome = run(
        Scenario(machines(slow=1, fast=4), arrivals, incidents=[Cancellation(10, "doomed")])
    )
    assert [(a.task_id, a.machine_id) for a in outcome.attempts] == [("c", "slow"), ("a", "fast")]
    assert (outcome.flowtimes, run.status["flowtime"]["count"]) == ([None, 8], 1)


def test_a_machine_near_its_end_takes_only_what_fits(run):
    """Parsl/parsl#3249."""
    pool = [MachineSpec("lasting", 1), MachineSpec("ending", 10, available_until=30)]
    arrivals = [Arrival(0, "fits", dag(a=100)), Arrival(25, "too-long", dag(b=100))]
    outcome = run(Scenario(pool, arrivals))
    assert (outcome.placements, outcome.flowtimes) == ([1, 0], [10, 100])


def test_a_task_needs_several_labels_that_no_machine_has_at_first(run):
    """apache/airflow#35174."""
    pool = [MachineSpec("gpu", 9, labels=("gpu",)), MachineSpec("eu", 9, labels=("eu",))]
    scenario = Scenario(pool, every(0, bag(1, labels=("gpu", "eu")), 1))
    with pytest.raises(InvalidInputError, match="no machine ever fits task 't0'"):
        simulate(scenario, Model.load().ensemble())
    both = Join(60, MachineSpec("both", 1, labels=("eu", "gpu", "ssd")))
    for asking in ("single", "batch", "defer", "inline", "dispatch"):
        [attempt] = run(replace(scenario, incidents=[both], asking=asking)).attempts
        assert (attempt.machine_id, attempt.start) == ("both", 60)


def test_a_heavy_task_takes_several_slots(run):
    """apache/airflow#12519."""
    tasks = Dag(
        TaskSpec(name, 10, slots=slots) for name, slots in zip("abcd", (3, 1, 2, 2), strict=True)
    )
    outcome = run(
        Scenario([MachineSpec("big", 1, slots=4), MachineSpec("tiny", 0.01)], every(0, tasks, 1))
    )
    assert {a.task_id: a.start for a in outcome.attempts} == {"a": 0, "b": 0, "c": 10, "d": 10}
    assert run.status["estimates"][0]["hint_factor"] == 1


def test_a_chain_stays_with_its_large_file(run):
    """apache/airflow#7920."""

    def chain(size):
        first = TaskSpec("t0", 10, inputs=(Input(size, machine_id="holder"),))
        rest = [
            TaskSpec(f"t{i + 1}", 10, parents=(f"t{i}",), inputs=(Input(size, f"t{i}"),))
            for i in range(3)
        ]
        return every(0, Dag([first, *rest]), 1)

    pool = [MachineSpec("faster", 2, bandwidth=1e8), MachineSpec("holder", 1, bandwidth=1e9)]
    assert machines_used(run(Scenario(pool, chain(1e10))).attempts) == {"holder": 4}
    assert run(Scenario(pool, chain(1e8))).flowtimes == [1 + 4 * 5]


def test_a_stale_failure_does_not_end_the_current_attempt(run):
    """apache/airflow#72716."""
    scenario = replace(stream(6), failure_rate=0.2)
    outcome = run(replace(scenario, echoes_failures=True))
    assert sum(not attempt.succeeded for attempt in outcome.attempts) > 20
    assert outcome == simulate(scenario, Model.load().ensemble())


@pytest.mark.parametrize("asking", ["single", "defer", "inline", "dispatch"])
def test_the_engine_goes_on_through_an_outage_and_then_resends_its_state(run, asking):
    """kubernetes/kubernetes#60616."""
    scenario = stream(12, rate=100, pool=paper_machines(4, 2))
    start, end = scenario.arrivals[3].time + 1, scenario.arrivals[8].time + 1
    meanwhile = [
        MachineIncident(start + 1, "s48-1", "lost"),
        MachineIncident(start + 2, "s8-1", "draining"),
        Join(start + 3, MachineSpec("new", 64)),
        Cancellation(start + 4, scenario.arrivals[3].workflow_id),
    ]
    outcome = run(replace(scenario, asking=asking, incidents=[Outage(start, end), *meanwhile]))
    assert outcome.flowtimes.count(None) == 1
    assert 0 < run.status["assignments"] < len(outcome.placements)
    states = {machine["id"]: machine["state"] for machine in run.status["machines"]}
    assert (states["new"], states["s8-1"], "s48-1" in states) == ("active", "draining", False)


@pytest.mark.parametrize("asking", ["defer", "dispatch"])
def test_resources_and_owners_go_through_every_incident(run, asking):
    scenario = replace(eventful(random.Random(3)), asking=asking)
    assert_sound(scenario, run(scenario))


def test_deferring_finishes_workflows_one_after_another_and_not_all_late(run):
    """argoproj/argo-workflows#8862."""
    stages = dag(a=10, b=(10, "a"), c=(10, "b"))
    scenario = Scenario(machines(only=1), every(1, stages, 3))
    assert run(scenario).flowtimes == [70, 79, 88]
    assert run(replace(scenario, asking="defer")).flowtimes == [30, 59, 88]


def test_no_task_starves_behind_a_stream_of_smaller_workflows(run):
    smaller = every(9, dag(a=10), 100)
    arrivals = [smaller[0], Arrival(1, "large", dag(b=50)), *smaller[1:]]
    outcome = run(Scenario(machines(only=1), arrivals, asking="defer"))
    assert 100 < outcome.flowtimes[1] < 400 < outcome.attempts[-1].end


def test_a_machine_that_was_slow_is_tried_again(run):
    incidents = [SpeedChange(1000, "fast", 0.5), SpeedChange(3000, "fast", 4)]
    fork = Dag([TaskSpec("long", 40, "long"), TaskSpec("short", 2, "short")])
    outcome = run(Scenario(machines(a=2, b=2, fast=4), every(100, fork, 200), incidents=incidents))
    long_ones = [attempt.machine_id for attempt in outcome.attempts if attempt.task_id == "long"]
    assert set(long_ones[:10]) == set(long_ones[-20:]) == {"fast"}
    assert "fast" not in long_ones[20:30]


def test_one_slow_first_run_does_not_lock_all_work_onto_one_machine(run):
    spaced = [Arrival(400 * i, f"one{i}", bag(1, None), bag(1, 10 if i else 300)) for i in range(8)]
    bursts = [Arrival(4000 + 400 * i, f"four{i}", bag(4, None), bag(4)) for i in range(30)]
    outcome = run(Scenario(machines(a=1, b=1, c=1, d=1), spaced + bursts))
    assert outcome.flowtimes[-10:] == [10] * 10
