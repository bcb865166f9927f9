"""Writes a small store of each kind, and a backup beside them.

Run `python -m support.format_fixtures storage/fixtures/format-N` from tests/.
"""

import json
import shutil
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import redis
from fastapi.testclient import TestClient

from service.api.app import create_app
from service.api.routes import submitting
from service.models.loading import Model
from service.models.pool_models import PoolModels
from service.models.records import Progress
from service.policies.architecture import Architecture
from service.settings import Settings
from service.storage.backup import back_up
from service.storage.recovery import compact
from simulator_client.bench.harness.redis_servers import RedisServer
from support.builders import publish, scrambled_networks
from support.processes import metric, post

POOL = "pool/é"
WORKFLOWS = ("done", "cancelled", "growing", "late")
# From format 2 on.
SKEWED_POOL = "skewed"
# From format 3 on.
SHARED_POOL = "shared"


def answers(client):
    """All that a user can see of the pool."""
    paths = ["/status", "/models", *(f"/workflows/{name}" for name in WORKFLOWS)]
    seen = {path: client.get(path, params={"pool": POOL}).json() for path in paths}
    del seen["/status"]["learner"]["mode"], seen["/models"]["versions"][0]
    ask = {"workflow_id": "growing", "task_id": "b"}
    return {**seen, "/assign": client.post("/assign", params={"pool": POOL}, json=ask).json()}


def skewed_answers(client):
    paths = [f"/workflows/{name}" for name in ("first", "large")]
    seen = {path: client.get(path, params={"pool": SKEWED_POOL}).json() for path in paths}
    del seen["/workflows/large"]["tasks"][1:]
    return {**seen, "skew": metric(client, "raise_clock_correction_seconds", pool=SKEWED_POOL)}


def shared_answers(client):
    """What each engine must still be told, and the workflows."""
    paths = [f"/workflows/{name}" for name in ("done", "train", "stopped", "displaced")]
    seen = {path: client.get(path, params={"pool": SHARED_POOL}).json() for path in paths}
    for engine in ("one", "two"):
        seen[engine] = post(client, f"/dispatch?pool={SHARED_POOL}", engine=engine)
        del seen[engine]["ask_again_by"]
    status = client.get("/status", params={"pool": SHARED_POOL}).json()
    return seen | {"owners": status["owners"], "resources": status["resources"]}


def _without_forecasts(seen):
    """A better rule or estimate may change these."""
    if isinstance(seen, dict):
        left_out = ("waiting_for", "expected_finish")
        return {key: _without_forecasts(seen[key]) for key in seen if key not in left_out}
    return [*map(_without_forecasts, seen)] if isinstance(seen, list) else seen


def _fill_shared(client, store):
    """Each new kind of fact is in the newer snapshot, and in the journal after the older one."""

    def send(path, **body):
        post(client, f"{path}?pool={SHARED_POOL}", **body)

    def submit(engine, name, tasks, **terms):
        ready = [{"workflow_id": name, "task_id": task["id"], "priority": 2} for task in tasks]
        workflows = [{"id": name, "tasks": tasks, **terms}]
        send("/dispatch", engine=engine, workflows=workflows, ready=ready)

    def report(kind, time, **fields):
        send("/events", events=[{"type": kind, "time": time, **fields}])

    node = {"id": "node", "speed": 1, "slots": 4, "resources": {"gpu": 2, "memory": 2**33}}
    others = [{"id": name, "kind": "small", "labels": [name]} for name in ("lost", "cordoned")]
    send("/machines", machines=[node, *others], clock="virtual")
    compact(store, SHARED_POOL)
    send("/pool", shares={"ann": 3})
    on_gpu = {"resources": {"gpu": 1, "memory": 2**30}, "size": 5}
    on_gpu["inputs"] = [{"size": 5, "id": "data"}]
    submit("one", "done", [{"id": "a", "workload": 2, **on_gpu}], owner="bob", deadline=9)
    report("task_finished", 2, workflow_id="done", task_id="a")
    submit("two", "stopped", [{"id": "a", "workload": 50, **on_gpu}])
    report("task_started", 2, workflow_id="stopped", task_id="a", machine_id="node", gpus=[1])
    submit("two", "displaced", [{"id": "a", "labels": ["lost"]}], priority=-1)
    tasks = [{"id": name, "workload": work, **on_gpu} for name, work in (("a", 30), ("b", 20))]
    submit("one", "train", tasks, owner="ann")
    report("workflow_changed", 3, workflow_id="train", priority=4, deadline=99)
    report("machine_cordoned", 3, machine_id="cordoned")
    report("machine_lost", 4, machine_id="lost")
    compact(store, SHARED_POOL)
    report("workflow_cancelled", 5, workflow_id="stopped")


