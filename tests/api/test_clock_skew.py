"""An engine whose clock differs from the service's, on a pool with a wall clock."""

import random
import time
from itertools import count

import pytest
from fastapi.testclient import TestClient

from service.api.app import create_app
from service.settings import Settings
from service.storage.recovery import compact
from support.processes import metric, post

LATENCY = 0.002


class Engine:
    """It moves the service's clock, and dates only some kinds of request, by its own."""

    def __init__(self, client, monkeypatch, skew, dated=("events",)):
        self.client, self.skew, self.dated = client, skew, dated
        self.now, self._names = 1.8e9, map(str, count())
        monkeypatch.setattr(time, "time", lambda: self.now)
        post(client, "/machines", machines=[{"id": "m", "speed": 1}])

    def time_for(self, kind):
        return {"time": self.now + self.skew - LATENCY} if kind in self.dated else {}

    def start(self):
        name = next(self._names)
        tasks = [{"id": "t", "type": "x"}]
        post(self.client, "/workflows", id=name, tasks=tasks, **self.time_for("workflows"))
        post(self.client, "/assign", workflow_id=name, task_id="t", **self.time_for("asks"))
        return name

    def event(self, kind, name, **more):
        return {
            "type": kind,
            "workflow_id": name,
            "task_id": "t",
            **self.time_for("events"),
            **more,
        }

    def run(self, seconds, late=0.0, tells_start=False, **more):
        """Run a workflow of one task, and give the flowtime that the service reports."""
        name, start = self.start(), {"started_at": self.now + self.skew} if tells_start else {}
        self.now += seconds
        finish = self.event("task_finished", name, **start, **more)
        self.now += late
        assert post(self.client, "/events", events=[finish], **self.time_for("sending"))["applied"]
        return self.client.get(f"/workflows/{name}").json()["flowtime"]

    @property
    def learned_seconds(self):
        status = self.client.get("/status").json()
        return status["estimates"][0]["workload"] / status["machines"][0]["estimated_speed"]

    @property
    def correction(self):
        return metric(self.client, "raise_clock_correction_seconds", pool="default")


def about(expected):
    return pytest.approx(expected, abs=0.02)


@pytest.fixture
def engine_with(open_client, monkeypatch):
    return lambda *arguments: Engine(open_client(policy="eft"), monkeypatch, *arguments)


@pytest.mark.parametrize("skew", [-3600, -3, -0.7, 0, 0.3, 3, 200])
@pytest.mark.parametrize(
    "dated", ["events", "events workflows", "events asks", "events workflows asks"]
)
def test_flowtimes_and_estimates_are_right_from_the_first_task(engine_with, skew, dated):
    engine = engine_with(skew, dated.split())
    assert [engine.run(0.5) for _ in range(8)] == about([0.5] * 8)
    assert engine.learned_seconds == about(0.5)
    assert engine.client.get("/status").json()["estimates"][0]["observations"] == 8
    assert metric(engine.client, "raise_clock_skew_seconds") == about(skew)
    # Where all is dated, nothing tells so large a skew from a replay of old work.
    assert engine.correction == about(0 if (skew, len(dated.split())) == (-3600, 3) else skew)


@pytest.mark.parametrize(("skew", "tells_start"), [(3, False), (-3, True)])
def test_long_tasks_are_right_from_the_first_where_times_prove_the_skew(
    engine_with, skew, tells_start
):
    engine = engine_with(skew)
    assert [engine.run(60, tells_start=tells_start) for _ in range(3)] == about([60] * 3)


@pytest.mark.parametrize("dated", ["events", "workflows"])
def test_a_steady_lag_is_taken_for_skew_from_its_third_showing(engine_with, dated):
    engine = engine_with(-3, [dated])
    flowtimes = [engine.run(60) for _ in range(40)]
    assert flowtimes[2:] == about([60] * 38)
    assert (engine.correction, engine.learned_seconds) == (about(-3), pytest.approx(60, rel=0.02))


def test_late_reports_by_a_right_clock_keep_their_times(engine_with):
    engine, rng = engine_with(0), random.Random(1)
    assert [engine.run(5, late=rng.uniform(0.5, 30)) for _ in range(40)] == about([5] * 40)
    assert engine.correction == 0


def test_rounded_times_are_no_proof_of_skew(engine_with):
    engine = engine_with(0)
    engine.now += 0.8
    assert engine.run(2, late=12, started_at=int(engine.now)) == about(2)
    assert engine.run(1.6, late=7, run_time=2) == about(1.6)
    engine.now = int(engine.now) + 1.5
    assert engine.run(0.2, late=3, time=int(engine.now)) == 0
    assert engine.correction == 0


