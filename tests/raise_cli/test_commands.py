import csv
import gzip
import json
import os
import shutil
import socket
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import psutil
import pytest

from service.core.reports import Report
from service.simulation.baselines import BASELINES
from simulator_client.pictures import drawing
from simulator_client.replay import http_scheduler
from support.builders import dag
from support.commands import json_here, run_here
from support.processes import COMMAND, has_ended, wait_for

ROOT = Path(__file__).resolve().parents[2]
SAMPLES = ROOT / "tests" / "simulator_client" / "files" / "samples"
NO_RUNTIMES = '<adag><job id="a"/><job id="b"/><child ref="b"><parent ref="a"/></child></adag>'


def test_replay_and_simulate_agree_on_generated_dax_files(start_server, tmp_path):
    files = [tmp_path / "montage.xml", tmp_path / "inspiral.xml"]
    for file in files:
        file.write_text(run_here("generate", file.stem, 20).stdout)
    scenario = [*files, "--machines", "4x2", "-n", 12, "--rate", 20, "--rate", 40, "--seed", 3]
    server = start_server("--learner", "off", "--api-key", "clé")
    replay = ["replay", *scenario, "--url", server.url, "--pool", "mine"]
    assert "got 401" in run_here(*replay).stderr

    replayed = json_here(*replay, "--api-key", "clé", "--flowtimes", tmp_path / "out.csv")
    simulated = json_here("simulate", *scenario)
    assert {key: replayed[key] for key in simulated} == simulated
    assert replayed["service_mean_flowtime"] == pytest.approx(simulated["mean_flowtime"])
    assert replayed["assign_latency_seconds"].keys() == {"p50", "p90", "p99", "max"}
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert sum(float(row["flowtime"]) for row in rows) / 12 == pytest.approx(
        replayed["mean_flowtime"]
    )
    assert "'mine' is in use" in run_here(*replay, "--api-key", "clé").stderr

    shared = ["--site", "lab", "-n", 5, "--seed", 1000, "--load", 3, "--failure-rate", 0.05]
    shared += ["--owner", "a=3", "--owner", "b", "--urgent", 0.2, "--deadlines", 0.4]
    replayed = json_here("replay", *shared, "--url", server.url, "--api-key", "clé")
    simulated = json_here("simulate", *shared)
    assert {key: replayed[key] for key in simulated} == simulated
    assert (simulated["asking"], simulated["measures"]["deadlines"]) == ("dispatch", 2)


def test_a_distorted_scenario_is_set_beside_eft_on_the_hints_and_on_the_truth():
    distortions = ["--hide", "both", "--slow", "s96-1=0.25", "--noise", 0.2, "--failure-rate", 0.05]
    report = json_here("simulate", "-n", 40, "--ask", "batch", *distortions)
    assert report["lower_bound"] < report["rules"]["eft-on-truth"] < report["rules"]["eft-on-hints"]
    assert report["mean_flowtime"] < report["rules"]["eft-on-hints"]
    assert sum(report["answers_by_policy"].values()) > report["tasks"]


def test_a_files_edge_bytes_count_where_machines_have_bandwidth(tmp_path):
    (tmp_path / "pool.yml").write_text("- {speed: 16, slots: 2, bandwidth: 1, count: 2}\n")
    report = json_here(
        "simulate", SAMPLES / "diamond-2.1.xml", "--machines", tmp_path / "pool.yml", "-n", 1
    )
    assert (report["machines"], report["mean_flowtime"]) == (2, 14.5)


def test_a_paced_replay_waits_for_each_events_time(monkeypatch):
    sleeps = []
    clock = SimpleNamespace(monotonic=lambda: 500 + sum(sleeps), sleep=sleeps.append)
    monkeypatch.setattr(http_scheduler, "time", clock)
    scheduler = http_scheduler.HttpScheduler(
        SimpleNamespace(call=lambda *_: {"place_again": []}), speedup=10
    )
    for now in (1000, 1020, 1020, 1050):
        scheduler.report(Report("task_finished", now, "w", "a"))
    assert sleeps == [0, 2, 0, 3]