def _fill_skewed(client, store):
    """The engine's clock is behind, and an estimate moves while a large workflow is built."""

    def send(path, **body):
        post(client, f"{path}?pool={SKEWED_POOL}", **body)

    def prepare_and_finish(*arguments, prepare=submitting._prepare):
        ids = {"workflow_id": "first", "task_id": "first"}
        with patch.object(time, "time", lambda: 1e9 + 1.5):
            send("/events", events=[{"type": "task_finished", **ids, "time": 1e9 - 1.5}])
        return prepare(*arguments)

    with patch.object(time, "time", lambda: 1e9):
        send("/machines", machines=[{"id": "m", "speed": 1}])
        send("/assign", task_id="first", task={"type": "x"})
        compact(store, SKEWED_POOL)
        with patch.object(submitting, "_prepare", prepare_and_finish):
            send("/workflows", id="large", tasks=[{"id": str(n), "type": "x"} for n in range(201)])
    compact(store, SKEWED_POOL)


def _fill(client, store):
    def send(path, **body):
        post(client, f"{path}?pool={POOL}", **body)

    def report(kind, workflow, task, time, **more):
        ids = {"workflow_id": workflow, "task_id": task}
        send("/events", events=[{"type": f"task_{kind}", **ids, "time": time, **more}])

    big = {"id": "big", "speed": 4, "slots": 2, "labels": ["gpu"], "bandwidth": 10}
    machines = [big, {"id": "small", "available_until": 1e6}, {"id": "lost"}]
    send("/machines", machines=machines, clock="virtual")
    second = {"id": "b", "type": "y", "parents": ["a"], "inputs": [{"size": 5, "task_id": "a"}]}
    tasks = [{"id": "a", "workload": 8, "type": "x", "labels": ["gpu"]}, second]
    for name in WORKFLOWS[:3]:
        plan = {"assignments": [{"task_id": "b", "machine_id": "small"}]}
        send("/workflows", id=name, tasks=tasks, open=name == "growing", plan=plan)
        send("/assign", workflow_id=name, task_id="a")
    compact(store, POOL)
    report("finished", "done", "a", 3)
    report("finished", "done", "b", 9, machine_id="small", started_at=4, run_time=4)
    report("failed", "growing", "a", 10)
    report("finished", "growing", "a", 14, machine_id="big", started_at=11)
    send("/tasks", workflow_id="growing", tasks=[{"id": "c", "parents": ["a"]}])
    offers = [{"workflow_id": "growing", "task_id": name, "candidates": ["small"]} for name in "bc"]
    send("/assign/batch", tasks=offers, defer=True)
    ends = [
        {"type": "workflow_cancelled", "workflow_id": "cancelled"},
        {"type": "machine_lost", "machine_id": "lost"},
    ]
    send("/events", events=ends)
    compact(store, POOL)
    send("/assign", task_id="late", task={"type": "x"}, time=15)
    report("started", "late", "late", 16)


def _make(data_dir, redis_url):
    tiny = Architecture(members=1, actor_hidden=4, critic_hidden=4)
    publish(data_dir / "tiny", scrambled_networks(tiny))
    learned = Model.load(data_dir / "tiny")
    shutil.rmtree(data_dir / "tiny")
    app = create_app(Settings(data_dir=data_dir, redis_url=redis_url, learner="external"))
    with TestClient(app) as client:
        store = app.state.scheduler.store
        models = PoolModels(data_dir, Model.load(), store)
        models.publish(POOL, learned, learned.weights, {"candidate_over_eft": 0.9})
        models.write(POOL, Progress(store_id=store.id, cursor=1, windows=3))
        _fill(client, store)
        post(client, f"/models/pin?pool={POOL}", version=2)
        _fill_skewed(client, store)
        _fill_shared(client, store)
        seen = answers(client), skewed_answers(client), shared_answers(client)
        return _without_forecasts([*seen])


def main(folder):
    seen = {}
    seen["sqlite"], seen["sqlite, skewed"], seen["sqlite, shared"] = _make(folder / "sqlite", None)
    back_up(folder.with_name(f"backup-{folder.name}"), folder / "sqlite", None)
    (folder / "sqlite" / "server.lock").unlink()
    with closing(sqlite3.connect(folder / "sqlite" / "journal.sqlite3")) as db:
        db.execute("VACUUM")
    with tempfile.TemporaryDirectory() as scratch:
        server = RedisServer(Path(scratch))
        try:
            seen["redis"], seen["redis, skewed"], seen["redis, shared"] = _make(
                Path(scratch), server.url
            )
            with redis.Redis.from_url(server.url) as client:
                client.save()
        finally:
            server.kill()
        shutil.copy(Path(scratch) / "dump.rdb", folder)
    (folder / "answers.json").write_text(json.dumps(seen, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