@pytest.mark.parametrize("skew", [-3, 0, 3])
def test_the_time_of_sending_tells_skew_from_delay(engine_with, skew):
    engine = engine_with(skew, ["events", "sending"])
    assert [engine.run(60, late=2) for _ in range(6)] == about([60] * 6)
    assert engine.correction == about(skew)


def test_a_lag_shows_before_it_is_corrected(engine_with):
    engine = engine_with(-3)
    engine.run(60)
    assert (metric(engine.client, "raise_clock_skew_seconds"), engine.correction) == (about(-3), 0)


def test_one_time_from_a_fast_clock_spoils_no_other(engine_with):
    engine, flowtimes = engine_with(0), []
    for engine.skew in (0, 2, 0, 0):
        flowtimes.append(engine.run(5))
    assert flowtimes == about([5] * 4)


def test_a_restart_does_not_shift_an_engine_that_dates_everything(tmp_path, monkeypatch):
    settings = Settings(data_dir=tmp_path, policy="eft")
    with TestClient(create_app(settings)) as client:
        engine = Engine(client, monkeypatch, 0, ["events", "workflows", "asks"])
        name, started = engine.start(), engine.now - 2
        engine.now += 1
        finish = engine.event("task_finished", name, started_at=started)
    engine.now += 5
    with TestClient(create_app(settings)) as client:
        post(client, "/events", events=[finish])
        assert client.get(f"/workflows/{name}").json()["flowtime"] == about(1)


def test_a_late_report_by_a_wrong_clock_keeps_its_time(engine_with):
    engine = engine_with(-3)
    assert [engine.run(1, late) for late in (0, 20, 20, 20, 20)] == about([1] * 5)


def test_an_engine_that_dates_everything_keeps_its_own_times(engine_with):
    engine = engine_with(-3, ["events", "workflows", "asks"])
    for _ in range(5):
        engine.run(2)
    sent = engine.time_for("workflows")["time"]
    workflow = engine.client.get(f"/workflows/{engine.start()}").json()
    assert (workflow["submitted_at"], engine.correction) == (sent, about(-3))


@pytest.mark.parametrize("skews", [(-3, 0), (3, 0), (0, -3), (0, 3), (3, -3)])
def test_a_clock_that_is_set_is_followed(engine_with, skews):
    engine = engine_with(0)
    for engine.skew in skews:
        assert [engine.run(1) for _ in range(4)] == about([1] * 4)
        assert engine.correction == about(engine.skew)


def test_a_refused_request_leaves_the_clock_alone(engine_with):
    engine = engine_with(3)
    events = [engine.event("task_finished", name) for name in (engine.start(), "unknown")]
    assert engine.client.post("/events", json={"events": events}).status_code == 404
    assert engine.correction == 0


@pytest.mark.parametrize("skew", [-3.5, 3])
def test_sync_corrects_for_skew_too(engine_with, skew):
    engine = engine_with(skew)
    name, started = engine.start(), engine.now + skew
    engine.now += 2
    done = {"status": "finished", "started_at": started, "finished_at": engine.now + skew}
    state = [{"id": name, "tasks": [{"id": "t", "type": "x", **done}]}]
    synced = post(engine.client, "/sync", machines=[{"id": "m", "speed": 1}], workflows=state)
    assert synced["changes"] == 1
    assert engine.client.get(f"/workflows/{name}").json()["flowtime"] == about(2)


@pytest.mark.parametrize("from_snapshot", [False, True])
def test_the_skew_outlasts_a_restart(tmp_path, monkeypatch, store, redis_url, from_snapshot):
    settings = Settings(data_dir=tmp_path / "data", redis_url=redis_url, policy="eft")
    with TestClient(create_app(settings)) as client:
        engine = Engine(client, monkeypatch, -3)
        name = engine.start()
        # The release before can open the store, until it has an entry that is new to it.
        assert store.format_version() == 1
        engine.now += 1
        failure = engine.event("task_failed", name)
        assert post(client, "/events", events=[failure])["applied"]
        assert store.format_version() == 2
        post(client, "/assign", workflow_id=name, task_id="t")
    if from_snapshot:
        compact(store, "default")
    engine.now += 9
    with TestClient(create_app(settings)) as engine.client:
        assert post(engine.client, "/events", events=[failure])["ignored"][0]["reason"] == "repeat"
        post(engine.client, "/events", events=[engine.event("task_finished", name)])
        assert engine.client.get(f"/workflows/{name}").json()["flowtime"] == about(10)
        assert engine.correction == about(-3)
