import json
import re

import pytest
from playwright.sync_api import sync_playwright

from service.core.dag import Dag
from service.core.specs import MachineSpec, TaskSpec
from simulator_client.bench.frame import Options
from simulator_client.bench.gain import history_files, replays
from simulator_client.gain import prediction
from support.commands import json_here, run_here
from support.histories import as_csv, nodes, pipeline, recorded

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(autouse=True)
def few_trials(monkeypatch):
    monkeypatch.setattr(prediction, "_MOST_TRIALS", 5)


@pytest.fixture
def gain(tmp_path):
    def gain(history, *flags):
        (tmp_path / "history").write_text(history if isinstance(history, str) else as_csv(history))
        return json_here("gain", "history", *flags, cwd=tmp_path)

    return gain


def chain(length):
    return Dag(TaskSpec(f"t{n}", 100.0, "step", (f"t{n - 1}",) * bool(n)) for n in range(length))


def bag(size):
    return Dag(TaskSpec(f"t{n}", 100.0, "step") for n in range(size))


def test_small_workflows_behind_a_large_one_gain(gain):
    found = gain(recorded([bag(20), *[bag(1)] * 5], [MachineSpec("m", slots=2)], gap=1))
    assert found["replayed"] == pytest.approx(found["recorded"])
    low, middle, high = found["predicted"].values()
    assert low < middle < high < 0.6 * found["recorded"]
    assert (found["verdict"], found["reliable"]) == ("gain", True)
    assert re.match(r"RAISE would cut mean flowtime from 19\.1 min to about", found["conclusion"])
    changes = {each["change"]: each["today"] / found["recorded"] for each in found["what_ifs"]}
    assert changes["one more machine (2 cores)"] == pytest.approx(0.5, abs=0.1)
    assert changes["100% more load"] > 1.3


def test_a_history_without_waiting_has_no_gain(gain):
    found = gain(recorded([chain(4)], nodes(1)))
    assert found["verdict"] == "none"
    assert re.match("No gain here.*little waiting", found["conclusion"])


def test_waits_that_the_record_does_not_explain_make_it_unreliable(gain):
    history = recorded([bag(1)] * 6, nodes(1), gap=2000)
    held = history.runs[3].tasks[0]
    held.start, held.end = held.start + 900, held.end + 900
    found = gain(history)
    assert (found["reliable"], found["replay_error"]) == (False, pytest.approx(-0.6))
    assert found["conclusion"].startswith("This prediction is unreliable")
    assert "waiting for room" in found["check"]


def test_the_machines_that_it_worked_out_can_be_corrected(gain, tmp_path):
    history = recorded([bag(8)], [MachineSpec("m", slots=2)])
    found = gain(history)
    (tmp_path / "same.json").write_text(json.dumps({"machines": found["machines"]}))
    assert gain(history, "--machines", "same.json")["predicted"] == found["predicted"]
    (tmp_path / "larger.csv").write_text("id,cores\nm,4\n")
    assert gain(history, "--machines", "larger.csv")["replayed"] == found["replayed"] / 2


def test_asking_for_less_is_simulated(gain):
    rows = [f"t{n},big,,0,{100 * n},{100 * n + 100},m,8,0.9" for n in range(8)]
    found = gain("\n".join(["task,type,parents,submit,start,end,host,cores,used cores", *rows]))
    assert found["oversized"][0]["cores"] == {"asked": 8, "used": 0.9, "enough": 1}
    smaller = found["what_ifs"][-1]
    # All eight run at once, and the slowest of them sets the time.
    assert (smaller["kind"], smaller["today"]) == ("requests", pytest.approx(120, abs=15))


def test_a_workflow_without_times_is_predicted_and_marked_unchecked(gain):
    tasks = [{"id": f"t{n}", "workload": 60} for n in range(8)]
    found = gain(json.dumps({"id": "w", "tasks": tasks}))
    assert (found["recorded"], found["replayed"], found["reliable"]) == (None, 120, False)
    assert "no times to check this against" in found["conclusion"]


def test_wfformat_is_checked_against_its_makespan_on_its_own_machines(gain):
    tasks = [{"name": f"t{n}", "runtime": 100, "cores": 16, "machine": "m"} for n in range(4)]
    machines = [{"nodeName": "m", "cpu": {"count": 32}}]
    found = gain(json.dumps({"workflow": {"makespan": 210, "tasks": tasks, "machines": machines}}))
    assert (found["recorded"], found["replayed"], found["reliable"]) == (210, 200, True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([], "give a history"), (["missing.txt"], "missing.txt: cannot read it"), (["."], "no workf")],
)
def test_a_missing_history_is_refused(tmp_path, arguments, words):
    result = run_here("gain", *arguments, cwd=tmp_path)
    assert (result.returncode, words in result.stderr) == (2, True)


def test_the_report_needs_no_other_file_and_keeps_names_as_text(tmp_path, program):
    history = recorded([pipeline(3)], nodes(2))
    for task in history.runs[0].tasks:
        task.type, task.machine = task.type + HOSTILE, task.machine + HOSTILE
    (tmp_path / "history").write_text(as_csv(history))
    printed = run_here("gain", "history", cwd=tmp_path).stdout
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url := (tmp_path / "raise-gain.html").as_uri())
        assert requests == [url]
        assert page.inner_text("h1") == printed.partition("\n")[0]
        assert [each.locator("rect").count() for each in page.locator("svg").all()] == [11] * 3
        assert (page.locator("img").count(), HOSTILE in page.inner_text("body")) == (0, True)


def test_a_live_pool_is_taught_once_and_remembers_after_a_kill(gain, start_server):
    server = start_server("--learner", "off")
    history, flags = recorded([pipeline(20)], nodes(2)), ("--teach", "default", "--url")
    taught = gain(history, *flags, server.url)
    assert (taught["learned"], taught["already_known"]) == (5, 0)
    server.kill()
    server = start_server("--learner", "off")
    assert gain(history, *flags, server.url)["already_known"] == 5
    body = {"machines": [{"id": "m"}], "ready": [{"task_id": "t", "task": {"type": "align"}}]}
    [first] = server.client.post("/dispatch", json=body).json()["assignments"]
    assert first["expected_finish"] - first["expected_start"] == pytest.approx(200, rel=0.1)


def test_public_histories_replay_within_a_tenth_of_the_other_run(shared):
    *_, with_own_tasks, with_nothing_own = replays.cases(Options(files=shared))["replays"]
    assert 0 < with_own_tasks.value <= 10
    assert 0 < with_nothing_own.value <= 10


@pytest.mark.parametrize("name", history_files.FORMATS)
def test_the_benchmarks_histories_are_read_whole(tmp_path, name):
    history_files.write_history(name, 150, tmp_path)
    assert json_here("inspect", tmp_path)[0]["tasks"] == 150


def test_the_conclusion_says_when_a_workflow_is_cut(gain):
    found = gain(recorded([chain(6)], nodes(1)), "--tasks", 2)
    assert "the time for a workflow's first 2 tasks is 200.0 s" in found["conclusion"]


def test_the_conclusion_says_when_pages_of_airflow_are_missing(tmp_path):
    history_files.write_history("Airflow", 110, tmp_path)
    found = json_here("gain", "page-0000100.json", cwd=tmp_path)
    assert "lacks some of its pages" in found["conclusion"]
    assert "100 task instances missing" in found["assumptions"][0]
