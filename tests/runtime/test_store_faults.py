import resource
import signal
import socket
import sys
from contextlib import contextmanager
from itertools import count

import psutil
import pytest
import redis
from fastapi.testclient import TestClient

from service.api.app import create_app
from service.settings import Settings
from support.processes import metric, post, wait_for

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs prlimit")


@contextmanager
def paused(redis_server, server, folder):
    redis_server.process.send_signal(signal.SIGSTOP)
    yield
    redis_server.process.send_signal(signal.SIGCONT)


@contextmanager
def restarted(redis_server, server, folder):
    redis_server.kill()
    yield
    redis_server.start()


@contextmanager
def out_of_memory(redis_server, server, folder):
    with redis.Redis.from_url(redis_server.url) as client:
        client.config_set("maxmemory", 1)
        yield
        client.config_set("maxmemory", 0)


@contextmanager
def no_room_for(pid, files):
    """Its files cannot grow, which is what a full disk comes to."""
    process, unlimited = psutil.Process(pid), resource.RLIM_INFINITY
    process.rlimit(resource.RLIMIT_FSIZE, (max(f.stat().st_size for f in files) + 99, unlimited))
    yield
    process.rlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))


def redis_disk_full(redis_server, server, folder):
    return no_room_for(redis_server.process.pid, redis_server.folder.rglob("*.aof"))


def sqlite_disk_full(redis_server, server, folder):
    return no_room_for(server.process.pid, folder.glob("journal.sqlite3*"))


@pytest.mark.parametrize(
    "fault",
    [
        paused,
        restarted,
        out_of_memory,
        pytest.param(redis_disk_full, marks=linux_only),
        pytest.param(sqlite_disk_full, marks=linux_only),
    ],
)
def test_a_fault_is_a_503_and_heals_without_a_restart(start_server, redis_server, tmp_path, fault):
    flags = ["--policy", "eft"]
    flags += [] if fault is sqlite_disk_full else ["--redis-url", redis_server.url]
    server = start_server(*flags)
    server.post("/machines", machines=[{"id": "m"}])

    def ask(number):
        """It applies several events before it writes."""
        tasks = [{"workflow_id": str(number), "task_id": name, "task": {}} for name in "ab"]
        return server.client.post("/assign/batch", json={"tasks": tasks})

    assert ask(0).status_code == 200
    with fault(redis_server, server, tmp_path / "data"):
        # Redis takes a write into memory before it finds its disk full.
        number, refused = next((n, r) for n in count(1) if (r := ask(n)).is_error or n > 99)
        for response in (refused, ask(number), server.client.get("/readyz")):
            assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
            assert response.json()["code"] == "store_unavailable"
        assert [server.client.get(path).status_code for path in ("/healthz", "/")] == [200, 200]
        assert metric(server.client, "raise_store_up") == 0
    wait_for(lambda: server.client.get("/readyz").is_success, "readiness")
    assert server.status()["assignments"] in (2 * number, 2 * number + 2)
    answers = [ask(each).json()["assignments"] for each in range(number + 1)]
    numbers = [each["assignment_id"] for answer in answers for each in answer]
    assert numbers == [f"a{each + 1}" for each in range(2 * number + 2)]
    assert metric(server.client, "raise_assignments_total") == len(numbers)
    assert server.log.read_text().count("answering 503") == 1
    server.kill()
    server = start_server(*flags)
    assert [ask(each).json()["assignments"] for each in range(number + 1)] == answers


def test_while_redis_hangs_no_request_waits_for_it(start_server, redis_server):
    server = start_server("--policy", "eft", "--redis-url", redis_server.url)
    server.post("/machines", machines=[{"id": "m"}])
    with paused(redis_server, server, None):
        wait_for(lambda: metric(server.client, "raise_store_up") == 0, "the server to notice")
        for name in "abc":
            response = server.client.post("/assign", json={"task_id": name, "task": {}})
            assert response.status_code == 503
    wait_for(lambda: server.client.get("/readyz").is_success, "readiness")
    # A write that had been sent would have landed on waking.
    assert server.status()["assignments"] == 0


def test_a_redis_that_comes_back_empty_is_filled_again_by_sync(start_server, redis_server):
    server = start_server("--policy", "eft", "--redis-url", redis_server.url)
    server.post("/machines", machines=[{"id": "old"}])
    with redis.Redis.from_url(redis_server.url) as client:
        client.flushall()
        state = {"machines": [{"id": "new"}], "workflows": []}
        wait_for(lambda: server.client.post("/sync", json=state).is_success, "a sync")
        assert [machine["id"] for machine in server.status()["machines"]] == ["new"]
        wait_for(lambda: client.hget("raise:meta", "format") == b"1", "the format's version")


def test_sync_mends_a_redis_that_has_lost_its_latest_writes(start_server, redis_server):
    server = start_server("--policy", "eft", "--redis-url", redis_server.url)
    state = {"machines": [{"id": "m"}], "workflows": [{"id": "w", "tasks": [{"id": "a"}]}]}
    server.post("/machines", machines=state["machines"])
    server.post("/sync", **state)
    with redis.Redis.from_url(redis_server.url) as client:
        (_, first), _ = client.xrange("raise:journal:default")
        client.delete("raise:journal:default")
        client.xadd("raise:journal:default", first, "1-0")
        client.hset("raise:pools", "default", 1)
    assert server.post("/sync", **state)["changes"] == 1
    assert server.post("/assign", workflow_id="w", task_id="a")["machine_id"] == "m"
    assert "has lost the latest entries" in server.log.read_text()


def test_a_pool_can_be_deleted_to_make_room(start_server, redis_server):
    server = start_server("--policy", "eft", "--redis-url", redis_server.url)
    server.post("/machines", machines=[{"id": "m"}])
    with out_of_memory(redis_server, server, None):
        assert server.client.get("/readyz").status_code == 503
        assert server.client.delete("/pool?pool=default").json() == {"deleted": True}


def test_a_damaged_pool_does_not_take_the_others_down(store, redis_url, tmp_path):
    store.append("damaged", 1, b"not JSON")
    settings = Settings(data_dir=tmp_path / "data", redis_url=redis_url, policy="eft")
    with TestClient(create_app(settings)) as client:
        post(client, "/machines", machines=[{"id": "m"}])
        assert "entry 1" in client.get("/status?pool=damaged").json()["detail"]
        assert metric(client, "raise_pools_unreadable") == metric(client, "raise_store_up") == 1
        client.delete("/pool?pool=damaged")
        post(client, "/machines?pool=damaged", machines=[{"id": "m"}])
        assert metric(client, "raise_pools_unreadable") == 0


def test_sigterm_lets_a_request_under_way_finish(start_server):
    server = start_server("--policy", "eft")
    body = b'{"machines": [{"id": "late"}]}'
    head = b"POST /machines HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"

    def refuses_connections():
        with socket.socket() as newcomer:
            return newcomer.connect_ex(("127.0.0.1", server.port))

    with socket.create_connection(("127.0.0.1", server.port)) as caller:
        caller.sendall(head + b"Content-Length: %d\r\n\r\n%s" % (len(body), body[:5]))
        server.status()
        server.process.terminate()
        wait_for(refuses_connections, "the port to close")
        caller.sendall(body[5:])
        assert caller.recv(1000).startswith(b"HTTP/1.1 200")
    server.process.wait(timeout=60)
    assert start_server("--policy", "eft").status()["machines"][0]["id"] == "late"
