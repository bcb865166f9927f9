from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from service.core.dag import Dag
from service.core.reports import Report
from service.core.specs import MachineSpec, TaskSpec
from service.learning.online.pieces import LARGEST_PIECE, Pieces
from service.learning.online.recent_work import RecentWork
from service.models.loading import Model
from service.policies.rules import EFT
from service.scheduling.requests.asks import Ask
from service.simulation.in_process import simulate
from service.simulation.scenario import Arrival, Cancellation, MachineIncident, Scenario
from service.storage.opening import open_store
from simulator_client.workloads.distortions import with_noise, with_slow_machines
from support.builders import dag, machines, stream
from support.clusters import GPU_NODE, gpu_tasks
from support.dispatching import Site, machine, placed, task
from support.pools import FedPool
from support.processes import post

RNG = np.random.default_rng


@pytest.fixture
def recent_after(tmp_path):
    with closing(open_store(tmp_path, None)) as store:

        def run(scenario):
            FedPool(store, policy=EFT).feed(scenario)
            recent = RecentWork(store, "p")
            assert [recent.catch_up(), recent.catch_up()] == [True, False]
            return recent

        yield run


def test_work_is_split_at_a_decision(recent_after):
    arrivals = [Arrival(10.0 * i, str(i), dag(a=i + 1, b=1)) for i in range(6)]
    recent = recent_after(Scenario(machines(m=1), arrivals))
    learned, unseen = recent.before(5, fewest=1), recent.after(5, fewest=1)
    assert [workflow.tasks[0].workload for workflow in learned.pieces] == [1, 2, 3]
    assert [workflow.tasks[0].workload for workflow in unseen.pieces] == [4, 5, 6]

    drawn = unseen.stream(41, RNG(0)).arrivals
    assert [arrival.time for arrival in drawn] == [10 * i for i in range(21)]
    assert {arrival.dag.workloads[0] for arrival in drawn} == {4, 5, 6}


def test_a_replay_has_the_learned_speeds_and_the_real_scatter(recent_after):
    scenario = with_slow_machines(with_noise(stream(40), 0.4, seed=1), {"s96-1": 0.25})
    replay = recent_after(scenario).after(0, fewest=1).stream(1000, RNG(0))
    assert {m.id: m.speed for m in replay.machines}["s96-1"] == pytest.approx(24, rel=0.4)
    errors = [np.log(np.divide(a.truth.workloads, a.dag.workloads)) for a in replay.arrivals]
    assert np.concatenate(errors).std() == pytest.approx(0.4, abs=0.08)


@pytest.mark.parametrize("asking", ["single", "batch", "inline"])
def test_a_replay_asks_as_the_engine_does(recent_after, asking):
    replay = recent_after(replace(stream(6), asking=asking)).after(-1, 1).stream(100, RNG(0))
    assert replay.asking == asking
    assert None not in simulate(replay, EFT).flowtimes


def test_a_replay_keeps_resources_and_terms_and_leaves_out_a_cordoned_machine(tmp_path):
    arrivals = [
        Arrival(100.0 * i, str(i), gpu_tasks(4, gpu=1), None, "ana", i % 2, 100.0 * i + 50)
        for i in range(4)
    ]
    pool = [GPU_NODE, structs.replace(GPU_NODE, id="closed")]
    with closing(open_store(tmp_path, None)) as store:
        fed, recent = FedPool(store, policy=EFT), RecentWork(store, "p")
        fed.feed(Scenario(pool, arrivals, asking="dispatch", shares={"ana": 3}))
        fed.report(Report("machine_cordoned", 400, machine_id="closed"))
        recent.catch_up()
    replay = recent.after(-1, 1).stream(40, RNG(0))
    assert (replay.machines, replay.shares) == ([GPU_NODE], {"ana": 3})
    terms = {(a.owner, a.priority, a.deadline - a.time) for a in replay.arrivals}
    assert terms == {("ana", 0, 50), ("ana", 1, 50)}
    assert set(simulate(replay, Model.load().ensemble(record=True)).flowtimes) == {20}


