"""`/dispatch` with `wait`. A test that would hang for the whole wait fails long before."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from service.api import bodies
from service.runtime import line_waker
from service.scheduling.next_engine import NextEngine
from service.scheduling.requests import dispatching
from support.calls import NODE, event, ids, work
from support.processes import metric, post, wait_for

PATIENCE = 60
# It makes a body large enough to be worked on in a thread.
MANY_LABELS = [f"label {n}" for n in range(2000)]


@pytest.fixture
def open_poll():
    """Starts a long poll, and returns its future once it waits."""
    threads = ThreadPoolExecutor(8)

    def start(client, **body):
        before = metric(client, "raise_long_polls_open")
        answer = threads.submit(client.post, "/dispatch", json={"wait": 2 * PATIENCE, **body})
        wait_for(lambda: answer.done() or metric(client, "raise_long_polls_open") > before, "it")
        return answer

    yield start
    threads.shutdown(wait=False)


def answer_of(poll):
    return poll.result(PATIENCE).json()


def test_a_call_returns_at_once_with_news_and_empty_after_its_wait(open_client):
    client = open_client(policy="eft")
    first = post(client, "/dispatch", machines=[NODE], wait=300, **work("w", 1))
    started = [event("task_started", first["assignments"][0])] * 2
    seconds = metric(client, "raise_dispatch_duration_seconds_sum")
    answer = post(client, "/dispatch", after=first["cursor"], events=started, wait=1)
    assert (answer["assignments"], answer["cursor"], len(answer["ignored"])) == ([], 1, 1)
    assert metric(client, "raise_dispatch_duration_seconds_count") == 2
    assert metric(client, "raise_dispatch_duration_seconds_sum") - seconds < 1


@pytest.mark.parametrize("labels", [[], MANY_LABELS], ids=["on the loop", "in a thread"])
def test_a_change_by_another_request_ends_the_wait(open_client, open_poll, labels):
    client = open_client(policy="eft")
    first = post(client, "/dispatch", machines=[NODE], **work("w", 2, slots=8))
    poll = open_poll(client, after=first["cursor"])
    post(client, "/machines", machines=[{"id": "new", "slots": 8, "labels": labels}])
    [placed] = answer_of(poll)["assignments"]
    assert placed["machine_id"] == "new"
    poll = open_poll(client, after=answer_of(poll)["cursor"])
    post(client, "/events", events=[event("task_cancelled", placed)])
    assert ids(answer_of(poll)["cancel"]) == [placed["task_id"]]
    assert metric(client, "raise_long_polls_open") == 0


def test_a_wait_outlasts_its_pools_creation_and_ends_with_its_deletion(open_client, open_poll):
    client = open_client(policy="eft")
    poll = open_poll(client)
    post(client, "/dispatch", machines=[NODE], **work("w", 1))
    assert ids(answer_of(poll)["assignments"]) == ["w0"]
    poll = open_poll(client, after=1)
    client.delete("/pool?pool=default")
    assert answer_of(poll)["code"] == "unknown_pool"


def test_time_alone_ends_a_wait_once_the_engine_ahead_is_silent(open_client, open_poll):
    client = open_client(policy="eft", engine_timeout=0.5)
    first = post(client, "/dispatch", engine="a", machines=[NODE], **work("a", 2, slots=8))
    post(client, "/events", events=[event("task_finished", first["assignments"][0])])
    poll = open_poll(client, engine="b", **work("b", 1, {"priority": -1}, slots=8))
    assert ids(answer_of(poll)["assignments"]) == ["b0"]


def test_an_engine_that_waits_keeps_its_turn_and_waits_cost_nothing(
    open_client, open_poll, monkeypatch
):
    client, looks, real = open_client(policy="eft"), [], dispatching.poll
    monkeypatch.setattr(dispatching, "poll", lambda *a: looks.append(a[2].engine) or real(*a))
    call = {"engine": "a", "clock": "virtual", "machines": [NODE], **work("a", 2, slots=8)}
    [running] = post(client, "/dispatch", **call)["assignments"]
    ahead, idle = open_poll(client, engine="a", after=1), open_poll(client, engine="idle")
    behind = open_poll(client, engine="b", **work("b", 1, {"priority": -1}, slots=8))
    for _ in range(20):
        client.get("/healthz")
    assert looks == ["a"]
    finish = [event("task_finished", running, time=1000)]
    assert post(client, "/dispatch", engine="b", events=finish)["assignments"] == []
    assert len(answer_of(ahead)["assignments"]) == 1
    assert not behind.done()
    assert "idle" not in looks
    client.delete("/pool?pool=default")
    assert [poll.result(PATIENCE).status_code for poll in (idle, behind)] == [404, 404]


@pytest.fixture
def crowd(open_client, open_poll):
    """Returns a client, the task that fills its pool, and the polls of four engines in turn."""

    def start(lookahead=0, **settings):
        client = open_client(policy="eft", **settings)
        call = {"engine": "first", "machines": [NODE], **work("first", 1, slots=8)}
        [running] = post(client, "/dispatch", **call)["assignments"]
        polls = {}
        for rank, name in enumerate("abcd"):
            offer = work(name, 1, {"priority": -rank}, slots=8)
            polls[name] = open_poll(client, engine=name, lookahead=lookahead, **offer)
        crowds.append((client, polls))
        return client, running, polls

    crowds = []
    yield start
    for client, polls in crowds:
        client.delete("/pool?pool=default")
        # The test client hangs if it is closed while an answer is under way.
        assert not wait(polls.values(), PATIENCE).not_done


def test_a_completion_wakes_only_the_engine_whose_turn_it_is(crowd, monkeypatch):
    monkeypatch.setattr(line_waker, "_FEW_ENGINES", 0)
    client, running, polls = crowd()
    looks, real = [], dispatching.poll
    monkeypatch.setattr(dispatching, "poll", lambda *a: looks.append(a[2].engine) or real(*a))
    post(client, "/events", events=[event("task_finished", running)])
    [running] = answer_of(polls["a"])["assignments"]
    post(client, "/events", events=[event("task_finished", running)])
    assert ids(answer_of(polls["b"])["assignments"]) == ["b0"]
    assert looks == ["a", "b"]


def test_a_crowd_gets_the_room_that_was_kept_for_an_engine_that_falls_silent(crowd):
    client, running, polls = crowd(engine_timeout=0.5)
    post(client, "/dispatch", engine="gone", **work("gone", 1, {"priority": 1}, slots=8))
    post(client, "/events", events=[event("task_finished", running)])
    assert ids(answer_of(polls["a"])["assignments"]) == ["a0"]


def test_a_call_that_was_never_woken_still_learns_when_to_ask_again(crowd):
    client, running, polls = crowd()
    scheduler = client.app.state.scheduler
    post(client, "/dispatch", engine="away", **work("away", 1, {"priority": 1}, slots=8))
    post(client, "/events", events=[event("task_finished", running)])
    due = wait_for(lambda: scheduler.line_waker.look_again_by("default"), "the shared cycle")
    scheduler.pools.long_polls.close()
    assert answer_of(polls["a"])["ask_again_by"] == due


def test_a_renewal_in_a_crowd_wakes_no_other_call_and_runs_no_shared_cycle(crowd, monkeypatch):
    client, _, _ = crowd()
    waker, cycles = client.app.state.scheduler.line_waker, []
    post(client, "/dispatch", engine="e", **work("e", 1, slots=8))
    wait_for(lambda: not waker._tasks, "the cycle after that offer")
    monkeypatch.setattr(line_waker, "next_engine", lambda *_: cycles.append("shared"))
    monkeypatch.setattr(dispatching, "poll", lambda *_: cycles.append("own"))
    post(client, "/dispatch", engine="e", wait=0.05)
    client.get("/status")
    assert cycles == []


def test_room_for_several_engines_reaches_them_all(crowd):
    client, _, polls = crowd()
    post(client, "/machines", machines=[{**NODE, "id": f"new{n}"} for n in range(4)])
    assert [len(answer_of(poll)["assignments"]) for poll in polls.values()] == [1] * 4


@pytest.mark.parametrize(("lookahead", "chosen"), [(1e-6, None), (0, "d")])
def test_an_engine_gets_its_task_even_if_the_shared_cycle_differs_from_its_own(
    crowd, monkeypatch, lookahead, chosen
):
    client, running, polls = crowd(lookahead)
    monkeypatch.setattr(line_waker, "next_engine", lambda *_: NextEngine(chosen))
    post(client, "/events", events=[event("task_finished", running)])
    assert ids(answer_of(polls["a"])["assignments"]) == ["a0"]


def test_a_large_call_gives_up_its_pool_and_its_budget_to_wait(open_client, open_poll, monkeypatch):
    for name, size in (
        ("_LARGE_BYTES", 999),
        ("_HUGE_BYTES", 999),
        ("_LARGE_BYTES_IN_ALL", 30_000),
    ):
        monkeypatch.setattr(bodies, name, size)
    client, machines = open_client(policy="eft"), [{**NODE, "labels": MANY_LABELS}]
    polls = [open_poll(client, machines=machines) for _ in range(3)]
    post(client, "/dispatch", machines=machines, **work("w", 1))
    assert [ids(answer_of(poll)["assignments"]) for poll in polls] == [["w0"]] * 3


def test_a_client_that_has_gone_gets_nothing_and_a_shutdown_answers_the_rest(
    start_server, open_poll
):
    server = start_server("--policy", "eft")
    first = server.post("/dispatch", machines=[NODE], **work("w", 2, slots=8))
    body = json.dumps({"after": first["cursor"], "wait": 300})
    head = f"Host: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", server.port)) as caller:
        caller.sendall(f"POST /dispatch HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        wait_for(lambda: metric(server.client, "raise_long_polls_open"), "the wait")
    wait_for(lambda: not metric(server.client, "raise_long_polls_open"), "its end", PATIENCE)
    server.post("/events", events=[event("task_finished", first["assignments"][0])])
    assert (server.status()["assignments"], server.status()["tasks_waiting"]) == (1, 1)
    poll = open_poll(server.client, engine="other")
    server.process.terminate()
    assert answer_of(poll)["assignments"] == []
    server.process.wait(PATIENCE)
    assert "Traceback" not in server.log.read_text()
