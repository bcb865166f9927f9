import json
import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import geometric_mean

import numpy as np
import psutil
import pytest
from typer.main import get_command
from typer.testing import CliRunner

from raise_cli.app import app
from raise_cli.workers import dask_executor
from service.core.errors import SchedulerError
from service.policies.architecture import Architecture
from simulator_client.bench import runner
from simulator_client.bench.figures import Figure
from simulator_client.bench.flowtime.scenarios import PAPER_FILES, build_suite
from simulator_client.bench.flowtime.summaries import compared, summary
from simulator_client.bench.frame import Options
from simulator_client.workloads.sources import DEFAULT_SHAPES
from support.builders import publish, untrained_networks
from support.commands import json_here, run_here
from support.pools import QUICK_LEARNING
from support.processes import has_ended, run_json, start_command, wait_for


def test_policies_are_compared_on_a_users_own_workflows_and_machines(tmp_path, dask_address):
    (tmp_path / "machines.csv").write_text("id,speed,count\n<b>$é_{$,16,6\n大,96,3\n")
    flags = ["inspiral:30", "--machines", "machines.csv", "-n", 40, "--rate", 3, "--seed", 4]
    results = json_here("bench", *flags, "--dask", dask_address, cwd=tmp_path)
    [suite] = results["suites"]
    quieter, as_given, _ = suite["cases"]
    simulated = json_here("simulate", *flags, cwd=tmp_path)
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
    first = re.search(r"<p[^>]*>(.*?)</p>", page, re.DOTALL)[1]
    assert f"raise is {abs(as_given['policies']['raise']['ratio'] - 1):.1%} " in first
    assert as_given["workflows_an_hour"] == pytest.approx(3, rel=0.3)
    assert f"40 workflows at {as_given['workflows_an_hour']:.3g} workflows an hour" in first
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert all(source.startswith("data:") for source in sources)
    assert sum(source.startswith("data:image/svg") for source in sources) == 3


def test_relative_paths_are_the_commands_and_not_a_remote_workers(tmp_path, dask_address):
    publish(tmp_path / "model", untrained_networks(Architecture(members=1)))
    (tmp_path / "files").mkdir()
    for name, shape in zip(PAPER_FILES, DEFAULT_SHAPES, strict=True):
        (tmp_path / "files" / name).write_text(run_here("generate", *shape.split(":")).stdout)
    flags = ["--suite", "ablations", "-n", 4, "--seed", 4, "--policy", "raise"]
    flags += ["--files", "files", "--model", "model", "--out", "out", "--dask", dask_address]
    results = json_here("bench", *flags, cwd=tmp_path)
    assert not results["stand_ins"]
    # Untrained actors answer as `eft` does, which the shipped ones do not.
    assert results["suites"][0]["geometric_means"]["raise"] == 1
    assert (tmp_path / "out" / "report.html").exists()


def test_a_remote_workers_threads_do_not_share_what_a_job_sets(dask_address, capsys):
    def set_and_read(value):
        os.environ["SET_BY_A_JOB"] = value
        time.sleep(0.1)
        return os.environ["SET_BY_A_JOB"]

    with dask_executor(dask_address, None) as executor:
        assert list(executor.map(set_and_read, "abcd")) == [*"abcd"]
    assert "--nthreads 1" in capsys.readouterr().err


def test_a_killed_run_resumes_and_a_cluster_gives_the_same(tmp_path, dask_address):
    flags = ["--suite", "ablations", "-n", 10, "--seed", 4]
    command = ["bench", *flags, "--workers", 1]
    with start_command(*command, cwd=tmp_path, stderr=subprocess.DEVNULL) as bench:
        first, *_ = wait_for(lambda: list(tmp_path.glob("raise-bench/runs/[!.]*")), "a kept run")
        workers = psutil.Process(bench.pid).children()
        bench.kill()
    wait_for(lambda: all(map(has_ended, workers)), "the workers to end")
    written = first.stat().st_mtime_ns

    resumed = run_json(*command, cwd=tmp_path)
    assert first.stat().st_mtime_ns == written
    remote = json_here("bench", *flags, "--dask", dask_address, "--out", tmp_path / "remote")
    assert remote["suites"] == resumed["suites"]
    assert len(resumed["suites"][0]["geometric_means"]) == 8


