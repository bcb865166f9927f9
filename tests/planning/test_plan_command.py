import base64
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from service.core.errors import InvalidInputError
from simulator_client.files.traces.loading import read_trace
from support.plan_checks import check_answer

SAMPLES = sorted((Path(__file__).parents[1] / "simulator_client/files/samples").iterdir())
QUICK = ("--max-evaluations", 40, "--time-limit", 60)


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.name)
def test_every_format_is_planned_with_its_bytes(run_in_process, path):
    answer = run_in_process("plan", path, "--billing-unit", 1, *QUICK, "--json")
    trace = read_trace(path)
    tasks = [
        {
            "id": task.id,
            "workload": 16 * task.workload,
            "parents": task.parents,
            "inputs": [
                {"task_id": p, "size": trace.edge_bytes.get((p, task.id), 0)} for p in task.parents
            ],
        }
        for task in trace.dag.specs
    ]
    assert len(answer["machines"]) == 24
    check_answer({"tasks": tasks, "machines": answer["machines"], "billing_unit": 1}, answer)


def test_the_table_and_the_picture_show_the_chosen_plan(run_in_process, tmp_path):
    image = tmp_path / "plan.svg"
    printed = run_in_process("plan", "montage:12", "--budget", 0.06, "--draw", image, *QUICK)
    [chosen] = [line.split() for line in printed.splitlines() if "*" in line]
    assert (chosen[3], *chosen[-2:]) == ("0.06", "1", "m1.small")
    assert f"Chosen: plan {chosen[0]}," in printed
    for words in (f"Plan {chosen[0]}:", "m1.small-1", "mProjectPP", "budget"):
        assert words in image.read_text()
    assert "0.05 over the budget" in run_in_process("plan", "montage:12", "--budget", 0.01, *QUICK)


def test_a_machines_file_gives_prices_and_counts(run_in_process, tmp_path):
    path = tmp_path / "machines.csv"
    path.write_text("name,speed,Price per hour,count\nslow,16,0.1,1\nfast,64,0.5,\n")
    flags = ["--machines", path, "--instances", 2, "--method", "moheft", "--json"]
    answer = run_in_process("plan", "montage:12", *flags)
    prices = {machine["id"]: machine["price_per_hour"] for machine in answer["machines"]}
    assert prices == {"slow": 0.1, "fast-1": 0.5, "fast-2": 0.5}
    assert answer["plans"][-1]["cost"] == 0.1

    path.write_text("name,speed\nslow,16\n")
    with pytest.raises(InvalidInputError, match="line 2 has no price_per_hour"):
        run_in_process("plan", "montage:12", *flags)


def test_unlike_machines_of_one_name_are_not_listed_as_one_type(run_in_process, tmp_path):
    path = tmp_path / "machines.csv"
    path.write_text("id,speed,price\nn-1,16,0.1\nn-2,16,0.1\nn-3,64,0.5\nn-4,64,0.5\n")
    rows = run_in_process("plan", "montage:12", "--machines", path, *QUICK).strip().splitlines()
    assert rows[-1].split()[-2:] == ["1", "n-1"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("montage:12 --deadline nan", "deadline is nan"),
        ("montage:12 --billing-unit 0", "billing_unit is 0"),
        ("montage:12 --time-limit -1", "time_limit is -1"),
        ("montage:12 --method best", "--method 'best'"),
        ("montage:12 --draw plan.gif", "must end in"),
        ("montage:12 --method moheft --model .", "--model needs"),
        ("montage:12 --machines 6x4", "no file '6x4'"),
        ("montage:2001", "at most 2,000"),
        (".", "is a folder"),
    ],
)
def test_bad_input_is_named(run_in_process, arguments, words):
    with pytest.raises(InvalidInputError, match=words):
        run_in_process("plan", *arguments.split())


def test_planning_loads_no_torch_and_the_server_no_planner():
    script = """
import sys, raise_cli.app, service.api.app
assert not {"torch", "pymoo", "service.planning.planner"} & set(sys.modules)
raise_cli.app.app(["plan", "montage:9", "--method=tfp-rl"], standalone_mode=False)
assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.fixture
def pipe():
    """Return a function that gives the path of a pipe with some text in it."""
    ends = []

    def fill(text):
        reading, writing = os.pipe()
        ends.append(reading)
        with open(writing, "w") as file:
            file.write(text)
        return f"/dev/fd/{reading}"

    yield fill
    for end in ends:
        os.close(end)


def test_the_runs_of_a_history_are_planned_together(run_in_process, tmp_path):
    tasks = [{"id": "a", "workload": 160}, {"id": "b", "workload": 160, "parents": ["a"]}]
    path = tmp_path / "runs.json"
    path.write_text(json.dumps({"workflows": [{"id": name, "tasks": tasks} for name in "xy"]}))
    answer = run_in_process("plan", path, *QUICK, "--json")
    joined = [
        {**task, "id": f"{run}/{task['id']}", "parents": [f"{run}/a"] * ("parents" in task)}
        for run in (1, 2)
        for task in tasks
    ]
    check_answer({"tasks": joined, "machines": answer["machines"]}, answer)


def test_the_workflow_and_the_machines_may_come_through_pipes(run_in_process, pipe):
    workflow = json.dumps({"tasks": [{"id": name, "workload": 60, "slots": 2} for name in "abc"]})
    machines = "id,speed,price,cores,memory\nbig,1,1,4,64 GiB\n"
    answer = run_in_process("plan", pipe(workflow), "--machines", pipe(machines), *QUICK, "--json")
    assert answer["plans"][0]["makespan"] == 120

    unpriced = pipe("id,speed\nbig,1\n")
    with pytest.raises(InvalidInputError, match=f"^{unpriced}: line 2 has no price"):
        run_in_process("plan", "montage:12", "--machines", unpriced)


def test_a_snakemake_folder_is_a_history_and_no_folder_of_workflows(run_in_process, tmp_path):
    records = tmp_path / ".snakemake/metadata"
    records.mkdir(parents=True)
    record = {"rule": "make", "input": [], "starttime": 1.7e9, "endtime": 1.7e9 + 60}
    (records / base64.urlsafe_b64encode(b"out").decode()).write_text(json.dumps(record))
    answer = run_in_process("plan", tmp_path, *QUICK, "--json")
    assert answer["plans"][-1]["makespan"] == 60
