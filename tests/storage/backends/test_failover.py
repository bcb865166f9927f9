"""A change of Redis's primary. `bench --suite failover` times it."""

from contextlib import ExitStack, closing

import pytest
import redis

from service.storage.backends.redis_url import parse_redis_url
from service.storage.backends.sentinels import Sentinels
from simulator_client.bench.harness.redis_servers import (
    OneAddress,
    Sentinel,
    free_port,
    primary_and_replica,
)
from support.processes import metric, run_command, wait_for


def assigned(server, name):
    """The task's assignment, as soon as the server gives one."""

    def ask():
        response = server.client.post("/assign", json={"task_id": name, "task": {}})
        assert response.status_code in (200, 503), response.text
        return response.is_success and response.json()["assignment_id"]

    return wait_for(ask, "an answer", seconds=60)


def test_the_server_follows_a_failover_behind_one_address(start_server, program, tmp_path):
    program("redis-server")
    with primary_and_replica(tmp_path) as (first, second), OneAddress(first) as proxy:
        server = start_server("--redis-url", proxy.url, "--learner", "external")
        server.post("/machines", machines=[{"id": "m"}])
        assert assigned(server, "before") == "a1"
        for number, (old, new) in enumerate([(first, second), (second, first)], 2):
            old.wait_until_copied()
            old.call("FAILOVER")
            wait_for(new.is_primary, "the failover")
            # Until the address moves, it leads to a replica.
            wait_for(lambda: server.client.get("/readyz").status_code == 503, "a refusal")
            proxy.target = new
            assert assigned(server, f"after {number}") == f"a{number}"
            assert server.client.get("/models").status_code == 200
        assert assigned(server, "before") == "a1"
        assert "lost the latest entries" not in server.log.read_text()


@pytest.mark.parametrize("cause", ["killed", "ordered"])
def test_the_server_follows_its_sentinels(start_server, program, tmp_path, cause):
    program("redis-server")
    with (
        primary_and_replica(tmp_path, password="redis-secret") as (first, second),
        Sentinel(first, "redis-secret", "other-secret") as sentinel,
    ):
        # The first Sentinel of the list is down.
        url = (
            f"redis+sentinel://:redis-secret@127.0.0.1:{free_port()},"
            f"127.0.0.1:{sentinel.port}/main/3?sentinel_password=other-secret"
        )
        server = start_server("--redis-url", url, "--policy", "eft")
        server.post("/machines", machines=[{"id": "m"}])
        assert assigned(server, "before") == "a1"
        first.wait_until_copied()
        if cause == "killed":
            first.kill()
        else:
            sentinel.order_a_failover()
        # The Sentinel names the old primary for a second more. If that one lives, it takes writes
        # and then loses them.
        wait_for(second.is_primary, "the promotion")
        assert (assigned(server, "after"), assigned(server, "before")) == ("a2", "a1")
        wait_for(lambda: f":{second.port}" in server.log.read_text(), "the server to move")
        with redis.Redis("127.0.0.1", second.port, 3, "redis-secret") as client:
            assert client.hget("raise:pools", "default") == b"3"
        assert "secret" not in server.log.read_text()

        unknown = run_command("learn", "--redis-url", url.replace("/main/", "/mian/"))
        assert unknown.returncode == 1
        assert "no primary named 'mian'" in unknown.stderr


def test_a_promotion_that_is_stuck_stops_writes_only_for_a_while(start_server, program, tmp_path):
    program("redis-server")
    with (
        primary_and_replica(tmp_path, password="a") as (first, second),
        Sentinel(first, "a", "b", failover_seconds=600) as sentinel,
    ):
        url = f"redis+sentinel://:a@127.0.0.1:{sentinel.port}/main?sentinel_password=b"
        server = start_server("--redis-url", url, "--policy", "eft")
        server.post("/machines", machines=[{"id": "m"}])
        second.call("ACL", "SETUSER", "default", "-slaveof", "-replicaof")
        sentinel.order_a_failover()
        wait_for(lambda: "changing its primary" in server.log.read_text(), "writes to stop")
        assert assigned(server, "after") == "a1"
        assert not second.is_primary()
        assert metric(server.client, "raise_store_up") == 1


def test_a_sentinel_that_has_missed_the_failover_is_not_believed(tmp_path, program):
    program("redis-server")
    with ExitStack() as stack:
        first, second = stack.enter_context(primary_and_replica(tmp_path, password="a"))
        # A Sentinel that cannot log in to the primary hears nothing from the others.
        stale = stack.enter_context(Sentinel(first, "wrong", "b"))
        informed = stack.enter_context(Sentinel(first, "a", "b"))
        hosts = f"127.0.0.1:{stale.port},127.0.0.1:{informed.port}"
        url = parse_redis_url(f"redis+sentinel://:a@{hosts}/main?sentinel_password=b")
        following, moves = stack.enter_context(closing(Sentinels(url))), []
        following.follow(lambda: moves.append(following.primary[1]))
        informed.order_a_failover()
        wait_for(lambda: moves, "the move", seconds=60)
        assert stack.enter_context(closing(Sentinels(url))).primary[1] == second.port
        only_stale = url._replace(sentinels=url.sentinels[:1])
        assert stack.enter_context(closing(Sentinels(only_stale))).primary[1] == first.port
    assert moves == [second.port]
