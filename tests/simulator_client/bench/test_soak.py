import json
import os
from dataclasses import replace
from random import Random

import pytest

from raise_client.adapters import Cancel, Session, Settings, Start
from simulator_client.bench.frame import Options
from simulator_client.bench.operations.soak import run, suite
from simulator_client.bench.operations.soak.engine import Engine
from simulator_client.bench.operations.soak.ledger import Ledger
from simulator_client.bench.operations.soak.run import Outcome, Plan
from simulator_client.bench.operations.soak.waiting import Waiter
from simulator_client.bench.operations.soak.workload import NODES, Need, Node, TaskPlan
from support.commands import run_here
from support.marks import long

# One round of faults, and windows that are soon full and served without replays or a gate.
SHORT = Plan(
    seconds=3,
    workflows=0,
    rounds=1,
    server_cpu=0.5,
    cluster_faults_a_round=1,
    flags=(
        *("--window", "64", "--learner-cpu", "1", "--snapshot-every", "64", "--no-forecasts"),
        *("--set", "replay.windows=0", "--set", "gate.enabled=false"),
    ),
    longest_absence=1,
    patience=180,
)
# As `sitecustomize`. At the lowest priority, the learner would wait for the other tests to end.
USUAL_PRIORITY = """
import gc, os
gc.set_threshold(100_000)
os.nice = os.sched_setscheduler = lambda *_: 0
"""


def soak(monkeypatch, folder, store, plan):
    monkeypatch.setattr(suite, "plan_for", lambda _: plan)
    faster = {name: node._replace(speed=4 * node.speed) for name, node in NODES.items()}
    monkeypatch.setattr(f"{Engine.__module__}.NODES", faster)
    result = run_here("bench", "--suite", "soak", "--only", store, "--json", cwd=folder)
    assert result.stdout, result.stderr
    measured = json.loads(result.stdout)["measurements"]["soak"]
    figures = {each["name"].removeprefix(f"{store}: "): each for each in measured["figures"]}
    return result, figures, measured["tables"]


