"""Input that is too much, too deep or too slow. The real servers have a cap on their memory."""

import json
import os
import resource
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from service.api import bodies
from service.api.json_shape import JsonShape
from service.core import commands
from support.processes import metric, post, wait_for

JSON = {"Content-Type": "application/json"}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs prlimit")


def cap_memory(server, more_mebibytes):
    """It limits the heap, and not addresses that threads merely reserve."""
    process = psutil.Process(server.process.pid)
    limit = process.memory_info().data + more_mebibytes * 2**20
    process.rlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))


def tasks(number, **fields):
    return [{"id": f"t{each}", **fields} for each in range(number)]


@linux_only
def test_a_pool_stops_at_its_limit_and_not_at_the_end_of_memory(start_server):
    server = start_server("--policy", "eft", "--max-unfinished-tasks", 50_000)
    server.post("/machines", machines=[{"id": "m"}])
    cap_memory(server, 300)
    answers = [
        server.client.post("/workflows", json={"id": str(number), "tasks": tasks(10_000)})
        for number in range(40)
    ]
    assert [answer.status_code for answer in answers] == [200] * 5 + [422] * 35
    assert answers[-1].json()["code"] == "limit_exceeded"
    assert "60,000 unfinished tasks" in answers[-1].json()["detail"]
    assert "--max-unfinished-tasks" in answers[-1].json()["detail"]
    assert metric(server.client, "raise_tasks_unfinished") == 50_000
    assert server.client.get("/readyz").status_code == 200


@linux_only
def test_a_server_that_runs_out_of_memory_says_so_and_is_not_ready(start_server):
    server = start_server("--policy", "eft")
    server.post("/workflows", id="first", tasks=tasks(10_000))
    server.client.get("/readyz")
    cap_memory(server, 4)
    refused = server.client.post("/workflows", json={"id": "w", "tasks": tasks(200_000)})
    for response in (refused, server.client.get("/readyz")):
        assert (response.status_code, response.json()["code"]) == (503, "out_of_memory")
    cap_memory(server, 1000)
    assert server.client.get("/readyz").status_code == 200
    assert server.status()["workflows"]["running"] == 1


def test_the_task_limit_refuses_new_work_on_every_route_but_never_an_event(open_client):
    client = open_client(policy="eft", max_unfinished_tasks=3)
    post(client, "/machines", machines=[{"id": "m"}])
    post(client, "/workflows", id="w", open=True, tasks=tasks(3))
    before, new = client.get("/status").json(), {"task_id": "new", "task": {}}
    state = {"machines": [{"id": "m"}], "workflows": [{"id": "other", "tasks": tasks(4)}]}
    for path, body in [
        ("/workflows", {"id": "other", "tasks": tasks(1)}),
        ("/workflows", {"id": "large", "tasks": tasks(999)}),
        ("/tasks", {"workflow_id": "w", "tasks": tasks(4)}),
        ("/assign", new),
        ("/assign", {**new, "workflow_id": "w"}),
        ("/assign/batch", {"tasks": [new]}),
        ("/sync", state),
    ]:
        assert "unfinished tasks in one pool" in client.post(path, json=body).json()["detail"]
    assert client.get("/status").json() == before

    post(client, "/workflows", id="w", open=True, tasks=tasks(3))
    post(client, "/workflows?pool=another", id="w", tasks=tasks(3))
    post(client, "/assign", workflow_id="w", task_id="t0", task={})
    about = {"workflow_id": "w", "task_id": "t0"}
    post(client, "/events", events=[{"type": "task_finished", **about}])
    post(client, "/assign", **new)
    # What has happened is never refused.
    post(client, "/events", events=[{"type": "task_reset", **about}])
    assert metric(client, "raise_tasks_unfinished", pool="default") == 4
    post(client, "/sync", **state)
    post(client, "/events", events=[{"type": "workflow_cancelled", "workflow_id": "other"}])
    assert metric(client, "raise_tasks_unfinished", pool="default") == 0


def test_few_tasks_with_many_references_are_limited_too(open_client, monkeypatch):
    monkeypatch.setattr(commands, "MAX_EDGES", 0)
    client = open_client(policy="eft", max_unfinished_tasks=10)
    heavy = tasks(1, inputs=[{"size": 1}] * 60)
    post(client, "/workflows", id="first", tasks=heavy)
    refused = client.post("/workflows", json={"id": "second", "tasks": heavy})
    assert "120 parents, inputs" in refused.json()["detail"]
    both = [{"id": name, "tasks": heavy} for name in ("first", "second")]
    state = {"machines": [{"id": "m"}], "workflows": both}
    assert "120 parents, inputs" in client.post("/sync", json=state).json()["detail"]
    post(client, "/sync", machines=state["machines"], workflows=both[1:])


