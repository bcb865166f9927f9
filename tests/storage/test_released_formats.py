"""Users have stores like these. Add a folder for a new format, and never change one."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from service.api.app import create_app
from service.policies.features.transition import Transition
from service.settings import Settings
from service.storage.base import FORMAT_VERSION
from service.storage.recovery import Recovery, compact
from service.storage.restore import restore
from simulator_client.bench.harness.redis_servers import RedisServer
from support.format_fixtures import (
    POOL,
    SHARED_POOL,
    SKEWED_POOL,
    answers,
    shared_answers,
    skewed_answers,
)
from support.processes import post


def assert_within(stored, now, place=""):
    """A later release may say more."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_within(value, now[key], f"{place}.{key}")
    elif isinstance(stored, list):
        for pair in zip(stored, now, strict=True):
            assert_within(*pair, place)
    else:
        assert now == (pytest.approx(stored) if isinstance(stored, float) else stored), place


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_a_released_store_opens_whole(version, kind, tmp_path, program):
    folder = shutil.copytree(
        Path(__file__).parent / f"fixtures/format-{version}", tmp_path / "copy"
    )
    with ExitStack() as stack:
        redis_url = None
        if kind == "redis":
            program("redis-server")
            server = RedisServer(folder, appendonly="no")
            stack.callback(server.kill)
            redis_url = server.url
        settings = Settings(data_dir=folder / kind, redis_url=redis_url, learner="off")
        first_run = stack.enter_context(ExitStack())
        client = first_run.enter_context(TestClient(create_app(settings)))
        store = client.app.state.scheduler.store
        stored = json.loads((folder / "answers.json").read_text())
        assert_within(stored[kind], answers(client))
        if version >= 2:
            assert_within(stored[f"{kind}, skewed"], skewed_answers(client))
            replayed = Recovery(store, SKEWED_POOL, from_oldest=True)
            assert replayed.catch_up()
            assert replayed.pool.clock_offsets.skew == -3
            assert replayed.pool.workflow("large").total_work == 201
        if version >= 3:
            assert_within(stored[f"{kind}, shared"], shared_answers(client))
            replayed = Recovery(store, SHARED_POOL, from_oldest=True)
            assert replayed.catch_up()
            assert [task.key for task in replayed.pool.line.tasks] == [("train", "b")]
            assert_the_line_goes_on(client)

        assert len(store.snapshots(POOL)) == 2
        older = Recovery(store, POOL, from_oldest=True)
        assert older.catch_up()
        assert older.pool.total_flowtime == 9
        assert [Transition.decode(data).votes for _, data in store.transitions(POOL, 0, 9)]
        answer = post(client, f"/assign?pool={POOL}", task_id="new", task={})
        assert (answer["assignment_id"], answer["model_version"]) == ("a6", 2)
        assert store.format_version() == version
        if version == 1:
            dispatched = dispatch_to_the_old_pool(client)
            assert store.format_version() == FORMAT_VERSION
            compact(store, POOL)
            first_run.close()
            client = stack.enter_context(TestClient(create_app(settings)))
            assert post(client, f"/dispatch?pool={POOL}")["assignments"] == dispatched
            assert_within(stored[kind]["/workflows/done"], answers(client)["/workflows/done"])
            answer = post(client, f"/assign?pool={POOL}", task_id="newer", task={})
            assert (answer["assignment_id"], answer["model_version"]) == ("a8", 2)


def dispatch_to_the_old_pool(client):
    machines = [{"id": "new", "slots": 2, "resources": {"gpu": 1}}]
    ready = [{"task_id": name, "task": {"resources": {"gpu": 1}}} for name in "xy"]
    answer = post(client, f"/dispatch?pool={POOL}", machines=machines, ready=ready)
    assert [(each["machine_id"], each["gpus"]) for each in answer["assignments"]] == [("new", [0])]
    return answer["assignments"]


def assert_the_line_goes_on(client):
    stopped = {"type": "task_cancelled", "workflow_id": "stopped", "task_id": "a"}
    post(client, f"/dispatch?pool={SHARED_POOL}", engine="two", events=[stopped])
    assignments = post(client, f"/dispatch?pool={SHARED_POOL}", engine="one")["assignments"]
    assert [(each["task_id"], each["gpus"]) for each in assignments] == [("a", [0]), ("b", [1])]


@pytest.mark.parametrize("version", [1, 3])
def test_a_released_backup_restores(version, tmp_path):
    fixtures = Path(__file__).parent / "fixtures"
    restore(fixtures / f"backup-format-{version}", tmp_path, None)
    stored = json.loads((fixtures / f"format-{version}/answers.json").read_text())
    with TestClient(create_app(Settings(data_dir=tmp_path, learner="off"))) as client:
        assert_within(stored["sqlite"], answers(client))
        if version >= 3:
            assert_within(stored["sqlite, shared"], shared_answers(client))
