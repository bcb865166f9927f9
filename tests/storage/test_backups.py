import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from service.api.app import create_app
from service.core.errors import SchedulerError
from service.models.loading import Model
from service.models.pool_models import PoolModels
from service.models.records import Progress
from service.settings import Settings
from service.storage.backup import back_up
from service.storage.base import FORMAT_VERSION, StoreError
from service.storage.model_repository import files_of, repository_of
from service.storage.opening import open_store
from service.storage.recovery import Recovery, compact
from service.storage.restore import restore
from simulator_client.bench.harness.redis_servers import RedisServer
from support.builders import stream
from support.format_fixtures import POOL, answers
from support.pools import FedPool
from support.processes import post, run_command, run_json, wait_for

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(params=["into sqlite", "into redis"])
def target(request, tmp_path, program):
    """An empty store's data folder and Redis URL."""
    if request.param == "into sqlite":
        yield tmp_path / "target", None
        return
    program("redis-server")
    server = RedisServer(tmp_path / "target redis")
    yield tmp_path / "target", server.url
    server.kill()


def flags(data_dir, redis_url):
    return ["--redis-url", redis_url] if redis_url else ["--data-dir", data_dir]


def contents(data_dir, redis_url):
    with closing(open_store(data_dir, redis_url)) as store:
        return store.id, {
            pool: (
                store.entries(pool, 0, 10**6),
                store.transitions(pool, 0, 10**6),
                {base: store.snapshot(pool, base) for base in store.snapshots(pool)},
                dict(files_of(repository_of(data_dir, store, "raise", pool))),
            )
            for pool in store.pools()
        }


@pytest.fixture
def source(store, pool_models, tmp_path, redis_url):
    """Pools with no snapshot, one and two, and a learned model."""
    for snapshots, name in enumerate(["none", "one/é", "two"]):
        fed = FedPool(store, name)
        fed.feed(stream(1))
        for _ in range(snapshots):
            compact(store, name)
            fed.feed(stream(1))
    pool_models.publish("two", pool_models.base, pool_models.base.weights, {})
    pool_models.write("two", Progress(store_id=store.id, cursor=7))
    return tmp_path / "data", redis_url


@pytest.fixture
def backup(source, tmp_path):
    back_up(tmp_path / "backup", *source)
    return tmp_path / "backup"


def test_a_backup_restores_whole_into_either_store(source, target, tmp_path):
    made = run_json("backup", tmp_path / "backup", *flags(*source))
    assert (made["pools"], made["models"]) == (3, 1)
    assert run_json("restore", tmp_path / "backup", *flags(*target))["entries"] == made["entries"]
    assert contents(*target) == contents(*source)
    assert len(contents(*target)[1]["two"][3]) == 3

    again = run_command("restore", tmp_path / "backup", *flags(*target))
    assert (again.returncode, "is not empty" in again.stderr) == (1, True)
    assert contents(*target) == contents(*source)


