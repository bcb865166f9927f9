"""The commands, where PyTorch is not installed."""

import json
import os
import subprocess
from contextlib import closing

import pytest

from raise_cli.torch_check import needs_torch
from service.policies.rules import EFT
from simulator_client.replay.pool_client import PoolClient
from simulator_client.replay.runs import run_over_http
from support.builders import stream
from support.processes import COMMAND, metric, run_json, wait_for


@pytest.fixture
def no_torch(tmp_path, monkeypatch):
    """Hides it from every process that the test starts."""
    site = tmp_path / "site"
    site.mkdir()
    (site / "sitecustomize.py").write_text(
        "import sys\nsys.modules.update(torch=None, torch_geometric=None)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)


@pytest.mark.parametrize(
    ("line", "needed"),
    [
        ("", False),
        ("--version", False),
        ("no-such-command", False),
        ("demo --json", False),
        ("demo -n 3 --keep", True),
        ("serve", True),
        ("serve --help", False),
        ("serve --learner off", False),
        ("serve --port 0 --learner=off", False),
        ("serve --learner off --learner thread", True),
        ("serve --learner external", False),
        ("serve --learner nonsense", False),
        ("serve --policy eft", False),
        ("serve --policy goodrl", True),
        ("plan montage:9 --method tfp-rl", False),
        ("train --help", False),
    ],
)
def test_only_what_trains_needs_torch(line, needed):
    assert needs_torch(line.split()) is needed


def test_a_variable_counts_as_its_flag_does(monkeypatch):
    monkeypatch.setenv("RAISE_LEARNER", "off")
    assert not needs_torch(["serve"])
    assert needs_torch(["serve", "--learner", "process"])


@pytest.mark.parametrize(
    "line", ["serve --port 0", "demo --keep", "learn", "train", "train --profile rl-np", "bench"]
)
def test_a_command_that_lacks_torch_says_so_in_one_line_and_writes_nothing(
    no_torch, tmp_path, line
):
    folder = tmp_path / "empty"
    folder.mkdir()
    result = subprocess.run(
        [*COMMAND, *line.split()], cwd=folder, capture_output=True, text=True, timeout=120
    )
    [error] = result.stderr.splitlines()
    assert result.returncode == 1
    assert "needs torch and torch_geometric" in error
    assert "pip install" in error
    assert not [*folder.iterdir()]


def test_the_demo_decides_without_torch_as_a_learning_service_does(request, start_server):
    scenario = ["-n", 90, "--rate", 36, "--seed", 1]
    # It records transitions, as a service with a learner does, but never changes its model.
    server = start_server("--learner", "external")
    recorded = run_json("replay", *scenario, "--url", server.url)
    request.getfixturevalue("no_torch")
    result = subprocess.run(
        [*COMMAND, "demo", "--paper", "-n", "90", "--json"], capture_output=True, text=True
    )
    report = json.loads(result.stdout)
    assert report["tasks"] > 2048, "a learner would start after this many"
    assert report["decisions_sha256"] == recorded["decisions_sha256"]
    assert "torch" not in result.stderr


def test_a_service_without_a_learner_answers_and_takes_snapshots(no_torch, start_server):
    server = start_server("--learner", "off", "--snapshot-every", 1)
    with closing(PoolClient(server.url, "replay")) as client:
        run_over_http(stream(3, rate=9), client, [EFT], lambda *_: None)
    assert metric(server.client, "raise_assignments_total", policy="raise")
    wait_for(lambda: metric(server.client, "raise_snapshots_total"), "a snapshot")
    assert not metric(server.client, "raise_snapshots_total", outcome="failed")


def test_the_planning_networks_run_without_torch(no_torch):
    methods = ["--method", "tfp-rl", "--method", "rl-np"]
    assert run_json("plan", "montage:9", *methods, "--max-evaluations", 4)["plans"]