def test_replay_says_when_there_is_no_service():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = run_here("replay", "--url", f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert result.returncode == 1
    assert "raise-scheduler serve" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.xml"], "missing.xml: cannot read it"),
        (["--machines", "7x4"], "7x4"),
        (["--machines", "6x0"], "6x0"),
        (["--machines", "many"], "'many'"),
        (["--rate", "0"], "above 0"),
        (["--rate", "nan"], "above 0"),
        (["--compare", "best"], "eft-ranked"),
        (["mosaic:30"], "montage"),
        (["--default-runtime", "nan"], "--default-runtime"),
        (["--slow", "s96-9=0.5"], "s96-4"),
        (["--slow", "s96-1"], "MACHINE=FACTOR"),
        (["--noise", "-1"], "noise"),
        (["--failure-rate", "1"], "--failure-rate"),
        (["--arrivals", "a.csv", "--rate", "3"], "not both"),
    ],
)
def test_bad_arguments_get_one_clear_line(tmp_path, arguments, words):
    result = run_here("simulate", *arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    assert words in line


def test_a_file_without_runtimes_is_inspected_and_submitted_but_needs_a_default_to_run(
    start_server, tmp_path
):
    file = tmp_path / "bare.dax.gz"
    file.write_bytes(gzip.compress(NO_RUNTIMES.encode()))
    summary = json_here("inspect", file)
    figures = [summary[key] for key in ("tasks", "edges", "total_runtime", "critical_path")]
    assert figures == [2, 1, None, None]

    answer = json_here("submit", file, "--url", start_server("--learner", "off").url)
    assert (answer["id"], [task["workload"] for task in answer["tasks"]]) == ("bare", [None, None])

    assert "--default-runtime" in run_here("simulate", file).stderr
    result = run_here("simulate", file, file, "-n", 1, "--default-runtime", 30, "--json")
    assert json.loads(result.stdout)["mean_flowtime"] == 2 * 30 * 16 / 96
    assert result.stderr.count("runtimes missing") == 1


def test_a_users_own_workflows_machines_and_arrivals(tmp_path):
    (tmp_path / "machines.csv").write_text("id,speed\nonly,2\n")
    (tmp_path / "arrivals.csv").write_text("time,workflow\n0,diamond-2.1\n1,diamond-1.5.json\n")
    report = json_here(
        *("simulate", SAMPLES / "diamond-2.1.xml", SAMPLES / "diamond-1.5.json"),
        *("--machines", "machines.csv", "--arrivals", "arrivals.csv", "--reference-speed", 2),
        cwd=tmp_path,
    )
    # Both hold 17 s of work and interleave on the one machine, ending at 31 and 34.
    assert report["mean_flowtime"] == (31 + 33) / 2
    assert report["lower_bound"] == 14.5


def test_inspect_lists_a_folder_and_names_what_it_cannot_read(tmp_path):
    shutil.copy(SAMPLES / "diamond-2.1.xml", tmp_path)
    (tmp_path / "README.md").write_text("# Notes")
    (tmp_path / "cut.xml").write_text(NO_RUNTIMES[:30])
    result = run_here("inspect", tmp_path, "--json")
    assert result.returncode == 2
    assert [summary["tasks"] for summary in json.loads(result.stdout)] == [4]
    assert "README.md: skipped" in result.stderr
    assert "cut.xml: line 1" in result.stderr


def test_inspect_summarises_and_draws(tmp_path):
    sample = SAMPLES / "diamond-2.1.xml"
    result = run_here("inspect", sample, "--draw", tmp_path / "dag.svg")
    assert "4 tasks, 4 edges" in result.stdout
    texts = "".join(ElementTree.parse(tmp_path / "dag.svg").getroot().itertext())
    assert "map (2)" in texts
    assert "critical path" in texts
    run_here("inspect", sample, "--draw", tmp_path / "dag.dot")
    dot = (tmp_path / "dag.dot").read_text()
    assert (dot.count("->"), dot.count("penwidth")) == (4, 2)


def test_a_name_that_the_font_lacks_is_drawn_without_a_warning(tmp_path, recwarn):
    drawing.draw(dag(a=1), "工作流", tmp_path / "dag.png", with_critical_path=True)
    assert (tmp_path / "dag.png").stat().st_size
    assert not [each for each in recwarn if "Glyph" in str(each.message)]


def test_help_and_inspect_load_neither_torch_nor_numba_and_simulate_no_torch():
    script = """
import sys
from raise_cli.app import app
from raise_cli.main import main

def run(*arguments, without=("torch", "numba")):
    sys.argv[1:] = arguments
    try:
        main()
    except SystemExit as end:
        assert end.code == 0, arguments
    assert not set(without) & set(sys.modules), arguments

files = sys.argv[1:]
run("--help")
for command in app.registered_commands:
    run(command.callback.__name__, "--help")
for source in (*files, "montage:25"):
    run("inspect", source)
run("simulate", "-n", "1", without=["torch"])
"""
    command = [sys.executable, "-P", "-c", script, *SAMPLES.iterdir()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    list_of_commands = result.stdout.partition("Commands:")[2].partition("Usage:")[0]
    assert ("rented" in list_of_commands, "..." in list_of_commands) == (True, False)
    assert "Usage: raise-scheduler bench" in result.stdout
    assert result.stdout.count("4 tasks") == len([*SAMPLES.iterdir()])


def test_a_killed_demo_takes_its_service_along(tmp_path):
    log = tmp_path / "log"
    with log.open("w") as file:
        demo = subprocess.Popen(
            [*COMMAND, "demo", "-n", "3", "--keep"],
            stdout=file,
            stderr=file,
            env={**os.environ, "TMPDIR": str(tmp_path)},
        )
    try:
        wait_for(lambda: "Ctrl-C" in log.read_text(), "the demo's report")
        [server] = psutil.Process(demo.pid).children()
    finally:
        demo.kill()
        demo.wait()
    assert "lower bound" in log.read_text()
    wait_for(lambda: has_ended(server), "the service to end")


def test_the_image_is_built_from_every_package_of_the_wheel():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    find = settings["tool"]["setuptools"]["packages"]["find"]
    paths = [Path(where, name.rstrip("*")) for where in find["where"] for name in find["include"]]
    found = [path for path in paths if (ROOT / path).is_dir()]
    assert len(found) == len(find["include"])
    let_in = (ROOT / ".dockerignore").read_text().splitlines()
    assert {f"!{path.parts[0]}" for path in found} <= {*let_in}


def lend_compiled_kernels(site):
    """Copy Numba's cache, which holds only for a source file of the same size and time."""
    for installed in (site / "service").rglob("*.py"):
        original = ROOT / installed.relative_to(site)
        shutil.copystat(original, installed)
        (cache := installed.parent / "__pycache__").mkdir(exist_ok=True)
        for kernel in original.parent.glob(f"__pycache__/{original.stem}.*.nb[ci]"):
            shutil.copy(kernel, cache)


def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    left_out = (
        ".*",
        "__pycache__",
        "build",
        "*.egg-info",
        "raise-bench",
        "raise-data",
        "raise-training",
    )
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(*left_out))
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index"]
    subprocess.run([*pip, "--no-build-isolation", "--target", site, source], check=True)
    lend_compiled_kernels(site)
    # -S keeps the editable install out, so that only the wheel's files can be imported.
    paths = os.pathsep.join([str(site), *(p for p in sys.path if p.endswith("site-packages"))])
    result = subprocess.run(
        [sys.executable, "-S", site / "bin" / "raise-scheduler", "demo", "-n", "4", "--json"],
        env={**os.environ, "PYTHONPATH": paths},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert (report["policy"], report["answers_by_policy"]) == ("raise", {"raise": report["tasks"]})
    assert report["rules"].keys() == {
        "eft",
        "eft-ranked",
        "heft",
        "peft",
        "est",
        "rule",
        *BASELINES,
    }
    assert report["service_mean_flowtime"] == pytest.approx(report["mean_flowtime"])
    assert report.keys() > {
        *("asking", "workflows", "machines", "eft_mean_flowtime", "ratio_to_eft", "lower_bound"),
        *(
            "decisions_sha256",
            "pool",
            "assign_latency_seconds",
            "model_versions",
            "learner_windows",
        ),
    }
