import os

import pytest

from simulator_client.bench.frame import Options
from simulator_client.bench.harness.connection import Request
from simulator_client.bench.harness.servers import Service
from simulator_client.bench.operations.memory import POOL, ROWS, growth, replay
from support.marks import long

TASKS_KEPT = 200
# As `sitecustomize`, it runs when each of the server's processes starts.
SMALL_RETENTION = f"""
from service.core.pool import Pool
Pool.__init__.__defaults__ = ({TASKS_KEPT}, *Pool.__init__.__defaults__[1:])
"""


@pytest.mark.parametrize("kind", ["SQLite", pytest.param("Redis", marks=long)])
def test_a_replay_trims_its_journal_and_bounds_its_memory(kind, tmp_path, monkeypatch, program):
    if kind == "Redis":
        program("redis-server")
    (tmp_path / "sitecustomize.py").write_text(SMALL_RETENTION)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with Service(kind, ("--snapshot-every", "16", "--window", "128")) as service:
        rows = replay(service, Options(workflows=54))
        first, last = (
            service.connect(POOL).send(Request(f"/workflows/{id}"))[0]
            for id in ("montage:25-0", "inspiral:30-53")
        )
    assert (first, last) == (404, 200), "the pool should have forgotten its first workflow"
    assert len(rows) == ROWS
    assert rows[-1]["assignments"] >= 1500
    assert rows[-1]["oldest entry"] > 1
    assert any(row["learner"] for row in rows)
    # The learner and the store have not levelled off in so short a run.
    server, *_ = growth(kind, rows, TASKS_KEPT)
    assert server.met, server


@pytest.mark.parametrize("leaking", [None, "server", "learner", "snapshots' process", "store"])
def test_a_part_that_grows_on_misses_its_bound(leaking):
    parts = ("server", "learner", "snapshots' process", "store")
    rows = [
        {"assignments": 30 * n, **{p: 20 * (n if p == leaking else min(n, 7)) for p in parts}}
        for n in range(1, ROWS + 1)
    ]
    assert [figure.met for figure in growth("", rows, 200)] == [p != leaking for p in parts]
    assert list(growth("", rows, 300)) == []