def test_a_released_store_moves_with_its_model_in_use(target, tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1/sqlite", tmp_path / "released")
    back_up(tmp_path / "backup", folder, None)
    restore(tmp_path / "backup", *target)
    seen = []
    for data_dir, redis_url in [(folder, None), target]:
        app = create_app(Settings(data_dir=data_dir, redis_url=redis_url, learner="off"))
        with TestClient(app) as client:
            seen.append(answers(client))
            del seen[-1]["/status"]["store"]
            answer = post(client, f"/assign?pool={POOL}", task_id="new", task={})
            assert (answer["assignment_id"], answer["model_version"]) == ("a6", 2)
    assert seen[0] == seen[1]


@pytest.mark.parametrize("target", ["into sqlite"], indirect=True)
def test_a_backup_of_a_busy_service_is_of_one_instant(start_server, store_flags, target, tmp_path):
    learning = ("--learner", "external", "--window", 16)
    server = start_server(*store_flags, *learning, "--snapshot-every", 4)
    pools, answered, stop = ("first", "second"), [], threading.Event()
    for pool in pools:
        server.post("/machines", pool, machines=[{"id": "m1"}, {"id": "m2", "speed": 2}])

    def work():
        for name in map(str, count()):
            if stop.is_set():
                return
            answered.append([server.post("/assign", p, task_id=name, task={}) for p in pools])
            ended = {"type": "task_finished", "workflow_id": name, "task_id": name}
            for pool in pools:
                server.post("/events", pool, events=[ended])

    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(work)
        try:
            wait_for(lambda: len(answered) > 300 or working.done(), "some work")
            before = len(answered)
            run_json("backup", tmp_path / "backup", "--data-dir", tmp_path / "data", *store_flags)
            assert len(answered) > before
        finally:
            stop.set()
        working.result()

    restore(tmp_path / "backup", *target)
    app = create_app(Settings(data_dir=target[0], redis_url=target[1], learner="external"))
    with TestClient(app) as client:
        counts = [client.get(f"/status?pool={pool}").json()["assignments"] for pool in pools]
        assert before <= counts[1] <= counts[0] <= counts[1] + 1
        for place, pool in enumerate(pools):
            for name in (0, before - 1, counts[place] - 1):
                again = post(client, f"/assign?pool={pool}", task_id=str(name), task={})
                assert again == answered[name][place]
            # It would be refused if the buffer held a transition that the journal lacks.
            new = post(client, f"/assign?pool={pool}", task_id="new", task={})
            assert new["assignment_id"] == f"a{counts[place] + 1}"


def meanwhile(monkeypatch, store, method, call_number, change):
    """Make that change just before the backup's store runs the method for that time."""
    real, calls = getattr(type(store), method), count(1)

    def changed_first(self, *arguments):
        if self is not store and next(calls) == call_number:
            change()
        return real(self, *arguments)

    monkeypatch.setattr(type(store), method, changed_first)


@pytest.mark.parametrize("method", ["entries", "snapshot", "snapshots"])
@pytest.mark.parametrize("call_number", [1, 2])
@pytest.mark.parametrize("change", ["trimmed", "made anew"])
def test_a_pool_that_changes_under_a_backup_is_copied_whole(
    store, redis_url, tmp_path, monkeypatch, method, call_number, change
):
    fed, states, changes = FedPool(store), set(), []

    def grow(fed, seed):
        def note(*_):
            states.add((fed.pool.now, fed.pool.assignment_count, fed.pool.total_flowtime))

        monkeypatch.setattr(fed._journal, "_listener", note)
        for snapshots_left in (2, 1, 0):
            fed.feed(stream(1, seed=seed))
            if snapshots_left:
                compact(store, "p")
        changes.append(seed)

    def make_anew():
        store.delete("p")
        grow(FedPool(store), seed=2)

    grow(fed, seed=1)
    action = make_anew if change == "made anew" else lambda: grow(fed, seed=1)
    meanwhile(monkeypatch, store, method, call_number, action)
    back_up(tmp_path / "backup", tmp_path / "data", redis_url)
    assert len(changes) == 2
    restore(tmp_path / "backup", tmp_path / "target", None)
    with closing(open_store(tmp_path / "target", None)) as restored:
        for from_oldest in (False, True):
            state = Recovery(restored, "p", from_oldest)
            state.catch_up()
            pool = state.pool
            assert (pool.now, pool.assignment_count, pool.total_flowtime) in states
            assert pool.finished_count >= 2
        assert restored.transition_range("p").stop <= pool.assignment_count + 1


def test_a_pool_with_a_gap_is_named_and_the_others_are_saved(tmp_path):
    with closing(open_store(tmp_path, None)) as store:
        store.append("sound", 1, b"[]")
        store.load_entries("damaged", [(1, b"[]"), (3, b"[]")])
    result = run_command("backup", tmp_path / "backup", "--data-dir", tmp_path)
    assert (result.returncode, "lacks the pool 'damaged'" in result.stderr) == (1, True)
    restore(tmp_path / "backup", tmp_path / "target", None)
    assert [*contents(tmp_path / "target", None)[1]] == ["sound"]


def test_a_backup_replaces_only_a_backup_and_only_if_told_to(source, backup, tmp_path):
    other = tmp_path / "notes.txt"
    other.write_text("keep me")
    for path, options, words in [
        (backup, [], "--overwrite"),
        (other, ["--overwrite"], "is not a backup"),
        (tmp_path, [], "not a file in a folder that exists"),
    ]:
        result = run_command("backup", path, *options, *flags(*source))
        assert (result.returncode > 0, words in result.stderr) == (True, True), result.stderr
    assert other.read_text() == "keep me"
    assert run_json("backup", backup, "--overwrite", *flags(*source))["pools"] == 3


def test_a_store_that_is_not_there_is_not_backed_up_or_made(tmp_path, redis_server):
    for redis_url in (None, redis_server.url):
        with pytest.raises(StoreError, match="no store"):
            back_up(tmp_path / "backup", tmp_path / "mistyped", redis_url)
    assert ([*tmp_path.iterdir()], redis_server.call("DBSIZE")) == ([], 0)


def test_an_empty_journal_file_is_no_store(tmp_path):
    (tmp_path / "journal.sqlite3").touch()
    with pytest.raises(StoreError, match="no store"):
        back_up(tmp_path / "backup", tmp_path, None)
    assert (tmp_path / "journal.sqlite3").stat().st_size == 0


@pytest.mark.parametrize("redis_url", ["redis"], indirect=True)
def test_a_full_redis_is_backed_up(source, redis_server, tmp_path):
    before = contents(*source)
    redis_server.call("CONFIG", "SET", "maxmemory", 1)
    back_up(tmp_path / "backup", *source)
    restore(tmp_path / "backup", tmp_path / "target", None)
    assert contents(tmp_path / "target", None) == before


def test_a_mistyped_database_is_not_restored_into(redis_server, tmp_path):
    with pytest.raises(StoreError, match="database's number"):
        restore(FIXTURES / "backup-format-1", tmp_path, redis_server.url.replace("/0", "/l"))
    assert redis_server.call("DBSIZE") == 0


def test_a_flag_wins_over_the_other_stores_variable(tmp_path, redis_server):
    open_store(tmp_path, None).close()
    environment = {**os.environ, "RAISE_REDIS_URL": redis_server.url}
    made = run_json("backup", tmp_path / "backup", "--data-dir", tmp_path, env=environment)
    assert made["store"] == "sqlite"
    assert run_json("restore", tmp_path / "backup", env=environment)["store"] == "redis"


def changed(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(statement)


@pytest.mark.parametrize("redis_url", [None])
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: os.truncate(path, path.stat().st_size // 2), "is damaged"),
        (lambda path: changed(path, "UPDATE items SET data = x'00' WHERE rowid = 9"), "checksum"),
        (lambda path: changed(path, "DELETE FROM model_files"), "checksum"),
        (lambda path: changed(path, "PRAGMA user_version = 9"), "format 9.*upgrade"),
        (lambda path: path.write_text("some notes\n" * 99), "is not a backup"),
        (lambda path: path.write_bytes(b""), "is not a backup"),
        (lambda path: shutil.copy(path.parent / "data/journal.sqlite3", path), "is not a backup"),
        (lambda path: path.unlink(), "there is no file"),
    ],
    ids=["cut", "changed", "lacking", "newer", "text", "empty", "journal", "missing"],
)
def test_a_bad_backup_is_refused_before_anything_is_written(backup, tmp_path, damage, words):
    damage(backup)
    with pytest.raises(SchedulerError, match=words):
        restore(backup, tmp_path / "target", None)
    assert not (tmp_path / "target").exists()


@pytest.mark.parametrize("redis_url", [None])
def test_a_model_file_cannot_be_named_outside_its_folder(source, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("service.storage.backup.files_of", lambda _: [("../../../../outside", b"x")])
        back_up(tmp_path / "backup", *source)
    with pytest.raises(SchedulerError, match="is damaged"):
        restore(tmp_path / "backup", tmp_path / "target", None)
    assert not [*tmp_path.rglob("outside")]


@pytest.mark.parametrize("redis_url", [None])
def test_a_store_in_use_is_not_restored_into(backup, target):
    app = create_app(Settings(data_dir=target[0], redis_url=target[1], policy="eft"))
    with TestClient(app), pytest.raises(SchedulerError, match="stop"):
        restore(backup, *target)
    assert restore(backup, *target).pools == 3


KILLED_HALFWAY = """
import json, os, signal, sys
from pathlib import Path
from service.storage import restore
restore._LOCK_SECONDS = 0.5
restore.repository_of = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
path, data_dir, redis_url = json.loads(sys.argv[1])
restore.restore(Path(path), Path(data_dir), redis_url)
"""


@pytest.mark.parametrize("redis_url", [None])
def test_a_restore_that_was_killed_is_not_served_and_can_be_run_again(source, backup, target):
    arguments = json.dumps([backup, *target], default=str)
    killed = subprocess.run([sys.executable, "-c", KILLED_HALFWAY, arguments])
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(StoreError, match="a restore into this store has not finished"):
        create_app(Settings(data_dir=target[0], redis_url=target[1], policy="eft"))
    restore(backup, *target)
    assert contents(*target) == contents(*source)


@pytest.mark.parametrize("redis_url", [None])
def test_a_restore_that_does_not_fit_leaves_the_store_empty(backup, redis_server, tmp_path):
    redis_server.call("CONFIG", "SET", "maxmemory", 2**21)
    with pytest.raises(StoreError, match="maxmemory"):
        restore(backup, tmp_path / "target", redis_server.url)
    assert contents(tmp_path / "target", redis_server.url)[1] == {}
    assert {*redis_server.call("KEYS", "*")} <= {b"raise:meta", b"raise:job:restore"}


def test_a_backup_keeps_the_stores_format_and_the_pin_of_a_pool_to_come(store, redis_url, tmp_path):
    store.require_format(FORMAT_VERSION)
    PoolModels(tmp_path / "data", Model.load(), store).write("default", Progress(windows=3))
    back_up(tmp_path / "backup", tmp_path / "data", redis_url)
    restore(tmp_path / "backup", tmp_path / "target", None)
    with closing(open_store(tmp_path / "target", None)) as restored:
        assert restored.format_version() == FORMAT_VERSION
    assert PoolModels(tmp_path / "target", Model.load()).read("default", Progress).windows == 3
