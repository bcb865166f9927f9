"""Every GET gives the same answer after a restart, from the journal and from a snapshot."""

import shutil
import tempfile
import time
from pathlib import Path

import pytest
from fastapi.routing import iter_route_contexts
from fastapi.testclient import TestClient
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from service.api.app import create_app
from service.api.routes import submitting
from service.core import archive, fleet
from service.core.forecast import paths as workflow_paths
from service.settings import Settings
from service.storage.recovery import compact
from support.processes import post

# These are about the process, or never change.
NOT_OF_THE_POOL = {"/", "/docs", "/openapi.json", "/healthz", "/readyz"}
GAUGES = ("raise_machines", "raise_workflows_running", "raise_tasks_", "raise_clock_correction")
MACHINES, WORKFLOWS = [f"m{n}" for n in range(5)], [f"w{n}" for n in range(4)]
# So that small pools forget machines, pack workflows, and measure them late and in parts.
SMALL_LIMITS = [
    (fleet, "_LOST_MACHINES_KEPT", 1),
    (archive, "_UNPACKED_TASKS", 8),
    (archive, "_LARGEST_PACKED", 6),
    (workflow_paths, "_TASKS_PER_CHANGE", 2),
    (workflow_paths, "_TASKS_AT_ONCE", 5),
    (submitting, "_MOST_TASKS_ON_THE_LOOP", 4),
]

machine_ids, workflow_ids = st.sampled_from(MACHINES), st.sampled_from(WORKFLOWS)
choices = st.integers(0, 99)


def everything(client, workflows=WORKFLOWS):
    """The answer of every GET route. A new route is asked too, without a change here."""
    routes = {
        route.path for route in iter_route_contexts(client.app.routes) if "GET" in route.methods
    }
    paths = [path for path in routes - NOT_OF_THE_POOL - {"/metrics"} if "{" not in path]
    paths += [f"/workflows/{name}" for name in workflows]
    paths += [f"/timeline?workflow_id={name}" for name in workflows]
    paths += [f"/machines/{name}" for name in MACHINES]
    assert sum("{" in path for path in routes - {"/static/{name}"}) == 2
    seen = {path: client.get(path).json() for path in paths}
    seen["/overview"].pop("latency")
    lines = client.get("/metrics").text.splitlines()
    return {**seen, "/metrics": [line for line in lines if line.startswith(GAUGES)]}


