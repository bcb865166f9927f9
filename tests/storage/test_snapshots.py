import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
import redis
from msgspec import structs

from service.core import archive
from service.core.archive import Packed
from service.core.dag import Dag
from service.core.events import MachineChanged, TasksAdded, TaskStopped
from service.core.forecast import paths
from service.core.reports import Report, interpret
from service.core.specs import Input, TaskSpec
from service.learning.online.recent_work import RecentWork
from service.models.loading import Model
from service.policies.rules import EFT
from service.simulation import engine
from service.simulation.in_process import InProcessScheduler, simulate
from service.simulation.scenario import Cancellation, MachineIncident
from service.storage.base import Snapshot, StoreError, UnreadableError
from service.storage.formats.snapshots import decode_snapshot, empty_pool, encode_snapshot
from service.storage.journaled_pool import JournaledPool
from service.storage.opening import open_store
from service.storage.recovery import Recovery, compact
from simulator_client.workloads.distortions import with_noise, without_speeds, without_workloads
from simulator_client.workloads.shared_nodes import shared_nodes
from support.builders import dag, place, pool_with, stream
from support.pools import FedPool
from support.restoring import assert_deeply_equal


def rough_stream(count):
    scenario = with_noise(stream(count), 0.5, 1)
    middle, late = (scenario.arrivals[count * share // 4] for share in (2, 3))
    incidents = [
        MachineIncident(middle.time, scenario.machines[-1].id, "lost"),
        MachineIncident(middle.time, scenario.machines[-2].id, "draining"),
        Cancellation(late.time + 1, late.workflow_id),
    ]
    return replace(scenario, incidents=incidents, failure_rate=0.05)


def test_a_pool_that_is_restored_at_every_turn_makes_the_same_decisions():
    scenario, policy = rough_stream(16), Model.load().ensemble()
    scheduler = InProcessScheduler(policy)

    def restore():
        original, restored = scheduler.pool, decode_snapshot(encode_snapshot(scheduler.pool))
        dict(restored.finished), dict(original.finished)
        restored.validate()
        assert_deeply_equal(restored, original)
        scheduler.pool = restored

    scheduler.pool = empty_pool()
    outcome, unbroken = engine.run(scenario, scheduler, restore), simulate(scenario, policy)
    assert outcome.placements == unbroken.placements
    assert scheduler.pool.estimates.revision > 10


def test_an_ended_workflow_is_packed_and_can_still_run_again(store, monkeypatch):
    monkeypatch.setattr(archive, "_UNPACKED_TASKS", 40)
    fed = FedPool(store, policy=EFT)
    fed.feed(stream(4))
    name, entry = next(iter(fed.pool.finished.entries.items()))
    assert isinstance(entry, Packed)
    task = fed.pool.workflow(name).tasks[-1]
    assert (task.status, task.assignment.machine_id) == ("finished", task.ran_on)
    fed.pool.apply(TaskStopped(fed.pool.now, name, task.id, "reset"))
    assert fed.pool.running[name].unfinished_tasks == 1


@pytest.mark.parametrize("at_once", [2000, 16])
def test_paths_that_lag_behind_a_growing_workflow_are_restored_as_they_were(at_once, monkeypatch):
    monkeypatch.setattr(paths, "_TASKS_AT_ONCE", at_once)
    pool = pool_with(Dag(TaskSpec(f"t{n}", 1.0 + n % 7) for n in range(200)), m=1)
    workflow, lagging = pool.workflow("w"), 0
    for n in range(12):
        child = TaskSpec(f"child{n}", 1000.0 + n, parents=(f"t{n}", "t100"))
        pool.apply(TasksAdded(0.0, "w", Dag([child], workflow.by_id)))
        lagging += workflow.task(f"t{n}").path_after == 0
        assert_deeply_equal(decode_snapshot(encode_snapshot(pool)).workflow("w"), workflow)
    assert lagging


def test_a_start_from_before_a_restart_is_stale_after_a_snapshot_too():
    pool = pool_with(dag(a=9), restarts=1, other=1)
    place(pool, "a", "restarts")
    pool.apply(MachineChanged(5.0, "restarts", "restarted"))
    place(pool, "a", "other", now=5.0)
    late = Report("task_started", 5.0, "w", "a", machine_id="restarts")
    restored = decode_snapshot(encode_snapshot(pool))
    assert interpret(pool, late, 5.0) == interpret(restored, late, 5.0) == "stale"


@pytest.fixture
def fed(store):
    """It has two snapshots, and entries after them."""
    fed = FedPool(store, policy=EFT)
    for _ in range(3):
        compact(store, "p")
        fed.feed(stream(2))
    return fed


def test_the_journal_is_trimmed_behind_the_older_of_two_snapshots(store, fed):
    older, newer = store.snapshots("p")
    assert store.entries("p", 0, 1)[0][0] == older
    assert Recovery(store, "p").sequence == newer
    compact(store, "p")
    assert store.entries("p", 0, 1)[0][0] == store.snapshots("p")[0] == newer
    assert JournaledPool("p", store).current().total_flowtime == fed.pool.total_flowtime
    assert store.pools() == ["p"]


def overwrite_newest_snapshot(store, tmp_path, redis_url, change):
    newest = store.snapshots("p")[-1]
    data = change(store.snapshot("p", newest))
    if redis_url:
        with redis.Redis.from_url(redis_url) as client:
            client.lset(client.hget("raise:snapshots:p", newest), 0, data)
        return
    with closing(sqlite3.connect(tmp_path / "data" / "journal.sqlite3")) as db, db:
        its_id = "(SELECT id FROM snapshots WHERE sequence = ?)"
        db.execute(f"UPDATE snapshot_parts SET data = ? WHERE id = {its_id}", (data, newest))


def test_a_damaged_snapshot_falls_back_to_the_one_before(store, fed, tmp_path, redis_url, caplog):
    overwrite_newest_snapshot(store, tmp_path, redis_url, lambda data: data[:-1] + b"?")
    assert JournaledPool("p", store).current().total_flowtime == fed.pool.total_flowtime
    assert "checksum" in caplog.text
    sound, damaged = store.snapshots("p")
    compact(store, "p")
    assert store.snapshots("p")[0] == sound
    assert damaged not in store.snapshots("p")


def test_a_newer_snapshot_is_refused(store, fed, tmp_path, redis_url):
    overwrite_newest_snapshot(store, tmp_path, redis_url, lambda d: d.replace(b" 1\n", b" 7\n", 1))
    with pytest.raises(UnreadableError, match=r"format 7.*upgrade"):
        JournaledPool("p", store)


def test_a_snapshot_of_another_history_is_not_kept(store, fed):
    before = store.snapshots("p"), store.entries("p", 0, 1)
    store.save_snapshot("p", Snapshot(b"x", before[0][1] + 1, b"[]", before[0][1]))
    assert (store.snapshots("p"), store.entries("p", 0, 1)) == before


def test_a_large_snapshot_goes_in_parts_and_a_deleted_pool_leaves_nothing(store):
    store.append("p", 1, b"entry")
    data = bytes(range(256)) * 5000
    store.save_snapshot("p", Snapshot(data, 1, b"entry", 0))
    assert store.snapshot("p", 1) == data
    store.delete("p")
    assert store.pools() == store.snapshots("p") == store.entries("p", 0, 1) == []
    assert store.snapshot("p", 1) == b""


def test_a_snapshot_that_does_not_fit_gives_its_room_back(redis_server, tmp_path):
    with closing(open_store(tmp_path, redis_server.url)) as store:
        store.append("p", 1, b"entry")
        store.call("CONFIG", "SET", "maxmemory", 5 * 2**20)
        with pytest.raises(StoreError, match="memory"):
            store.save_snapshot("p", Snapshot(bytes(2**23), 1, b"entry", 0))
        assert store.call("KEYS", "raise:snapshot*") == []


def test_the_learner_follows_a_journal_that_is_trimmed_past_it(store, fed):
    recent = RecentWork(store, "p")
    assert recent.catch_up()
    assert len(recent.before(10**9, 1)) == 4
    for _ in range(3):
        fed.feed(stream(1))
        compact(store, "p")
    assert recent.catch_up()
    assert len(recent.before(10**9, 1)) == 1


def stream_with_much_to_learn():
    """With sizes on every other run, named files, speed-ups, and a type that fails on one kind."""
    sized, plain = (shared_nodes(1000, 0.8, runs=24, with_sizes=each) for each in (True, False))
    reads = (Input(4e9, id="genome"),)
    arrivals = [
        each._replace(
            dag=Dag(s if s.parents else structs.replace(s, inputs=reads) for s in each.dag.specs)
        )
        for pair in zip(sized.arrivals, plain.arrivals, strict=True)
        for each in [pair[int(pair[0].workflow_id[1]) % 2]]
    ]
    machines = [structs.replace(machine, bandwidth=1e9) for machine in plain.machines]
    types = sorted({spec.type for each in arrivals for spec in each.dag.specs})
    scenario = replace(
        plain,
        machines=machines,
        arrivals=arrivals,
        speedups={(name, f"new-{n}"): 8.0 for name in types[::4] for n in (1, 2)},
        fails_after={(name, f"old-{n}"): 5.0 for name in types[1::3] for n in range(1, 6)},
    )
    return without_speeds(without_workloads(scenario))


def test_all_that_is_learned_of_run_times_is_the_same_after_a_restart():
    scenario, scheduler = stream_with_much_to_learn(), InProcessScheduler(EFT)
    seen = set()

    def restore():
        original, restored = scheduler.pool, decode_snapshot(encode_snapshot(scheduler.pool))
        dict(restored.finished), dict(original.finished)
        assert_deeply_equal(restored, original)
        scheduler.pool, terms = restored, restored.estimates.type_terms.values()
        parts = {
            "curves": any(term.curve and not term.sizes_are_inherited for term in terms),
            "inherited sizes": any(term.sizes_are_inherited for term in terms),
            "runs": any(each.runs.by_type for each in restored.running.values()),
            "speed-ups": restored.estimates.speedups.factors,
            "failures": restored.type_failures.by_type,
            "files": restored.files.copies,
        }
        seen.update(name for name, is_there in parts.items() if is_there)

    scheduler.pool = empty_pool()
    assert engine.run(scenario, scheduler, restore).attempts == simulate(scenario, EFT).attempts
    assert len(seen) == 6, seen