def test_the_learning_suite_runs_the_services_learner(tmp_path, dask_address):
    policy = "raise:" + ",".join(QUICK_LEARNING)
    flags = [
        "--suite",
        "learning",
        "--only",
        "untrained",
        "--seed",
        4,
        "-n",
        40,
        "--policy",
        policy,
    ]
    flags += ["--learning-budget", 300, "--dask", dask_address]
    results = json_here("bench", *flags, cwd=tmp_path)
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
    result = run_here("bench", "-n", 5, *flags, cwd=tmp_path)
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("names", "flag", "words"),
    [
        ([], "--files", "--files needs --suite"),
        (["paper"], "--learning-budget", "needs --suite learning;"),
        (["paper", "speed"], "--against", "needs --suite recorded, throughput, release;"),
        (["soak"], "--policy", "takes --only, -n, --seed, --minutes"),
    ],
)
def test_a_flag_that_no_chosen_suite_takes_is_refused(names, flag, words):
    with pytest.raises(SchedulerError, match=words):
        runner.check_flags(names, [flag])
    runner.check_flags(list(runner.FLAGS), [flag])


@pytest.mark.parametrize(
    ("suite", "words"),
    [
        ("failover", "needs redis-server"),
        ("takeover", "needs redis-server"),
        ("reference", "needs --files FOLDER"),
        ("release", "a checkout of this project"),
    ],
)
def test_a_suite_names_what_it_lacks_before_any_work(tmp_path, monkeypatch, suite, words):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SchedulerError, match=words):
        runner.run(["scaling", suite], "", Options(against=tmp_path, out=tmp_path / "out"))
    assert list(tmp_path.iterdir()) == []


def test_every_suite_is_in_the_help_and_lists_its_cases(tmp_path, program):
    program("redis-server")
    listed = next(p.help for p in get_command(app).commands["bench"].params if "--suite" in p.opts)
    assert set(runner.FLAGS) <= set(re.findall(r"[\w-]+", listed))
    names = [name for name in runner.MEASUREMENTS if name not in ("reference", "release")]
    listed = ""
    for name in names:
        with pytest.raises(SchedulerError, match="no case has") as refusal:
            runner.run([name], "nothing", Options(out=tmp_path))
        listed += refusal.value.detail
    assert re.search(r"/dispatch, fairness.* shadow, load 0\.8.* equal-time", listed)


def test_the_clusters_suite_compares_with_an_eft_that_knows_the_truth(tmp_path):
    options = Options(workflows=10, seed=1, out=tmp_path, start_workers=ThreadPoolExecutor)
    figures = runner.run(["clusters"], "slow", options)["measurements"]["clusters"]["figures"]
    ratios = {figure["name"]: figure["ratio"] for figure in figures}
    assert list(ratios) == ["slow: eft", "slow: eft-on-hints", "slow: ours"]
    assert ratios["slow: eft-on-hints"] > max(1, ratios["slow: eft"])


@pytest.mark.parametrize(
    ("suite", "seconds", "status"), [("scaling", 21, 1), ("scaling", 20, 0), ("speed", 21, 0)]
)
def test_a_missed_limit_fails_every_suite_but_speed(tmp_path, monkeypatch, suite, seconds, status):
    figure = Figure("a request", seconds, "s", beside=1, target=20)
    module = f"simulator_client.bench.{runner.MEASUREMENTS[suite][0]}"
    monkeypatch.setattr(f"{module}.cases", lambda _: {"case": iter([figure])})
    result = CliRunner().invoke(app, ["bench", "--suite", suite, "--out", str(tmp_path)])
    assert (result.exit_code, "MISSED" in result.stdout) == (status, seconds > 20)
    page = (tmp_path / "report.html").read_text()
    assert "a request" in page
    assert ("met 0 of its 1 targets. It missed: a request." in page) == (seconds > 20)


def test_the_forecast_suite_is_exact_for_a_workflow_that_is_alone(tmp_path):
    options = Options(workflows=1, seed=1000, out=tmp_path, start_workers=ThreadPoolExecutor)
    figures = runner.run(["forecast"], "", options)["measurements"]["forecast"]["figures"]
    true_median, _, within, learned_median, *_ = figures
    assert (true_median["value"], true_median["met"]) == (pytest.approx(0, abs=1e-6), True)
    assert (within["value"], learned_median["met"]) == (100, None)
    assert learned_median["value"] > 50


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
    options = Options(files=shared)
    cases = [case for name in ("paper", "loaded") for case in build_suite(name, options).cases]
    for case, row in zip(cases, rows, strict=True):
        _, pool, rates, lower_bound, _, _, _, *published = row.split(",")
        assert case.name == f"{pool} at {rates.replace(' ', ', ')}"
        assert case.scenario.lower_bound == pytest.approx(float(lower_bound), abs=0.006)
        assert case.best_published == min(map(float, filter(None, published)), default=None)
