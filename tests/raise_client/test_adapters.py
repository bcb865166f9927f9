"""The adapter kit, against a real service."""

import logging
import random
import re
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

import raise_client
from raise_client import ConfigurationError, UnavailableError
from raise_client.adapters import Cancel, Session, Settings, Start, _session, _stalls
from support.processes import wait_for

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples" / "own_engine.py"


@pytest.fixture
def begin(service, pool, monkeypatch):
    monkeypatch.setattr(_session, "_FIRST_RETRY", 0.01)
    monkeypatch.setattr(_session, "_LAST_RETRY", 0.02)
    with ExitStack() as sessions:

        def begin(engine="engine", machines=("m",), url=None, **settings):
            settings = {"timeout": 60, **settings}
            session = Session(Settings(url or service.url, pool=pool, engine=engine, **settings))
            for name in machines:
                session.set_machine({"id": name})
            session.start(wait=True)
            sessions.callback(session.close)
            return session

        yield begin


def submit(session, *keys, workflow=None, **description):
    with session.batch():
        added = session.add_workflow(workflow)
        tasks = [session.add_task(added, key, **description) for key in keys]
        for task in tasks:
            session.offer(task)
    return tasks


def orders(session):
    return wait_for(lambda: session.take_orders(wait=1), "an order")


def statuses(api):
    return {each["id"]: each["status"] for each in api.workflows()["workflows"]}


def test_a_long_poll_brings_the_room_that_another_engine_frees(begin, api):
    first, second = begin("first"), begin("second", machines=())
    [held] = submit(first, "a")
    assert [order.machine_id for order in orders(first)] == ["m"]
    [waiting] = submit(second, "b")
    wait_for(lambda: api.status()["tasks_waiting"] and second._is_polling, "it to wait")
    assert not second.take_orders()
    first.finished(held)
    [start] = orders(second)
    assert (start.task, start.machine_id, [*second.machines]) == (waiting, "m", ["m"])


def test_an_engine_that_can_start_nothing_says_why(begin, api, monkeypatch, caplog):
    monkeypatch.setattr(_stalls, "_SECONDS_TO_FIRST_WARNING", 0.05)
    monkeypatch.setattr(_session, "_SECONDS_BETWEEN_READS", 0.02)
    first, second = begin("first"), begin("second", machines=())
    submit(first, "a")
    orders(first)
    submit(first, "beside a running task")
    submit(second, "b")
    wait_for(lambda: len(caplog.messages) > 1, "two warnings")
    for message in caplog.messages:
        assert message.endswith("'b' waits: it needs 1 slot to come free, as on 'm'")


def test_an_operators_cancel_reaches_a_quiet_engine_and_keeps_the_room(begin, api):
    session = begin()
    running, waiting = submit(session, "a", "b", workflow="w")
    orders(session)
    api.report([{"type": "workflow_cancelled", "workflow_id": "w"}])
    assert {*orders(session)} == {Cancel(running), Cancel(waiting)}
    assert api.status()["machines"][0]["queued"] == 1
    session.cancelled(running)
    session.cancelled(waiting)
    wait_for(lambda: not api.status()["machines"][0]["queued"], "the room to come free")
    assert not session.tasks


def test_only_a_workflow_that_ends_in_a_finish_or_a_skip_counts_as_finished(begin, api):
    session = begin()
    for name, end in {"cancelled": session.cancelled, "finished": session.skipped}.items():
        done, left = submit(session, f"{name} 1", f"{name} 2", workflow=name)
        session.finished(done, "m")
        end(left)
    submit(session, "unfinished", workflow="left behind")
    session.close()
    expected = {"cancelled": "cancelled", "finished": "finished", "left behind": "cancelled"}
    assert statuses(api) == expected


def test_a_task_that_fits_nowhere_comes_back_but_one_behind_a_cordon_waits(begin, api):
    session = begin()
    submit(session, "wide", slots=2)
    [start] = orders(session)
    assert start.machine_id is None
    assert "fewer than its 2 slots" in start.refusal
    api.report([{"type": "machine_cordoned", "machine_id": "m"}])
    [narrow] = submit(session, "narrow", workflow="w")
    wait_for(lambda: "w" in statuses(api), "the offer")
    api.report([{"type": "machine_uncordoned", "machine_id": "m"}])
    assert [(order.task, order.machine_id) for order in orders(session)] == [(narrow, "m")]