@linux_only
def test_a_body_of_countless_items_is_refused_before_it_is_parsed(start_server):
    server = start_server("--policy", "eft")
    cap_memory(server, 200)
    for item in (b"[],", b"{},", b"0.5,", b'"ab",', b'{"a":[]},'):
        body = b'{"id": "w", "tasks": [%s0]}' % (item * (57 * 2**20 // len(item)))
        for path, code in (("/workflows", "limit_exceeded"), ("/models/pin", "body_too_large")):
            assert server.client.post(path, content=body, headers=JSON).json()["code"] == code
    few_enough = b'{"id": "w", "tasks": [%s0]}' % (b'"ab",' * 9_900_000)
    assert "in one list" in server.client.post("/workflows", content=few_enough, headers=JSON).text
    server.post("/machines", machines=[{"id": "m"}])


def test_a_body_in_utf_16_is_read_and_held_to_the_limits(open_client):
    client = open_client(policy="eft")
    for text, status in (('[{"id": "t"}]}', 200), ("[" * 100_000, 422)):
        body = ('{"id": "\u2200", "tasks": ' + text).encode("utf-16")
        assert client.post("/workflows", content=body, headers=JSON).status_code == status


@pytest.mark.parametrize("path", ["/workflows", "/events", "/plan", "/models/pin"])
@pytest.mark.parametrize("depth", [40, 900, 100_000])
@pytest.mark.parametrize(("opening", "closing"), [(b"[", b"]"), (b'{"a":', b"}")])
def test_deep_nesting_is_named(open_client, path, depth, opening, closing):
    body = b'{"tasks": %s0%s}' % (opening * depth, closing * depth)
    response = open_client(policy="eft").post(path, content=body, headers=JSON)
    assert (response.status_code, "nested more than 32 deep" in response.text) == (422, True)


def shape_of(value):
    """Its depth, and its numbers of lists, objects and commas."""
    if not isinstance(value, list | dict):
        return 0, 0, 0, 0
    inner = [shape_of(each) for each in (value.values() if isinstance(value, dict) else value)]
    depths, *counts = zip((0, 0, 0, 0), *inner, strict=True)
    own = isinstance(value, list), isinstance(value, dict), max(len(value) - 1, 0)
    return 1 + max(depths), *(sum(each) + more for each, more in zip(counts, own, strict=True))


TRICKY = st.text('"\\[]{},é', max_size=6)
VALUES = st.recursive(TRICKY, lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner))


@given(VALUES, st.integers(1, 9))
def test_brackets_in_text_do_not_count_wherever_the_body_is_cut(value, size):
    data, shape = json.dumps(value, ensure_ascii=False).encode(), JsonShape()
    for start in range(0, len(data), size):
        shape.add(data[start : start + size])
    assert (shape.deepest, shape.lists, shape.objects, shape.commas) == shape_of(value)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/events", {"events": [{"type": "x" * 100_000}]}),
        ("/assign", {"task_id": "t", "task": {"labels": [f"{n:4000}" for n in range(25)]}}),
        ("/assign/batch", {"tasks": [{"task_id": "t", "task": {"labels": ["é" * 4000] * 25}}]}),
        ("/assign", {"workflow_id": "w" * 4096, "task_id": "t"}),
        ("/assign", {"x" * 100_000: 1}),
        ("/" + "x" * 60_000, {}),
        ("/plan", {"tasks": [{"id": "t", "labels": ["x" * 4000] * 25}], "machines": []}),
    ],
    ids=["type", "labels", "batch", "id", "field", "path", "plan"],
)
def test_a_refusal_quotes_little_of_its_input(open_client, path, body):
    client = open_client(policy="eft")
    post(client, "/machines", machines=[{"id": "m"}])
    answer = client.post(path, json=body).json()
    detail = answer.get("unplaceable", [answer])[0]["detail"]
    assert 20 < len(detail) <= 1000


def test_a_shortened_refusal_keeps_its_advice(open_client):
    detail = open_client(policy="eft").get(f"/workflows/{'w' * 4096}").json()["detail"]
    assert detail.startswith("this pool has no workflow 'www")
    assert "POST /workflows first" in detail


