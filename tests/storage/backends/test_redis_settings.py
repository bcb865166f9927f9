"""A Redis that is set up wrongly, is full, or is managed by others, and wrong URLs."""

import pytest
from fastapi.testclient import TestClient

from service.api.app import create_app
from service.core.errors import SchedulerError
from service.runtime import store_monitor
from service.settings import Settings
from service.storage.backends.redis_url import parse_redis_url
from simulator_client.bench.harness.redis_servers import RedisServer
from support.processes import metric, post, run_command, wait_for


@pytest.mark.parametrize(
    ("policy", "words"),
    [("allkeys-lru", "may evict the journal"), ("volatile-lru", "a snapshot that is being")],
)
def test_a_redis_that_may_evict_our_keys_is_warned_of(
    redis_server, open_client, caplog, monkeypatch, policy, words
):
    monkeypatch.setattr(store_monitor, "_SECONDS_BETWEEN_WARNINGS", 0)
    open_client(redis_url=redis_server.url, policy="eft")
    assert not caplog.text
    redis_server.call("CONFIG", "SET", "maxmemory-policy", policy)
    wait_for(lambda: words in caplog.text, "the warning", seconds=30)
    assert caplog.text.count("maxmemory-policy noeviction") == 1


@pytest.mark.parametrize(("hidden", "warnings"), [(["CONFIG"], 2), (["CONFIG", "INFO"], 0)])
def test_a_managed_redis_needs_neither_config_nor_info(tmp_path, program, caplog, hidden, warnings):
    program("redis-server")
    flags = [part for name in hidden for part in ("--rename-command", name, "")]
    redis = RedisServer(tmp_path, *flags, "--maxmemory-policy", "allkeys-lfu", appendonly="no")
    try:
        settings = Settings(data_dir=tmp_path, redis_url=redis.url, policy="eft")
        with TestClient(create_app(settings)) as client:
            post(client, "/machines", machines=[{"id": "m"}])
    finally:
        redis.kill()
    assert [record.event for record in caplog.records] == ["store_unsafe"] * warnings


def test_a_server_starts_on_a_full_redis_so_that_a_pool_can_be_deleted(start_server, redis_server):
    flags = ("--redis-url", redis_server.url, "--learner", "off")
    server = start_server(*flags)
    for pool in ("large", "small"):
        server.post("/machines", pool, machines=[{"id": "m"}])
    empty = redis_server.call("INFO", "memory")["used_memory"]
    for number in range(40):
        server.post("/workflows", "large", id=str(number), tasks=long_ids(50))
    server.kill()
    redis_server.call("CONFIG", "SET", "maxmemory", empty + 4 * 2**20)

    server = start_server(*flags)
    refused = server.client.get("/readyz")
    assert (refused.status_code, "maxmemory" in refused.json()["detail"]) == (503, True)
    assert metric(server.client, "raise_store_up") == 0
    assert metric(server.client, "raise_journal_bytes", pool="large") > 4 * 2**20
    assert server.client.delete("/pool?pool=large").json() == {"deleted": True}
    wait_for(lambda: server.client.get("/readyz").is_success, "readiness")
    assert server.post("/assign", "small", task_id="t", task={})["machine_id"] == "m"


def long_ids(count):
    return [{"id": f"{number:4000}"} for number in range(count)]


def test_a_server_starts_on_a_redis_that_others_have_filled(redis_server, open_client):
    redis_server.call("CONFIG", "SET", "maxmemory", 1)
    client = open_client(redis_url=redis_server.url, policy="eft")
    assert client.get("/readyz").status_code == 503
    redis_server.call("CONFIG", "SET", "maxmemory", 0)
    wait_for(lambda: client.get("/readyz").is_success, "readiness")


@pytest.mark.parametrize("command", [["serve", "--port", 0], ["learn"], ["backup", "file"]])
def test_a_mistyped_option_gets_one_line(redis_server, tmp_path, command):
    url = f"{redis_server.url}?socket_timout=3".replace("//", "//:secret@")
    result = run_command(*command, "--redis-url", url, cwd=tmp_path)
    [line] = result.stderr.splitlines()
    assert "'socket_timout'; did you mean 'socket_timeout'?" in line
    assert (result.returncode, "secret" in line) == (1, False)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("redis://127.0.0.1?db=first", "'db'"),
        ("redis://127.0.0.1?socket_timeout=soon", "'socket_timeout'"),
        ("redis://127.0.0.1?socket_timeout=-1", "'socket_timeout'"),
        ("redis://127.0.0.1?ssl=true", "rediss://"),
        ("redis://127.0.0.1?ssl_cert_reqs=none", "rediss://"),
        ("rediss://127.0.0.1?ssl_cert_reqs=nope", "'ssl_cert_reqs'"),
        ("redis://127.0.0.1?parser_class=fast", "'parser_class'"),
        ("redis://127.0.0.1?credential_provider=x", "'credential_provider'"),
        ("redis://127.0.0.1?connection_class=x", "'connection_class'"),
        ("redis://127.0.0.1?sentinel_password=secret", "'sentinel_password'"),
        ("redis://:12?secret=x@127.0.0.1", "percent-encode"),
        ("redis://:secret/x@127.0.0.1", "percent-encode"),
        ("redis://:12#secret@127.0.0.1", "percent-encode"),
        ("127.0.0.1:6379", "redis://:PASSWORD@HOST"),
        ("redis+sentinel://:secret@127.0.0.1:26379", "/NAME"),
        ("redis+sentinel://127.0.0.1:port/main", "/NAME"),
        ("redis+sentinel://127.0.0.1/main/first", "/NAME"),
        ("redis+sentinel://127.0.0.1/main?sentinel_pasword=secret", "'sentinel_password'?"),
    ],
)
def test_a_wrong_url_is_refused_without_its_password(url, words):
    if "@" not in url:
        url = url.replace("//", "//:secret@")
    with pytest.raises(SchedulerError) as refusal:
        parse_redis_url(url)
    assert words in refusal.value.detail
    assert "secret" not in refusal.value.detail


def test_a_url_of_sentinels_is_read():
    url = parse_redis_url("rediss+sentinel://me:a%2Fb@one,[::1]:7/my%20set/2?sentinel_password=c")
    assert (url.sentinels, url.primary_name) == ([("one", 26379), ("::1", 7)], "my set")
    assert {"username": "me", "password": "a/b", "db": 2}.items() <= url.options.items()
    assert (url.sentinel_options["password"], url.sentinel_options.get("db")) == ("c", None)
    assert url.options["connection_class"] is url.sentinel_options["connection_class"]


def test_options_that_other_programs_need_do_no_harm(redis_server, open_client):
    options = "decode_responses=True&protocol=3&max_connections=50&health_check_interval=9"
    client = open_client(redis_url=f"{redis_server.url}?{options}", policy="eft")
    post(client, "/machines", machines=[{"id": "m"}])
    assert client.get("/status").json()["pools"] == ["default"]