def test_odd_values_are_left_out_and_refuse_nothing(begin, api, caplog):
    session = begin()
    odd = {"workload": float("nan"), "size": -1, "resources": {"queue": "long", "disk": 0}}
    submit(session, "x" * 5000, "x" * 5001, "\udc80", workflow="w", type=("a", 1), **odd)
    assert orders(session)[0].machine_id == "m"
    assert len(api.workflow("w")["tasks"]) == 3
    submit(session, "y", labels=[7, ""], resources={"gpu": 1e9, "\n": 1})
    assert orders(session)[0].refusal
    with pytest.raises(ValueError, match="not a Unix time"):
        session.add_workflow(deadline=3600)
    assert not caplog.records


def test_an_id_that_is_taken_is_replaced(begin, api, caplog):
    session = begin()
    api.submit_workflow("w", [{"id": "theirs"}])
    api.dispatch(engine="other", ready=[{"workflow_id": "w", "task_id": "theirs"}])
    api.report([{"type": "task_finished", "workflow_id": "w", "task_id": "theirs"}])
    [task] = submit(session, "ours", workflow="w")
    assert orders(session)[0].machine_id == "m"
    assert task.workflow.id.startswith("w~")
    assert not caplog.records


def test_a_finished_workflows_id_can_be_used_again(begin, api):
    session = begin()
    for count in (1, 2):
        [task] = submit(session, "a", workflow="nightly")
        assert orders(session)[0].machine_id == "m"
        session.finished(task)
        wait_for(lambda n=count: [*statuses(api).values()] == ["finished"] * n, "the report")


def test_no_report_but_an_end_takes_back_a_cancel_that_waits(begin, api):
    session = begin()
    [task] = submit(session, "a", workflow="w")
    orders(session)
    api.report([{"type": "workflow_cancelled", "workflow_id": "w"}])
    wait_for(lambda: session._orders, "the cancel to arrive")
    session.stop()
    for report in (session.started, session.failed, session.offer):
        report(task)
    assert session.take_orders() == [Cancel(task)]


@pytest.mark.parametrize("has_arrived", [False, True])
@pytest.mark.parametrize("whole_workflow", [False, True])
def test_a_cancel_frees_the_room_of_an_order_that_was_never_taken(
    begin, api, has_arrived, whole_workflow
):
    session = begin()
    may_arrive, dispatch = threading.Event(), session._client.dispatch
    session._client.dispatch = lambda **call: (dispatch(**call), may_arrive.wait(120))[0]
    [task] = submit(session, "a")
    wait_for(lambda: api.status()["assignments"], "the assignment")
    if has_arrived:
        may_arrive.set()
        wait_for(lambda: task.machine_id, "its answer")
    if whole_workflow:
        session.cancel_workflow(task.workflow, still_running=True)
    else:
        session.cancelled(task, still_running=True)
    may_arrive.set()
    [later] = submit(session, "b")
    assert [(order.task, order.machine_id) for order in orders(session)] == [(later, "m")]
    assert session.workflows == [later.workflow]


def test_an_owner_takes_its_machines_from_an_engine_that_was_killed(begin, api):
    left = {"workflows": [{"id": "w", "tasks": [{"id": "a", "candidates": ["m"]}]}]}
    machines, ready = [{"id": "m"}, {"id": "gone"}], [{"workflow_id": "w", "task_id": "a"}]
    assert api.dispatch(engine="killed", machines=machines, ready=ready, **left)["assignments"]
    session = begin(owns_machines=True)
    submit(session, "b")
    assert orders(session)[0].machine_id == "m"
    assert [each["id"] for each in api.status()["machines"]] == ["m"]


def test_an_outage_hands_tasks_back_and_the_sync_loses_nothing(begin, start_server, pool, caplog):
    caplog.set_level(logging.INFO, "raise_client")
    server = start_server("--policy", "eft")
    session = begin(url=server.url)
    first, second = submit(session, "a", "b", workflow="during")
    assert [order.task for order in orders(session)] == [first]
    server.kill()
    assert orders(session) == [Start(second)]
    session.finished(first)
    session.finished(second, session.least_busy_machine(second))
    [running] = submit(session, "c", workflow="across")
    assert orders(session) == [Start(running)]
    session.placed(running, "m")

    server = start_server("--policy", "eft", "--data-dir", f"{server.log}.data", port=server.port)
    wait_for(lambda: session.has_control, "the sync")
    [later] = submit(session, "d", workflow="after")
    with raise_client.Client(server.url, pool=pool) as api:
        wait_for(lambda: api.status()["tasks_waiting"], "it to wait for the machine")
        assert statuses(api) == {"during": "finished", "across": "running", "after": "running"}
    session.finished(running)
    assert [(order.task, order.machine_id) for order in orders(session)] == [(later, "m")]
    assert caplog.text.count("cannot use the scheduling service") == 1
    server.kill()
    session.close()
    assert "did not hear how engine ended" in caplog.text