HEAD = b"POST /machines HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
STALLS = {
    "in a body": (HEAD + b'Content-Length: 99\r\n\r\n{"machines"', b"408"),
    "in a chunk": (HEAD + b"Transfer-Encoding: chunked\r\n\r\n9\r\n{", b"408"),
    "in a head": (HEAD, b""),
    "after a refusal": (HEAD + b"Content-Length: 99999999999\r\n\r\n", b"413"),
}


def test_a_client_that_stalls_or_trickles_is_dropped(start_server, tmp_path, monkeypatch):
    shorter = "from service.api import bodies\nbodies.STALL_SECONDS = 5.0\n"
    (tmp_path / "sitecustomize.py").write_text(shorter)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    server = start_server("--policy", "eft")

    def answer_before_close(start, trickles):
        heard = b""
        with socket.create_connection(("127.0.0.1", server.port), timeout=1) as caller:
            for turn in range(100):
                try:
                    caller.sendall(b"x" * (trickles or turn == 1) if turn else start)
                    while part := caller.recv(9999):
                        heard += part
                    return heard
                except TimeoutError:
                    continue
                except ConnectionError:
                    return heard
        pytest.fail("the connection stays open")

    with ThreadPoolExecutor(9) as threads:
        heard = {
            name: threads.submit(answer_before_close, s, False) for name, (s, _) in STALLS.items()
        }
        trickling = threads.submit(answer_before_close, STALLS["in a body"][0], True)
        server.post("/machines", machines=[{"id": "m"}])
    for name, (_, status) in STALLS.items():
        assert heard[name].result()[len("HTTP/1.1 ") :][:3] == status, name
    assert b"request_timeout" in trickling.result()
    assert "Traceback" not in server.log.read_text()


def test_endless_headers_are_refused_and_unfinished_uploads_hold_up_no_other(start_server):
    server, padding = start_server("--policy", "eft"), b" " * 5 * 2**20
    assert server.client.get("/status", headers={"X": "x" * 2**16}).status_code == 200
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as caller:
        caller.sendall(HEAD + b"X: " + b"x" * 2**17)
        assert b"the headers are over 128 KiB" in caller.recv(999)

    with ExitStack() as stack:
        for _ in range(3):
            caller = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            caller.sendall(HEAD + b"Content-Length: 9999999\r\n\r\n" + padding)
        body = b'{"machines": [{"id": "m"}]}' + padding
        assert server.client.post("/machines", content=body, headers=JSON).status_code == 200
        assert metric(server.client, "raise_errors_total", code="request_timeout") == 0


def test_large_bodies_take_turns_and_small_ones_pass(open_client, monkeypatch):
    for name, size in (
        ("_LARGE_BYTES", 999),
        ("_HUGE_BYTES", 999),
        ("_LARGE_BYTES_IN_ALL", 70_000),
    ):
        monkeypatch.setattr(bodies, name, size)
    client, entered, released = open_client(policy="eft"), count(1), threading.Event()
    at_work, real = [], commands.declare_machines

    def held(*arguments):
        at_work.append(next(entered))
        assert released.wait(60)
        return real(*arguments)

    monkeypatch.setattr(commands, "declare_machines", held)
    body = b'{"machines": [{"id": "m"}]}' + b" " * 20_000
    with ThreadPoolExecutor(3) as threads:
        answers = [
            threads.submit(client.post, f"/machines?pool={pool}", content=body, headers=JSON)
            for pool in "abc"
        ]
        wait_for(lambda: len(at_work) == 2, "two of them")
        for number in range(20):
            post(client, "/workflows", id=str(number), tasks=tasks(1))
        fourth = client.post("/machines", content=body, headers=JSON)
        waited = at_work == [1, 2]
        released.set()
    assert waited
    assert (fourth.json()["code"], fourth.headers["Retry-After"]) == ("server_busy", "1")
    assert [answer.result().status_code for answer in answers] == [200] * 3
    assert client.post("/machines", content=body, headers=JSON).status_code == 200


def test_head_is_answered_wherever_get_is(start_server):
    server = start_server("--policy", "eft", "--api-key", "full", "--read-key", "look")
    key = {"Authorization": "Bearer look"}
    for path, headers in [("/healthz", {}), ("/readyz", {}), ("/metrics", key), ("/status", key)]:
        response = server.client.head(path, headers=headers)
        assert (response.status_code, response.content) == (200, b"")
    assert server.client.head("/status").status_code == 401
    assert server.client.head("/assign", headers=key).status_code == 405
