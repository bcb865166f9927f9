import pytest

from support.processes import metric, post


@pytest.fixture
def client(open_client):
    client = open_client()
    machines = [{"id": "m", "speed": 1, "slots": 4, "kind": "cpu"}]
    post(client, "/machines", machines=machines, clock="virtual")
    return client


def run(client, name, seconds, **task):
    post(client, "/dispatch", ready=[{"task_id": name, "task": task}])
    finished = {"type": "task_finished", "workflow_id": name, "task_id": name, "run_time": seconds}
    post(client, "/dispatch", events=[finished])


def learn_30_seconds_a_gigabyte(client):
    for number, gigabytes in enumerate((1, 4, 2, 8) * 3):
        run(client, f"t{number}", 30 * gigabytes, type="align", size=gigabytes * 1e9)


@pytest.mark.parametrize("route", ["/dispatch", "/assign/batch"])
def test_a_size_in_an_offer_sets_the_estimate_and_outlasts_a_restart(open_client, client, route):
    learn_30_seconds_a_gigabyte(client)
    post(client, "/workflows", id="w", tasks=[{"id": "t", "type": "align"}])
    offers = [{"workflow_id": "w", "task_id": "t", "size": 20e9}]
    answer = post(client, route, **{"ready" if route == "/dispatch" else "tasks": offers})
    [assignment] = answer["assignments"]
    assert assignment["expected_finish"] == pytest.approx(600, rel=0.1)
    [task] = client.get("/workflows/w").json()["tasks"]
    assert task["size"] == 20e9
    assert task["workload_p50"] <= task["estimated_workload"] < task["workload_p90"] < 1200
    status = client.get("/status").json()
    client.__exit__(None, None, None)
    restarted = open_client()
    assert restarted.get("/workflows/w").json()["tasks"] == [task]
    assert restarted.get("/status").json() == status


@pytest.mark.parametrize("size", [-1, 1e19, "4GB"])
def test_a_wrong_size_in_an_offer_is_refused(client, size):
    answer = client.post("/dispatch", json={"ready": [{"task_id": "t", "task": {}, "size": size}]})
    assert (answer.status_code, "size" in answer.json()["detail"]) == (422, True)


def test_status_and_metrics_name_the_type_that_is_hardest_to_predict(client):
    assert client.get("/status").json()["prediction"] == {
        "tasks": 0,
        "error_factor": None,
        "outran_share": None,
        "worst_types": [],
    }
    learn_30_seconds_a_gigabyte(client)
    for number in range(12):
        run(client, f"erratic-{number}", (10, 300)[number % 2], type='say "x"\n')
    status = client.get("/status").json()
    prediction, worst = status["prediction"], status["prediction"]["worst_types"]
    assert [(each["type"], each["tasks"]) for each in worst] == [('say "x"\n', 11), ("align", 11)]
    assert worst[0]["error_factor"] > 3 > prediction["error_factor"] > worst[1]["error_factor"]
    assert status["estimates"][1]["size_exponent"] == pytest.approx(1, abs=0.1)
    assert metric(client, "raise_prediction_error_factor") == prediction["error_factor"]
    by_type = metric(client, "raise_type_prediction_error_factor", type="align")
    assert by_type == worst[1]["error_factor"]
    outran = metric(client, "raise_predictions_total", outcome="outran")
    assert outran / prediction["tasks"] == pytest.approx(prediction["outran_share"])


def test_a_task_of_a_new_type_has_no_quantiles(client):
    post(client, "/workflows", id="w", tasks=[{"id": "t", "type": "new"}])
    [task] = client.get("/workflows/w").json()["tasks"]
    assert (task["workload_p50"], task["workload_p90"]) == (None, None)


def test_taught_run_times_hold_on_the_pools_own_speeds_and_leave_known_types(open_client):
    client = open_client()
    post(client, "/machines", machines=[{"id": "m", "speed": 16, "slots": 4}], clock="virtual")
    run(client, "seen", 7, type="known")
    sizes = (1, 4, 2, 8) * 5
    past = [{"type": "align", "run_time": 30 * n, "size": n * 1e9} for n in sizes]
    answer = post(client, "/run-times", tasks=[*past, {"type": "known", "run_time": 900}])
    assert answer == {"learned": ["align"], "already_known": ["known"]}
    status = client.get("/status").json()
    client.__exit__(None, None, None)
    client = open_client()
    assert client.get("/status").json() == status
    offers = [
        {"task_id": "a", "task": {"type": "align", "size": 6e9}},
        {"task_id": "b", "task": {"type": "known"}},
    ]
    placed = post(client, "/dispatch", ready=offers)["assignments"]
    seconds = {each["task_id"]: each["expected_finish"] - each["expected_start"] for each in placed}
    assert seconds == pytest.approx({"a": 180, "b": 7}, rel=0.1)


def test_a_taught_type_shows_a_slow_machine_with_its_first_task(open_client):
    client = open_client()
    post(client, "/run-times", tasks=[{"type": "t", "run_time": 100 + n % 5} for n in range(30)])
    post(client, "/machines", machines=[{"id": "m"}], clock="virtual")
    run(client, "first", 400, type="t")
    [machine] = client.get("/machines").json()["machines"]
    assert machine["estimated_speed"] == pytest.approx(0.25, rel=0.2)


@pytest.mark.parametrize(
    "tasks", [[], [{"type": "t", "run_time": 0}], [{"type": "t", "run_time": 1}] * 501]
)
def test_wrong_run_times_are_refused(client, tasks):
    assert client.post("/run-times", json={"tasks": tasks}).status_code == 422
