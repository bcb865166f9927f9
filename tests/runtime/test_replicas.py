import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import count

import httpx2
import pytest

from raise_client import Client
from service.runtime.leases import PoolElsewhereError, SharedLeases
from service.storage.base import FencedError
from service.storage.opening import open_store
from support.processes import metric, post_until_answered, start_command, wait_for
from support.shared_cluster import SharedCluster

MACHINES = [{"id": "m1", "speed": 1}, {"id": "m2", "speed": 2}]


@pytest.fixture
def start_replica(start_server, redis_server, tmp_path):
    """Each has a folder of its own, as on another host."""
    numbers = count()
    return lambda *flags: start_server(
        "--redis-url", redis_server.url, "--data-dir", tmp_path / f"host{next(numbers)}", *flags
    )


def serves(server, pool):
    return server.client.get("/status", params={"pool": pool}).status_code == 200


@pytest.fixture
def http_client():
    with httpx2.Client(timeout=60, trust_env=False) as client:
        yield client


def test_pools_are_shared_out_and_taken_over(start_replica, http_client):
    """In the last pool, engines call `/dispatch`, and have answers outstanding at each change."""
    first, pools, answers = start_replica("--policy", "eft"), ["a", "b/é?", "c", "shared"], {}
    addresses = [first.url]
    send = partial(post_until_answered, http_client, addresses.copy, "shared")
    cluster = SharedCluster(3, send, names="pq")

    def dispatch_and_lose_the_answers():
        for _ in range(20):
            cluster.step()
        for engine in cluster.engines:
            engine.submit([{"id": "t", "resources": {"gpu": 1}}])
            engine.call(drops_answer=True)

    dispatch_and_lose_the_answers()
    for pool in pools[:-1]:
        with Client(first.url, pool=pool) as client:
            client.declare_machines(MACHINES)
            answers[pool] = client.assign(None, "t/1", task={})
    second = start_replica("--policy", "eft")
    addresses.append(second.url)
    wait_for(lambda: [metric(s.client, "raise_pools") for s in (first, second)] == [2, 2], "a half")
    assert metric(first.client, "raise_replicas") == 2
    moved = [pool for pool in pools if serves(second, pool)]
    assert len(moved) == 2
    assert not any(serves(first, pool) for pool in moved)
    assert second.status(moved[0])["pools"] == pools

    path = f"/workflows/t%2F1?pool={moved[0] if moved[0].isalpha() else moved[1]}"
    sent_on = first.client.get(path)
    assert (sent_on.status_code, sent_on.headers["Location"]) == (307, second.url + path)

    def ask_again(*urls):
        for pool in answers:
            with Client(urls, pool=pool, timeout=120, retries=500) as client:
                assert client.assign(None, "t/1", task={}) == answers[pool]

    ask_again(first.url)
    dispatch_and_lose_the_answers()
    first.kill()
    wait_for(
        lambda: metric(second.client, "raise_pools") == 4, "a takeover that no request asks for"
    )
    ask_again(first.url, second.url)
    dispatch_and_lose_the_answers()

    third = start_replica("--policy", "eft")
    addresses.append(third.url)
    second.process.terminate()
    ask_again(second.url, third.url)
    cluster.drain()
    cluster.assert_all_that_can_has_run()
    assert len(cluster.ledger.started) > 6


def test_a_paused_owner_cannot_write_when_it_wakes(start_replica):
    owner = start_replica("--policy", "eft")
    owner.post("/machines", machines=MACHINES)
    heir = start_replica("--policy", "eft")
    with ThreadPoolExecutor(1) as thread:
        long_poll = thread.submit(owner.client.post, "/dispatch", json={"wait": 300})
        wait_for(lambda: metric(owner.client, "raise_long_polls_open"), "the long poll")
        owner.process.send_signal(signal.SIGSTOP)
        wait_for(lambda: serves(heir, "default"), "the takeover")
        owner.process.send_signal(signal.SIGCONT)
        assert long_poll.result().headers["Location"].startswith(f"{heir.url}/dispatch")
    assert owner.client.post("/assign", json={"task_id": "t", "task": {}}).status_code == 307
    assert heir.post("/assign", task_id="u", task={})["assignment_id"] == "a1"


def test_the_store_itself_refuses_a_former_owner(redis_server, tmp_path):
    """As for one that was paused between its last look at its lease and its write."""
    with closing(open_store(tmp_path, redis_server.url)) as store:
        former, heir = (SharedLeases(store, f"http://127.0.0.1:{n}", str(n)) for n in (1, 2))
        store.append("p", 1, b"[]", lease=former.first_lease)
        former.heartbeat()
        with pytest.raises(PoolElsewhereError, match=":1 serves"):
            heir.claim("p")
        former.leave()
        lease = heir.claim("p")
        assert former.claim("p") == former.first_lease
        with pytest.raises(FencedError):
            store.append("p", 2, b"stale", lease=former.first_lease)
        with pytest.raises(FencedError):
            store.delete("p", former.first_lease)
        store.append("p", 2, b"new", lease=lease)
        assert store.entries("p", 1, 9) == [(2, b"new")]


def test_a_learner_on_another_host_reaches_every_replica(start_replica, redis_server, tmp_path):
    learning = ["--window", "16", "--set", "gate.enabled=false", "--set", "replay.windows=0"]
    replicas = [start_replica("--learner", "external", *learning) for _ in range(2)]
    for server, pool in zip(replicas, "ab", strict=True):
        server.post("/machines", pool, machines=MACHINES)
        for number in range(20):
            server.post("/assign", pool, task_id=str(number), task={"workload": number})
    command = ["learn", "--redis-url", redis_server.url, "--learner-cpu", "1", *learning]
    with start_command(*command, "--data-dir", tmp_path / "third host") as learner:
        try:
            for server, pool in zip(replicas, "ab", strict=True):
                wait_for(lambda s=server, p=pool: s.status(p)["model"]["version"] == 2, "a model")
        finally:
            learner.terminate()
    assert learner.returncode == 0
    replicas[0].post("/models/pin", "a", version=2)
    replicas[0].process.terminate()
    wait_for(lambda: serves(replicas[1], "a"), "the handover")
    assert replicas[1].post("/assign", "a", task_id="x", task={})["model_version"] == 2
    assert replicas[1].status("a")["model"]["pinned"]
    assert not [*tmp_path.rglob("*.safetensors")]


def test_one_learner_has_a_pool_at_a_time(redis_server, tmp_path):
    with (
        closing(open_store(tmp_path, redis_server.url)) as one,
        closing(open_store(tmp_path, redis_server.url)) as other,
    ):
        assert [store.reserve("job", 600) for store in (one, other, one)] == [True, False, True]
        assert one.reserve("job", 0.01)
        wait_for(lambda: other.reserve("job", 600), "it to lapse")
        assert not one.reserve("job", 600)
