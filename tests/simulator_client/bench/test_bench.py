import json
import re
import subprocess
from statistics import geometric_mean

import numpy as np
import psutil
import pytest

from simulator_client.bench.flowtime.scenarios import Inputs, build_suite
from simulator_client.bench.flowtime.summaries import compared, summary
from support.pools import QUICK_LEARNING
from support.processes import COMMAND, has_ended, run_command, run_json, wait_for


def test_it_answers_for_a_users_own_workflows_and_machines(tmp_path):
    (tmp_path / "machines.csv").write_text("id,speed,count\n<b>$é_{$,16,6\n大,96,3\n")
    flags = ["inspiral:30", "--machines", "machines.csv", "-n", 40, "--rate", 3, "--seed", 4]
    results = run_json("bench", *flags, "--workers", 1, cwd=tmp_path)
    [suite] = results["suites"]
    quieter, as_given, _ = suite["cases"]
    simulated = run_json("simulate", *flags, cwd=tmp_path)
    assert as_given["policies"]["raise"]["mean_flowtime"] == pytest.approx(
        simulated["mean_flowtime"]
    )
    assert as_given["policies"]["raise"]["ratio"] == pytest.approx(simulated["ratio_to_eft"])
    assert quieter["load"] == pytest.approx(as_given["load"] / 2)
    ratios = [case["policies"]["teacher"]["ratio"] for case in suite["cases"]]
    assert suite["geometric_means"]["teacher"] == geometric_mean(ratios)

    assert json.loads((tmp_path / "raise-bench" / "results.json").read_text()) == results
    page = (tmp_path / "raise-bench" / "report.html").read_text()
    assert f"{as_given['policies']['raise']['ratio']:.4f}" in page
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert all(source.startswith("data:") for source in sources)
    assert sum(source.startswith("data:image/svg") for source in sources) == 3


def test_a_killed_run_resumes_and_a_cluster_gives_the_same(tmp_path, dask_address):
    flags = ["--suite", "ablations", "-n", "30", "--seed", "4"]
    command = [*COMMAND, "bench", *flags, "--workers", "1"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as bench:
        first, *_ = wait_for(lambda: list(tmp_path.glob("raise-bench/runs/[!.]*")), "a kept run")
        workers = psutil.Process(bench.pid).children()
        bench.kill()
    wait_for(lambda: all(map(has_ended, workers)), "the workers to end")
    written = first.stat().st_mtime_ns

    resumed = run_json("bench", *flags, "--workers", 1, cwd=tmp_path)
    assert first.stat().st_mtime_ns == written
    remote = run_json("bench", *flags, "--dask", dask_address, "--out", tmp_path / "remote")
    assert remote["suites"] == resumed["suites"]
    assert len(resumed["suites"][0]["geometric_means"]) == 8


def test_the_learning_suite_runs_the_services_learner(tmp_path):
    policy = "raise:" + ",".join(QUICK_LEARNING)
    flags = ["--suite", "learning", "--only", "untrained", "--seed", 4, "-n", 40, "--workers", 1]
    results = run_json("bench", *flags, "--policy", policy, "--learning-budget", 300, cwd=tmp_path)
    [run] = results["learning"]
    assert run["verdicts"][0]["incumbent_over_eft"] == 1
    assert run["verdicts"][-1]["decisions_learned"] == run["decisions_learned"] >= 300
    assert 0 < run["workflows_while_learning"] < 40
    assert run["whole"]["over_frozen"] == run["whole"]["over_eft"]
    assert "Learning curves" in (tmp_path / "raise-bench" / "report.html").read_text()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--suite", "papers"], "there are: paper"),
        (["--suite", "paper", "--machines", "2x2"], "leave out --suite"),
        (["--suite", "paper", "--files", "."], "CyberShake_30.xml"),
        (["--suite", "held-out", "--only", "Montage"], "no case has"),
        (["--suite", "learning", "--policy", "gphh"], "does not learn online"),
        (["--policy", "heft", "--model", "."], "needs a learned --policy"),
        (["--policy", "raise:voting.by=1"], "no setting 'voting.by'"),
    ],
)
def test_a_wrong_flag_is_named_before_any_work(tmp_path, flags, words):
    result = run_command("bench", "-n", 5, *flags, cwd=tmp_path)
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr
    assert list(tmp_path.iterdir()) == []


def test_the_interval_covers_the_true_ratio_as_often_as_it_says():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        theirs = rng.exponential(100, 400)
        low, high = compared(summary(theirs * rng.normal(0.9, 0.2, 400)), summary(theirs))[
            "interval"
        ]
        covered += low <= 0.9 <= high
    assert 365 <= covered <= 392
    assert compared(summary([1, 2]), summary([2, 4])) == {"ratio": 0.5, "interval": None}


def test_the_suites_are_the_reference_scenarios(shared):
    rows = (shared / "reference" / "scenarios.csv").read_text().splitlines()[1:]
    inputs = Inputs(shared, None, None, print)
    cases = [case for name in ("paper", "loaded") for case in build_suite(name, inputs).cases]
    for case, row in zip(cases, rows, strict=True):
        _, pool, rates, lower_bound, _, _, _, *published = row.split(",")
        assert case.name == f"{pool} at {rates.replace(' ', ', ')}"
        assert case.scenario.lower_bound == pytest.approx(float(lower_bound), abs=0.006)
        assert case.best_published == min(map(float, filter(None, published)), default=None)