@pytest.mark.parametrize("store", [pytest.param("SQLite", marks=long), "Redis"])
def test_a_short_soak_passes_through_every_fault(store, tmp_path, monkeypatch, program):
    if store == "Redis":
        program("redis-server")
    (tmp_path / "sitecustomize.py").write_text(USUAL_PRIORITY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    result, figures, (_, faults) = soak(monkeypatch, tmp_path, store, SHORT)
    assert result.returncode == 0, result.stderr
    assert {name for name, *_ in faults["rows"]} == {
        *("kill -9 of the server", "kill -9 of the learner"),
        *("engine restart", "node lost and back"),
        *["Redis failover"] * (store == "Redis"),
    }
    assert figures["tasks finished"]["value"] > 300
    assert figures["starts that left no room for a like task, in slots"]["value"]
    assert {"peak of the server", "peak of the learner", "peak of the store"} < figures.keys()


def test_a_service_that_overcommits_and_never_learns_fails_the_command(tmp_path, monkeypatch):
    # The service is told of the usual nodes, and the ledger knows that they have no room at all.
    empty = {name: node._replace(has=Need(0, 0)) for name, node in NODES.items()}
    monkeypatch.setattr(run, "NODES", empty)

    def give_up(self):
        self._wait_for_a_start()
        Waiter(patience=0).until(lambda: self._outcome.windows, "a window to be learned")

    monkeypatch.setattr(run.Soak, "_finish", give_up)
    plan = replace(SHORT, flags=("--learner", "off"), rounds=0)
    result, figures, _ = soak(monkeypatch, tmp_path, "SQLite", plan)
    assert result.returncode == 1
    assert "The soak has FAILED" in result.stderr
    assert {name for name, each in figures.items() if each["met"] is False} >= {
        *("ended early", "workflows left unfinished", "windows learned after the last fault"),
        *("starts that overcommitted slots", "starts that overcommitted memory"),
        "disagreements with the service",
    }


A, B = ("w", "a"), ("w", "b")
FINISHED = {"id": "a", "status": "finished", "machine_id": "n"}
EMPTY_POOL = {
    "workflows": {"running": 0, "finished": 1},
    "tasks_waiting": 0,
    "machines": [{"id": "n", "state": "active", "queued": 0}],
    "resources": {"slots": {"used": 0}},
    "assignments": 1,
}


def ledger_of(**needs):
    ledger = Ledger({"n": Node("n", "kind", Need(4, 100, 2), 1)}, print)
    ledger.add_workflow("w", [TaskPlan(name, "t", (), need, 1, 1) for name, need in needs.items()])
    return ledger


def ledger_of_a_finished_task():
    ledger = ledger_of(a=Need(1, 1))
    ledger.start(A, "n", ())
    ledger.end(A, "n", "finished")
    return ledger


def missed(ledger=None, log=(), **changes):
    outcome = Outcome(ledger or ledger_of(), **{"windows_after_faults": 1, **changes})
    return [each.name for each in suite.figures(outcome, log) if each.met is False]


@pytest.mark.parametrize(
    ("need", "gpus", "violations"),
    [
        (Need(2, 50, 1), (1,), []),
        (Need(3, 50, 1), (1,), ["starts that overcommitted slots"]),
        (Need(2, 51, 1), (1,), ["starts that overcommitted memory"]),
        *(
            (Need(2, 50, count), gpus, ["starts on wrong or busy GPUs"])
            for count, gpus in ((1, (0,)), (1, (2,)), (1, ()), (0, (1,)), (2, (1, 1)))
        ),
    ],
)
def test_a_start_must_fit_beside_what_runs(need, gpus, violations):
    ledger = ledger_of(a=Need(2, 50, 1), b=need)
    ledger.start(A, "n", (0,))
    ledger.start(B, "n", gpus)
    assert missed(ledger) == violations


@pytest.mark.parametrize("ending", [None, "finished", "failed", "lost with their node"])
def test_only_an_injected_failure_allows_another_start(ending):
    ledger = ledger_of(a=Need(1, 1))
    ledger.start(A, "n", ())
    if ending:
        ledger.end(A, "n", ending)
    ledger.start(A, "n", ())
    assert missed(ledger) == ["tasks started twice"] * (ending in (None, "finished"))


def test_a_start_after_its_workflow_was_audited_is_a_second_one():
    ledger = ledger_of_a_finished_task()
    ledger.close_workflow("w", {"status": "finished", "tasks": [FINISHED]})
    ledger.start(A, "n", ())
    assert missed(ledger) == ["tasks started twice"]


@pytest.mark.parametrize(
    "view",
    [
        None,
        {"status": "cancelled", "tasks": [FINISHED]},
        {"status": "finished", "tasks": []},
        {"status": "finished", "tasks": [FINISHED | {"machine_id": "other"}]},
        {"status": "finished", "tasks": [FINISHED | {"status": "cancelled"}]},
    ],
)
def test_the_service_must_agree_on_each_workflow(view):
    ledger = ledger_of_a_finished_task()
    ledger.close_workflow("w", view)
    assert missed(ledger) == ["disagreements with the service"]


@pytest.mark.parametrize(
    "change",
    [
        {},
        None,
        {"workflows": {"running": 1, "finished": 1}},
        {"workflows": {"running": 0, "finished": 0}},
        {"tasks_waiting": 1},
        {"machines": [{"id": "n", "state": "lost", "queued": 0}]},
        {"machines": [{"id": "n", "state": "active", "queued": 1}]},
        {"resources": {"gpu": {"used": 1}}},
        {"assignments": 0},
    ],
)
def test_the_pool_must_end_empty_and_have_counted_everything(change):
    ledger = ledger_of_a_finished_task()
    ledger.close_workflow("w", {"status": "finished", "tasks": [FINISHED]})
    ledger.close(None if change is None else EMPTY_POOL | change)
    assert missed(ledger) == ["disagreements with the service"] * (change != {})


@pytest.mark.parametrize("is_audited", [True, False])
def test_a_task_that_never_finished_is_lost_whatever_the_service_says(is_audited):
    ledger = ledger_of(a=Need(1, 1))
    if is_audited:
        ledger.close_workflow("w", {"status": "finished", "tasks": [FINISHED]})
    ledger.close(EMPTY_POOL)
    assert missed(ledger) == ["workflows left unfinished"]


@pytest.mark.parametrize(
    ("orders", "violation"),
    [
        (lambda task: [Start(task, "large0")] * 2, "tasks started twice"),
        (lambda task: [Start(task, refusal="no machine fits")], "tasks refused or cancelled"),
        (lambda task: [Cancel(task)], "tasks refused or cancelled"),
    ],
)
def test_the_engine_hides_no_wrong_order_from_the_ledger(orders, violation, monkeypatch):
    monkeypatch.setattr(Session, "start", lambda _: None)  # So it never calls its URL.
    monkeypatch.setattr(
        Session, "take_orders", lambda s: orders(next(iter(s.tasks.values()))) if s.tasks else []
    )
    ledger = Ledger(NODES, print)
    engine = Engine(Settings("http://127.0.0.1:1", pool="p", engine="e"), 1, ledger, Random(0))
    engine.connect()
    engine.step(takes_new_work=True)
    engine.take_orders(())
    assert missed(ledger) == [violation]


@pytest.mark.parametrize(("name", "bound"), suite.BOUNDS_MIB.items())
def test_a_size_over_its_bound_misses(name, bound):
    assert missed(peaks={name: bound}) == []
    assert missed(peaks={name: bound + 1}) == [f"peak of the {name}"]


@pytest.mark.parametrize(
    ("line", "is_an_error"),
    [
        ('{"level": "error", "event": "store_down", "message": "m"}', False),
        ('{"level": "warning", "event": "learner_restart", "message": "m"}', False),
        ('{"level": "error", "event": "entries_lost", "message": "m"}', True),
        ('{"level": "error", "message": "Exception in ASGI application"}', True),
        ("Traceback (most recent call last):", True),
    ],
)
def test_an_error_that_no_fault_explains_misses(line, is_an_error):
    assert missed(log=[line]) == ["errors in the servers' logs"] * is_an_error


@pytest.mark.parametrize(
    ("flags", "length"),
    [
        ({}, (3600, 0, 6)),
        ({"minutes": 2}, (120, 0, 1)),
        ({"workflows": 50}, (0, 50, 1)),
        ({"minutes": 20, "workflows": 50}, (1200, 50, 2)),
    ],
)
def test_the_flags_set_the_length(flags, length):
    plan = suite.plan_for(Options(**flags))
    assert (plan.seconds, plan.workflows, plan.rounds) == length