def test_what_can_no_longer_run_is_left_out(recent_after):
    pool = [MachineSpec("plain", 1, available_until=1e6), MachineSpec("gpu", 1, labels=("gpu",))]
    arrivals = [
        Arrival(0, "needs", Dag([TaskSpec("a", 1, labels=("gpu",))])),
        Arrival(10, "cancelled", dag(a=5, b=(5, "a"))),
        Arrival(30, "kept", dag(a=200)),
    ]
    incidents = [MachineIncident(5, "gpu", "lost"), Cancellation(11, "cancelled@0.0")]
    sample = recent_after(Scenario(pool, arrivals, incidents=incidents)).after(-1, 1)
    assert [piece.workflow.id for piece in sample.pieces] == ["kept@0.0"]
    assert sample.machines == [MachineSpec("plain", 1)]


def test_there_is_no_sample_of_a_pool_whose_main_work_is_left_out(recent_after):
    arrivals = [
        Arrival(0, "gone", dag(a=1e3)),
        *(Arrival(i, str(i), dag(a=1)) for i in range(1, 9)),
    ]
    scenario = Scenario(machines(m=1, n=1), arrivals, incidents=[Cancellation(0.5, "gone@0.0")])
    assert len(recent_after(scenario).after(-1, 1)) == 0


def test_a_huge_workflow_is_replayed_in_pieces_in_the_order_that_it_ran(recent_after):
    count = LARGEST_PIECE + 100
    chain = dag(t0=1, **{f"t{i}": (1, f"t{i - 1}") for i in range(1, count)})
    recent = recent_after(Scenario(machines(m=1), [Arrival(0, "huge", chain)], asking="dispatch"))
    pieces = recent.after(-1, 1).pieces
    assert [(p.arrival, len(p.tasks)) for p in pieces] == [
        (first, min(250, count - first)) for first in range(0, count, 250)
    ]
    assert [piece.arrival for piece in recent.after(600, 1).pieces] == [750, 1000]
    replay = recent.before(700, 1).for_part("dispatch").stream(100, RNG(0))
    assert (replay.asking, replay.arrivals[0].dag.critical_path) == ("dispatch", 250)


def test_a_stream_of_large_workflows_is_longer(recent_after):
    sample = recent_after(stream(3, shapes=["montage:100"])).after(-1, 1)
    assert [len(sample.stream(size, RNG(0)).arrivals) for size in (100, 300, 2000)] == [6, 16, 20]


def test_an_open_workflows_late_task_begins_a_piece_unless_it_names_a_parent(open_client):
    client = open_client(policy="eft")
    post(client, "/machines", machines=[{"id": "m", "speed": 1}], clock="virtual")
    for start, (workflow, parents) in zip((0, 100), [("told", ["a"]), ("untold", [])], strict=True):
        for time, task_id, its_parents in [(start, "a", []), (start + 20, "b", parents)]:
            ids = {"workflow_id": workflow, "task_id": task_id}
            workload = 20 if parents else 1
            post(
                client,
                "/assign",
                **ids,
                task={"workload": workload, "parents": its_parents},
                time=time,
            )
            post(
                client,
                "/events",
                events=[{"type": "task_finished", **ids, "time": time + workload}],
            )
    recent = RecentWork(client.app.state.scheduler.store, "default")
    recent.catch_up()
    pieces = [(p.workflow.id, p.arrival, len(p.tasks)) for p in recent.after(-1, 1).pieces]
    assert pieces == [("told", 0, 2), ("untold", 100, 1), ("untold", 120, 1)]


def test_a_small_addition_does_not_hide_the_rest_of_a_huge_open_workflow():
    site, pieces = Site(machine("m", 100), validates=False), Pieces()
    tasks = [task(f"t{n}", 1) for n in range(LARGEST_PIECE + 200)]
    answer = site.submit("w", tasks, open=True)
    pieces.note(site.pool, site.events)
    late = [Ask("w", "late", task("late", 1))]
    while answer.assignments:
        events = [Report("task_finished", None, "w", name) for name in placed(answer)]
        answer, late = site.call(time=site.now + 1, events=events, ready=late), []
        pieces.note(site.pool, site.events)
    assert sorted(len(piece.tasks) for piece in pieces.all) == [1, 200, 250, 250, 250, 250]
