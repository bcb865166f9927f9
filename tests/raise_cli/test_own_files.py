"""The commands on a user's own workflow and machine files."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from raise_cli import training, workers
from service.core.errors import InvalidInputError
from simulator_client.files.machines import load_machines
from simulator_client.workloads.load import seconds_of_capacity
from support.commands import json_here, run_here

# Three tasks of 100 s, that each fill the one machine.
RUN = {"runtimeInSeconds": 100, "coreCount": 16, "memoryInBytes": 2**30, "machines": ["n1"]}
WIDE = {
    "workflow": {
        "specification": {"tasks": [{"id": f"t{n}", "name": f"align_{n}"} for n in range(3)]},
        "execution": {
            "tasks": [{"id": f"t{n}", **RUN} for n in range(3)],
            "machines": [{"nodeName": "n1", "cpu": {"coreCount": 16}, "memoryInBytes": 2**36}],
        },
    }
}
OWN = ("--machines", "pool.csv")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/wide.json").write_text(json.dumps(WIDE))
    (tmp_path / "pool.csv").write_text("id,speed,cores\nn1,1,16\n")
    return tmp_path


@pytest.fixture
def bench(folder, monkeypatch):
    monkeypatch.setattr(workers, "dask_executor", lambda *_: ThreadPoolExecutor(1))
    return lambda *more: run_here(
        "bench", *more, *OWN, "-n", 2, "--only", "as given", "--policy", "eft", cwd=folder
    )


@pytest.fixture
def train(folder, monkeypatch):
    """Stop `train` where it would begin, and return its remarks and a scenario of its own."""
    drawn = []

    def stop(profile, changes, source, *_):
        drawn.append(source(np.random.default_rng(0), 3000))
        raise InvalidInputError("stopped", "stopped")

    monkeypatch.setattr(training, "_trainer", stop)
    return lambda *more: (run_here("train", *more, cwd=folder).stderr, drawn.pop())


def test_inspect_shows_needs_and_machines(folder):
    summary = json_here("inspect", "runs/wide.json", cwd=folder)
    assert summary["needs"] == summary["needs_by_type"]["align"] == {"slots": 16, "memory": 2**30}
    assert summary["machines"] == [{"id": "n1", "slots": 16, "memory": 2**36, "tasks": 3}]
    words = " ".join(run_here("inspect", "runs/wide.json", cwd=folder).stdout.split())
    assert "align 3 16 1.0 GiB" in words
    assert "n1 16 64.0 GiB 3" in words


@pytest.mark.parametrize(
    ("flags", "seconds", "warns"),
    [("", 4800, True), ("--reference-speed 16", 4800, False), ("--reference-speed 1", 300, False)],
)
def test_the_default_speed_on_a_machine_file_gets_a_warning(folder, flags, seconds, warns):
    result = run_here("simulate", "runs", *OWN, "-n", 1, "--json", *flags.split(), cwd=folder)
    assert json.loads(result.stdout)["mean_flowtime"] == seconds
    assert ("warning: " in result.stderr and "--reference-speed 1" in result.stderr) == warns


def test_the_papers_pools_ignore_cores_with_a_remark_and_need_no_warning(folder):
    result = run_here("simulate", "runs", "--machines", "2x3", "-n", 1, "--json", cwd=folder)
    assert json.loads(result.stdout)["mean_flowtime"] == 100
    assert "cores and memory: ignored" in result.stderr
    assert "warning" not in result.stderr


def test_a_task_wider_than_every_machine_is_refused(folder):
    (folder / "pool.csv").write_text("id,speed,cores\nn1,1,4\n")
    result = run_here("simulate", "runs", *OWN, cwd=folder)
    assert result.returncode == 2
    assert "--no-recorded" in result.stderr


def test_an_unreadable_column_is_refused_only_where_tasks_have_needs(folder):
    (folder / "pool.csv").write_text("id,speed,cores,memory\nn1,1,16,24G\n")
    lines = [["runs"], ["runs", "--no-recorded"], ["montage:25"]]
    results = [run_here("simulate", *line, *OWN, "-n", 1, cwd=folder) for line in lines]
    assert [result.returncode for result in results] == [2, 0, 0]


@pytest.mark.parametrize("profile", ["default", "paper", "dispatch"])
def test_train_counts_cores_and_keeps_the_load_within_reach(train, profile):
    remarks, scenario = train("runs", *OWN, "--profile", profile)
    dags = [arrival.dag for arrival in scenario.arrivals]
    assert {spec.slots for dag in dags for spec in dag.specs} == {16}
    offered = seconds_of_capacity(dags, scenario.machines) * len(dags)
    assert offered < 2 * scenario.arrivals[-1].time
    assert "--reference-speed" in remarks


@pytest.mark.parametrize(("flags", "remarked"), [((*OWN, "--no-recorded"), False), ((), True)])
def test_train_ignores_cores_when_told_to_or_on_random_pools(train, flags, remarked):
    remarks, scenario = train("runs", *flags)
    assert {spec.slots for spec in scenario.arrivals[0].dag.specs} == {1}
    assert ("cores and memory: ignored" in remarks) == remarked


def test_bench_goes_on_past_a_folders_broken_files_and_names_them(folder, bench):
    (folder / "runs/<cut>.json").write_text(json.dumps(WIDE)[:50])
    (folder / "runs/bare.xml").write_text('<adag><job id="a"/></adag>')
    result = bench("runs")
    assert result.returncode == 0, result.stderr
    assert "left out: runs/<cut>.json: line 1" in result.stderr
    assert "--reference-speed" in result.stderr
    results = json.loads((folder / "raise-bench/results.json").read_text())
    assert [each["file"] for each in results["broken_files"]] == [
        "runs/<cut>.json",
        "runs/bare.xml",
    ]
    assert "runs/&lt;cut&gt;.json" in (folder / "raise-bench/report.html").read_text()

    assert bench("runs/wide.json", "runs/<cut>.json").returncode == 2
    assert run_here("simulate", "runs", cwd=folder).returncode == 2
    (folder / "runs/wide.json").unlink()
    result = bench("runs")
    assert result.returncode == 2
    assert "none of its workflows can be used" in result.stderr


def test_machines_listed_as_resources_keep_their_equipment(tmp_path):
    (tmp_path / "site.yaml").write_text(
        "resources:\n- {name: a, speed: 2, cores: 4, memory: 8 GiB}\n"
        "- {name: b, speed: 5, cores: 10, memory: 20 GiB, labels: [nvme]}\n"
    )
    machines = load_machines(str(tmp_path / "site.yaml"), pytest.fail)
    assert [(m.id, m.slots, dict(m.resources), m.labels) for m in machines] == [
        ("a", 4, {"memory": 8 * 2**30}, ()),
        ("b", 10, {"memory": 20 * 2**30}, ("nvme",)),
    ]