def test_a_hung_name_lookup_is_an_outage(begin, monkeypatch):
    released = threading.Event()

    def hang(*_, **__):
        released.wait(120)
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", hang)
    session = begin(timeout=0.01)
    [task] = submit(session, "a")
    assert orders(session) == [Start(task)]
    released.set()


@pytest.mark.parametrize("seed", range(4))
def test_the_pool_matches_the_mirror_after_any_reports_and_lost_calls(
    begin, api, seed, monkeypatch, caplog
):
    rng, faults, send = random.Random(seed), random.Random(seed), raise_client.Client._send
    session = begin(machines="abc", owns_machines=True)
    tasks, is_faulty = [], True

    def send_or_lose(client, call):
        draw = faults.random() if is_faulty and client is session._client else 1
        answer = send(client, call) if draw > 0.03 else None
        if draw < 0.06:
            raise UnavailableError("unreachable", "the call or its answer was lost")
        return answer

    monkeypatch.setattr(raise_client.Client, "_send", send_or_lose)
    steps = [
        session.offer,
        session.offer,
        session.started,
        session.finished,
        session.finished,
        session.failed,
        session.reset,
        lambda task: session.placed(task, rng.choice([*session.machines])),
        lambda task: session.set_machine({"id": rng.choice("bcd")}, draining=rng.random() < 0.3),
        lambda task: session.lose_machine(rng.choice("bcd")),
    ]
    for number in range(300):
        if number % 30 == 0:
            tasks += submit(session, *(f"{number} {n}" for n in range(3)))
        rng.choice(steps)(rng.choice(tasks[-9:]))
        session.take_orders(wait=0.003)
    is_faulty = False

    def mirrored():
        with session.batch():
            machines = {n: n in session._machines.draining for n in session.machines}
            return machines, [(t.status == "finished", t.machine_id) for t in tasks]

    def in_pool():
        machines = {m["id"]: m["state"] == "draining" for m in api.status()["machines"]}
        workflows = dict.fromkeys(task.workflow.id for task in tasks)
        views = [view for name in workflows for view in api.workflow(name)["tasks"]]
        is_done = [view["status"] == "finished" for view in views]
        return machines, [
            (d, None if d else v["machine_id"]) for d, v in zip(is_done, views, strict=True)
        ]

    wait_for(lambda: session.has_control and len(statuses(api)) == 10, "the last sync")
    try:
        wait_for(lambda: in_pool() == mirrored(), "the two to agree", seconds=30)
    except AssertionError:
        assert in_pool() == mirrored()
    assert all("was lost" in record.getMessage() for record in caplog.records)


def test_the_guide_runs_as_written(service, capsys):
    _, code = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/guides/own-engine.md").read_text(), re.S
    )
    exec(code.replace("http://127.0.0.1:8000", service.url), {})
    assert capsys.readouterr().out == "running fetch on node1\nrunning fit on node1\n"
    assert service.status("guide")["workflows"]["finished"] == 1


def test_the_example_engine_runs_with_and_without_the_service(service):
    def run(url):
        result = subprocess.run([sys.executable, EXAMPLE, url], capture_output=True, text=True)
        assert result.stderr.count(" ran on ") == 26, result.stderr
        return result.stderr

    assert "cannot use" not in run(service.url)
    assert service.status("own-engine")["assignments"] == 26
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "cannot use" in run(f"http://127.0.0.1:{unused.getsockname()[1]}")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [({"engine": ""}, "a name"), ({"lookahead": -1}, "lookahead"), ({"timeout": 0}, "timeout")],
)
def test_a_wrong_setting_is_refused_at_once(setting, cause):
    with pytest.raises(ConfigurationError, match=cause):
        Settings("http://127.0.0.1:1", **{"pool": "p", "engine": "e", **setting})
