"""Forecasts through the routes, with a real forecast process."""

import json
import random
from http.client import HTTPConnection

import psutil
import pytest

from support.operating import get, offer, report
from support.processes import has_ended, metric, post, wait_for

CHAIN = [{"id": "a", "workload": 10}, {"id": "b", "workload": 20, "parents": ["a"]}]


def forecast_process(server):
    children = psutil.Process(server.process.pid).children()
    return next((c for c in children if "forecast_process" in " ".join(c.cmdline())), None)


def finishes(client, **query):
    listed = get(client, "/workflows", status="running", wait=60, **query)["workflows"]
    return {each["id"]: each["expected_finish"] for each in listed}


def test_the_forecast_follows_the_pool_and_outlives_its_process(
    forecasts, start_server, store_flags
):
    server = start_server("--learner", "off", "--snapshot-every", 1, *store_flags)
    client = server.client
    server.post("/machines", machines=[{"id": "m", "speed": 1}], clock="virtual")
    offer(client, "first", [{"id": "a", "workload": 100}])
    offer(client, "short", CHAIN)
    assert forecast_process(server) is None

    # Nobody reads, and on an idle pool this one would be in time.
    offer(client, "long", [{"id": "a", "workload": 500}], deadline=550)
    wait_for(lambda: metric(client, "raise_deadlines_at_risk", pool="default"), "the metric")
    assert finishes(client) == {"first": 100, "long": 600, "short": 630}
    assert list(finishes(client, sort="finish")) == ["first", "long", "short"]
    assert list(finishes(client, deadline="at_risk")) == ["long"]
    [problem] = get(client, "/attention")["problems"]
    assert (problem["kind"], problem["workflow_id"]) == ("deadline_at_risk", "long")
    assert "50 s late" in problem["detail"]

    report(client, "workflow_changed", workflow_id="long", deadline=50_000)
    assert finishes(client) == {"first": 100, "short": 130, "long": 630}
    assert metric(client, "raise_deadlines_at_risk", pool="default") == 0
    short = get(client, "/workflows/short", wait="auto")
    assert short["finish_range"][0] < short["expected_finish"] == 130 < short["finish_range"][1]
    assert short["forecast"] == {
        "method": "simulation",
        "as_of": 0,
        "outdated": False,
        "unknown_run_times": 0,
    }
    assert short["tasks"][1]["forecast"] == {"start": 110, "finish": 130, "machine_id": "m"}
    path = get(client, "/timeline", workflow_id="short")["critical_path"]
    assert [(bar["task_id"], bar["start"]) for bar in path] == [("a", 100), ("b", 110)]

    # A process that has stopped holds up no decision, and a read gets the rough estimate.
    child = forecast_process(server)
    child.suspend()
    post(client, "/machines", machines=[{"id": "m2", "speed": 1}])
    assert get(client, "/workflows/short", wait=0.01)["forecast"]["outdated"]
    for number in range(30):
        offer(client, f"more{number}", CHAIN)
        rough = get(client, f"/workflows/more{number}")
        assert (rough["forecast"]["method"], rough["expected_finish"]) == ("critical_path", 30)
    assert get(client, "/machines/m2")["running_count"] == 1
    child.kill()
    wait_for(lambda: metric(client, "raise_forecasts_total", outcome="failed"), "the failure")

    # A pool that is made again under its name has nothing of the old one's.
    client.delete("/pool?pool=default")
    server.post("/machines", machines=[{"id": "m", "speed": 2}], clock="virtual")
    offer(client, "short", CHAIN)
    assert finishes(client) == {"short": 15}
    report(client, "machine_cordoned", machine_id="m")
    assert finishes(client) == {"short": None}
    blocked, _ = get(client, "/attention")["problems"]
    assert "task 'b' of workflow 'short': 1 cordoned. Uncordon one" in blocked["detail"]
    report(client, "machine_uncordoned", machine_id="m")
    assert get(client, "/workflows/short", wait=0)["expected_finish"] == 15

    # Nobody asks for this one's task, so it is not expected to delay the others.
    post(client, "/workflows", id="forgotten", tasks=[{"id": "a", "workload": 2000}], priority=1)
    offer(client, "late", CHAIN, time=1000)
    done = [{"type": "workflow_cancelled", "workflow_id": "short"}]
    post(client, "/dispatch", engine="e", events=done)
    assert finishes(client) == {"late": 1015, "forgotten": 2015}

    child = forecast_process(server)
    server.process.kill()
    wait_for(lambda: has_ended(child), "the forecast process to end")


@pytest.fixture
def server_with_a_late_forecast(forecasts, start_server):
    """A server whose forecast process has been asked, and is suspended before it reads the pool."""
    server = start_server("--learner", "off", "--policy", "eft")
    server.post("/machines", machines=[{"id": "m", "speed": 2}], clock="virtual")
    offer(server.client, "short", CHAIN)
    assert finishes(server.client) == {"short": 15}
    child = forecast_process(server)
    child.suspend()
    report(server.client, "machine_cordoned", machine_id="m")
    report(server.client, "machine_uncordoned", machine_id="m")
    get(server.client, "/workflows/short", wait=0.01)
    yield server
    child.kill()


