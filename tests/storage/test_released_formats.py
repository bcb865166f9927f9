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
from service.storage.recovery import Recovery
from service.storage.restore import restore
from simulator_client.bench.harness.redis_servers import RedisServer
from support.format_fixtures import POOL, SKEWED_POOL, answers, skewed_answers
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


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION))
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
        app = create_app(Settings(data_dir=folder / kind, redis_url=redis_url, learner="off"))
        client, store = stack.enter_context(TestClient(app)), app.state.scheduler.store
        stored = json.loads((folder / "answers.json").read_text())
        assert_within(stored[kind], answers(client))
        if version >= 2:
            assert_within(stored[f"{kind}, skewed"], skewed_answers(client))
            replayed = Recovery(store, SKEWED_POOL, from_oldest=True)
            assert replayed.catch_up()
            assert replayed.pool.clock_offsets.skew == -3
            assert replayed.pool.workflow("large").total_work == 201

        assert len(store.snapshots(POOL)) == 2
        older = Recovery(store, POOL, from_oldest=True)
        assert older.catch_up()
        assert older.pool.total_flowtime == 9
        assert [Transition.decode(data).votes for _, data in store.transitions(POOL, 0, 9)]
        answer = post(client, f"/assign?pool={POOL}", task_id="new", task={})
        assert (answer["assignment_id"], answer["model_version"]) == ("a6", 2)
        assert store.format_version() == version


def test_a_backup_of_the_first_format_restores(tmp_path):
    fixtures = Path(__file__).parent / "fixtures"
    restore(fixtures / "backup-format-1", tmp_path, None)
    stored = json.loads((fixtures / "format-1/answers.json").read_text())["sqlite"]
    with TestClient(create_app(Settings(data_dir=tmp_path, learner="off"))) as client:
        assert_within(stored, answers(client))
