"""What must always hold when engines share a pool, over generated events, on the real app.

`SEEDS=0:500` makes it a long run. The checks of each answer are in `support.ledger` and
`support.engines`.
"""

import os
import random
import time
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest

from service.api.app import create_app
from service.core import archive
from service.scheduling.filters import first_suitable
from service.settings import Settings
from service.storage import journaled_pool
from service.storage.formats.snapshots import encode_snapshot
from service.storage.recovery import compact
from support.direct_client import DirectClient
from support.ledger import GIB, MACHINES
from support.restoring import assert_deeply_equal
from support.shared_cluster import UNIX_TIME, SharedCluster

SEEDS = range(*map(int, os.environ.get("SEEDS", "0:5").split(":")))
STEPS = 120


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    settings = Settings(data_dir=tmp_path_factory.mktemp("data"), learner="off")
    with closing(DirectClient(create_app(settings))) as client:
        yield client


class Served:
    """A new pool, with a transcript of its answers."""

    def __init__(self, client, name="p"):
        self.client, self.name = client, name
        self.scheduler = client.scheduler
        self.transcript = []
        client.request("DELETE", f"/pool?pool={name}")

    @property
    def pool(self):
        return self.scheduler.pool(self.name)

    def post(self, path, body):
        return self.client.request("POST", f"{path}?pool={self.name}", body)

    def send(self, path, body):
        status, answer = self.post(path, body)
        assert status == 200, (answer, path, body)
        self.transcript.append(answer)
        return answer

    def read(self, workflow_ids):
        paths = ["/workflows", *(f"/workflows/{each}" for each in workflow_ids)]
        return [self.client.request("GET", f"{path}?pool={self.name}") for path in paths]

    def validate(self):
        pool = self.pool
        pool.validate()
        pool.line.validate(partial(first_suitable, pool.forecast.table(pool.now)))

    def read_again_from_the_store(self):
        """As a restart does. Only who is present is kept, since that is in memory by design."""
        self.scheduler.pools.get(self.name)._start_again()
        assert self.pool


class Meddler:
    """Does between the steps what must make no difference to any later answer."""

    def __init__(self, served, cluster, seed):
        self.served, self.cluster, self.rng = served, cluster, random.Random(seed)

    def meddle(self):
        served = self.served
        actions = {served.validate: 8, self.read: 3, self.refuse: 3, self.restart: 1, bool: 5}
        self.rng.choices([*actions], [*actions.values()])[0]()

    def read(self):
        return self.served.read([*self.served.pool.running][-3:])

    def restart(self):
        served = self.served
        before, original = self.read(), served.pool
        if self.rng.random() < 0.7:
            compact(served.scheduler.store, served.name)
        served.read_again_from_the_store()
        assert served.pool is not original
        dict(served.pool.finished), dict(original.finished)
        assert_deeply_equal(served.pool, original)
        assert self.read() == before

    def refuse(self):
        """Spoil the end of a call that is otherwise sound."""
        served, engine = self.served, self.rng.choice(self.cluster.dispatching)
        body, pool = engine.body(), served.pool
        foreign = [w for w in pool.running.values() if w.engine not in (None, engine.name)]
        new = {"id": "new", "tasks": [{"id": "a", "resources": {"gpu": 1}}]}
        ids = {"workflow_id": "new", "task_id": "a"}
        extra = {"workflows": [new], "machines": [{"id": "extra"}]}
        faults = [
            {"ready": [{"workflow_id": "new", "task_id": "unknown"}]},
            {"ready": [ids | {"task": {"slots": 2}}]},
            {"ready": [ids | {"task_id": "b", "task": {}}]},
            {"events": [{"type": "machine_lost", "machine_id": "unknown"}]},
            {"events": [{"type": "task_started", **ids}]},
            {"events": [{"type": "task_started", **ids, "machine_id": "gpu4", "gpus": [0, 1]}]},
            {"tasks": [{"workflow_id": "new", "tasks": [{"id": "b"}]}]},
            *({"ready": [{"workflow_id": w.id, "task_id": w.tasks[0].id}]} for w in foreign[:2]),
        ]
        for part, items in (extra | self.rng.choice(faults)).items():
            body[part] = [*body.get(part, ()), *items]
        before = encode_snapshot(pool), served.scheduler.store.heads()
        assert served.post("/dispatch", body).status in (404, 409, 422), body
        assert served.pool is pool, "the pool was read again"
        assert (encode_snapshot(pool), served.scheduler.store.heads()) == before


def play(client, seed, monkeypatch, meddles):
    served, clock = Served(client), "wall" if seed % 2 else "virtual"
    monkeypatch.setattr(time, "time", lambda: UNIX_TIME)
    cluster = SharedCluster(seed, served.send, clock=clock)
    monkeypatch.setattr(time, "time", lambda: cluster.now)
    monkeypatch.setattr(journaled_pool, "time", SimpleNamespace(time=time.time, monotonic=float))
    meddler = Meddler(served, cluster, seed)
    # Some lines are longer than a cycle looks at.
    for _ in range(40 if seed % 7 == 3 else 0):
        cluster.rng.choice(cluster.engines).submit()
    for _ in range(STEPS):
        cluster.step()
        if meddles:
            meddler.meddle()
    cluster.drain()
    cluster.assert_all_that_can_has_run()
    assert not any(machine.queue for machine in served.pool.fleet.machines), "room has leaked"
    served.validate()
    return served.transcript


@pytest.mark.parametrize("seed", SEEDS)
def test_every_task_starts_once_and_fits_whatever_is_read_refused_or_restored(
    client, seed, monkeypatch
):
    meddled = play(client, seed, monkeypatch, meddles=True)
    # Nor must it matter that ended workflows are packed.
    monkeypatch.setattr(archive, "_UNPACKED_TASKS", 8)
    monkeypatch.setattr(archive, "_LARGEST_PACKED", 7)
    plain = play(client, seed, monkeypatch, meddles=False)
    for ours, theirs in zip(meddled, plain, strict=True):
        assert ours == theirs


WIDE = {
    "slots": ({"slots": 4}, {}),
    "memory": ({"resources": {"memory": 16 * GIB}}, {"resources": {"memory": 4 * GIB}}),
    "gpus": ({"resources": {"gpu": 4}}, {"resources": {"gpu": 1}}),
}


@pytest.mark.parametrize("hint", [{"workload": 10}, {}], ids=["known", "unknown"])
@pytest.mark.parametrize(
    ("need", "engine", "owner"), [("slots", 0, None), ("memory", 1, None), ("gpus", 1, "ann")]
)
def test_a_wide_task_starts_under_an_endless_stream_of_narrow_ones(
    client, need, engine, owner, hint
):
    wide, narrow = WIDE[need]
    cluster = SharedCluster(0, Served(client).send, [MACHINES[2]], names="pq")
    stream = cluster.engines[0]
    # So that the narrow tasks never all end at once.
    stream.run_time_factors = [0.7 + number / 163 for number in range(99)]
    job = None
    for turn in range(100):
        while len(stream.in_state("offered")) < 6:
            stream.submit([{"id": "t", **narrow, **hint}])
        if turn == 5:
            its_engine = cluster.engines[engine]
            job = its_engine.jobs[
                its_engine.submit([{"id": "t", **wide, **hint}], owner=owner), "t"
            ]
        cluster.settle()
        if job and job.state != "offered":
            return
        cluster.advance_to(cluster.next_moment())
    pytest.fail("it still waits")