def test_a_late_forecast_does_not_pass_for_one_of_the_later_pool(server_with_a_late_forecast):
    server = server_with_a_late_forecast
    client = server.client
    # The open request cannot know that this workflow has stalled.
    post(client, "/workflows", id="forgotten", tasks=[{"id": "a", "workload": 2000}], priority=1)
    offer(client, "late", CHAIN, time=1000)
    done = [{"type": "workflow_cancelled", "workflow_id": "short"}]
    post(client, "/dispatch", engine="e", events=done)
    forecast_process(server).resume()
    assert finishes(client) == {"late": 1015, "forgotten": 2015}


def test_readers_who_wait_together_share_the_next_forecast(server_with_a_late_forecast):
    server = server_with_a_late_forecast
    client, readers = server.client, []
    for number in range(8):
        offer(client, f"more{number}", CHAIN)
        readers.append(HTTPConnection(client.base_url.host, client.base_url.port))
        readers[-1].request("GET", f"/workflows/more{number}?wait=60")
        made = metric(client, "raise_forecasts_total", outcome="made")
    forecast_process(server).resume()
    for reader in readers:
        assert json.load(reader.getresponse())["forecast"]["method"] == "simulation"
        reader.close()
    # The late one, the shared one, and perhaps one for a last reader that was slow to arrive.
    assert metric(client, "raise_forecasts_total", outcome="made") - made <= 3


def test_no_read_changes_a_decision(forecasts, open_client):
    client = open_client()

    def play(pool, reads):
        rng, decisions, running = random.Random(7), [], []
        machines = [{"id": f"m{n}", "speed": 1 + n, "slots": 4} for n in range(3)]
        post(client, f"/machines?pool={pool}", machines=machines, clock="virtual")
        now = 0
        for step in range(40):
            if step % 8 == 0:
                tasks = [
                    {"id": f"t{n}", "type": f"k{n % 2}", "slots": rng.choice([1, 2, 4])}
                    for n in range(10)
                ]
                terms = {"owner": f"o{step % 3}", "deadline": now + 60}
                answer = offer(client, f"w{step}", tasks, time=now, pool=pool, **terms)
            else:
                now += rng.uniform(1, 9)
                ended = running.pop(rng.randrange(len(running)))
                ids = {name: ended[name] for name in ("workflow_id", "task_id")}
                events = [{"type": "task_finished", **ids}]
                answer = post(client, f"/dispatch?pool={pool}", engine="e", events=events, time=now)
            new = [each for each in answer["assignments"] if each not in decisions]
            decisions += new
            running += new
            for path in ("/workflows/w0", "/machines", "/machines/m0", "/overview") * reads:
                get(client, path, pool=pool)
            if reads:
                get(client, "/attention", pool=pool, wait=0 if step % 8 else 60)
                get(client, "/timeline", pool=pool, workflow_id="w0", wait=0)
                client.get("/metrics")
        return decisions

    assert play("read", reads=True) == play("unread", reads=False)
    assert metric(client, "raise_forecasts_total", outcome="made") >= 5
    assert metric(client, "raise_forecasts_total", outcome="failed") == 0


@pytest.mark.parametrize(("finished_at", "status"), [(40, "met"), (41, "missed")])
def test_without_a_simulation_the_critical_path_stands_in(open_client, finished_at, status):
    client = open_client(policy="eft")
    post(client, "/machines", machines=[{"id": "m", "speed": 1}], clock="virtual")
    answer = post(client, "/workflows", id="w", tasks=CHAIN, deadline=40)
    assert (answer["expected_finish"], answer["deadline_status"]) == (30, "on_track")
    assert answer["forecast"]["method"] == "critical_path"
    report(client, "task_finished", workflow_id="w", task_id="a", time=25)
    answer = get(client, "/workflows/w")
    assert (answer["expected_finish"], answer["deadline_status"]) == (45, "at_risk")
    report(client, "task_finished", workflow_id="w", task_id="b", time=finished_at)
    [answer] = get(client, "/workflows", deadline=status)["workflows"]
    assert (answer["expected_finish"], answer["forecast"]) == (None, None)


def test_the_rough_estimate_knows_when_the_next_task_can_have_no_machine(open_client):
    client = open_client(policy="eft")
    post(client, "/machines", machines=[{"id": "m"}], clock="virtual")
    tasks = [{"id": "a", "resources": {"gpu": 4}}]
    answer = post(client, "/workflows", id="w", tasks=tasks, deadline=1000)
    assert (answer["expected_finish"], answer["deadline_status"]) == (None, "at_risk")


def test_the_released_route_waits_for_a_forecast_only_if_asked(forecasts, open_client):
    client = open_client(policy="eft")
    post(client, "/machines", machines=[{"id": "m", "speed": 1}], clock="virtual")
    post(client, "/workflows", id="w", tasks=CHAIN)
    assert get(client, "/workflows/w")["forecast"]["method"] == "critical_path"
    assert get(client, "/workflows/w", wait=60)["forecast"]["method"] == "simulation"
    assert client.get("/workflows/w?wait=soon").status_code == 422