def task(number, pick):
    parents = sorted({f"t{each % number}" for each in (pick, pick // 3)[: pick % 3] if number})
    return {
        "id": f"t{number}",
        "type": "xy"[(number + pick) % 2],
        "workload": [None, 2, 9][pick % 3],
        "parents": parents,
        "inputs": [{"size": 8, "task_id": parent} for parent in parents[: pick % 2]],
    }


class Restarts(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.patch = Path(tempfile.mkdtemp()), pytest.MonkeyPatch()
        for limit in SMALL_LIMITS:
            self.patch.setattr(*limit)
        self.now, self.sizes = 1.8e9, {}
        self.patch.setattr(time, "time", lambda: self.now)
        self.open()

    def open(self):
        app = create_app(Settings(data_dir=self.folder, learner="off"))
        self.client = TestClient(app).__enter__()

    def send(self, path, **body):
        response = self.client.post(path, json=body)
        assert response.status_code in (200, 404, 409, 422), response.text
        return response.is_success

    def report(self, kind, **event):
        self.send("/events", events=[{"type": kind, **event, "time": self.now + self.skew}])

    def dated(self):
        return {"time": self.now} if self.clock == "virtual" else {}

    def any_task(self, pick):
        name = sorted(self.sizes)[pick % len(self.sizes)]
        return {"workflow_id": name, "task_id": f"t{pick // 4 % self.sizes[name]}"}

    @initialize(setup=st.sampled_from([("virtual", 0), ("wall", 0), ("wall", -3), ("wall", 3)]))
    def start(self, setup):
        self.clock, self.skew = setup
        machines = [{"id": name, "speed": 1 + n, "bandwidth": 4} for n, name in enumerate(MACHINES)]
        post(self.client, "/machines", machines=machines, clock=self.clock, **self.dated())
        self.submit("w0", [0, 1, 5], is_open=False)

    @rule(name=workflow_ids, picks=st.lists(choices, min_size=1, max_size=9), is_open=st.booleans())
    def submit(self, name, picks, is_open):
        first = self.sizes.get(name, 0)
        tasks = [task(first + place, pick) for place, pick in enumerate(picks)]
        path, body = "/workflows", {"id": name, "open": is_open}
        if first:
            path, body = "/tasks", {"workflow_id": name}
        if self.send(path, **body, tasks=tasks, **self.dated()):
            self.sizes[name] = first + len(tasks)

    @rule(picks=st.lists(choices, min_size=1, max_size=4), defer=st.booleans())
    def assign(self, picks, defer):
        self.send("/assign/batch", tasks=[*map(self.any_task, picks)], defer=defer, **self.dated())

    @rule(name=workflow_ids, seconds=st.sampled_from([0.5, 4, 30]), most=st.integers(1, 9))
    def run_tasks(self, name, seconds, most):
        listed = self.client.get(f"/workflows/{name}").json().get("tasks", [])
        for each in [t for t in listed if t["status"] not in ("finished", "cancelled")][:most]:
            about = {"workflow_id": name, "task_id": each["id"]}
            self.send("/assign", **about, **self.dated())
            self.now += seconds
            self.report("task_finished", **about)

    @rule(
        kind=st.sampled_from(["started", "finished", "failed", "cancelled", "reset"]),
        pick=choices,
        machine=st.none() | machine_ids,
    )
    def report_task(self, kind, pick, machine):
        self.report(f"task_{kind}", **self.any_task(pick), machine_id=machine)

    @rule(kind=st.sampled_from(["lost", "lost", "draining", "restarted"]), machine=machine_ids)
    def report_machine(self, kind, machine):
        self.report(f"machine_{kind}", machine_id=machine)

    @rule(kind=st.sampled_from(["closed", "closed", "cancelled"]), name=workflow_ids)
    def report_workflow(self, kind, name):
        self.report(f"workflow_{kind}", workflow_id=name)

    @rule(name=machine_ids, speed=st.sampled_from([None, 3]), slots=st.integers(1, 2))
    def declare(self, name, speed, slots):
        machine = {"id": name, "speed": speed, "slots": slots}
        self.send("/machines", machines=[machine], **self.dated())

    @rule(seconds=st.sampled_from([1, 50]))
    def wait(self, seconds):
        self.now += seconds

    @rule()
    def take_a_snapshot(self):
        """The server goes on from its own state, and a restart from this and the later entries."""
        compact(self.client.app.state.scheduler.store, "default")

    @rule()
    def restart(self):
        before = everything(self.client)
        self.client.__exit__(None, None, None)
        self.open()
        assert everything(self.client) == before

    def teardown(self):
        try:
            if self.sizes:
                self.restart()
                self.take_a_snapshot()
                self.restart()
        finally:
            self.client.__exit__(None, None, None)
            self.patch.undo()
            shutil.rmtree(self.folder)


TestRestarts = Restarts.TestCase
# Shrinking a failure would take minutes.
TestRestarts.settings = settings(max_examples=20, stateful_step_count=40, phases=[Phase.generate])


def restarted(folder, act):
    """What is seen before a restart, after it, and after another from a snapshot."""
    seen = []
    for turn in range(3):
        with TestClient(create_app(Settings(data_dir=folder, learner="off"))) as client:
            if turn == 0:
                act(client)
            seen.append(everything(client))
            if turn == 1:
                compact(client.app.state.scheduler.store, "default")
    return seen


def test_a_task_keeps_its_machine_after_the_pool_has_dropped_that(tmp_path):
    def act(client):
        machines = [{"id": f"m{n}"} for n in range(1002)]
        post(client, "/machines", machines=machines, clock="virtual")
        post(client, "/assign", task_id="w0", task={"candidates": ["m0"]})
        events = [{"type": "task_finished", "workflow_id": "w0", "task_id": "w0"}]
        events += [{"type": "machine_lost", "machine_id": each["id"]} for each in machines]
        post(client, "/events", events=events)

    seen = restarted(tmp_path, act)
    assert [each["/workflows/w0"]["tasks"][0]["machine_id"] for each in seen] == ["m0"] * 3


def test_a_workflow_is_the_same_if_estimates_moved_while_it_was_built(tmp_path, monkeypatch):
    def act(client):
        def prepare_and_learn(*arguments, prepare=submitting._prepare):
            entry = prepare(*arguments)
            ended = {"type": "task_finished", "workflow_id": "w1", "task_id": "w1", "time": 70}
            post(client, "/events", events=[ended])
            return entry

        post(client, "/machines", machines=[{"id": "m", "speed": 1}], clock="virtual")
        post(client, "/assign", task_id="w1", task={"type": "x"})
        monkeypatch.setattr(submitting, "_prepare", prepare_and_learn)
        post(client, "/workflows", id="w0", tasks=[{"id": str(n), "type": "x"} for n in range(300)])

    before, *after = restarted(tmp_path, act)
    assert before["/status"]["estimates"][0]["workload"] == pytest.approx(70)
    assert after == [before, before]
