from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import geometric_mean

import pytest

from service.policies.rules import EFT
from service.simulation.baselines import BASELINES, run_baseline
from service.simulation.in_process import simulate
from simulator_client.bench import runner
from simulator_client.bench.frame import Options
from simulator_client.workloads import two_owners
from simulator_client.workloads.shared_nodes import shared_nodes


@pytest.fixture
def options(tmp_path):
    return Options(
        workflows=3, seed=1000, out=tmp_path, start_workers=lambda: ThreadPoolExecutor(1)
    )


def measured(only, options):
    result = runner.run(["shared"], only, options)["measurements"]["shared"]
    return {figure["name"]: figure for figure in result["figures"]}, result["tables"]


def test_the_targets_are_ratios_of_whole_runs_and_a_second_run_needs_no_workers(options):
    figures, tables = measured("lab, loads", options)
    assert [row[0] for row in tables[0]["rows"]] == ["/dispatch", *BASELINES]
    assert {"p95", "slowest", "gpu used"} < {*tables[2]["headings"], *tables[3]["headings"]}
    streams = [shared_nodes(1000, load, runs=3) for load in (0.4, 0.8)]
    pairs = [(simulate(each, EFT), run_baseline(each, "spread")) for each in streams]
    mean = figures["/dispatch, lab: mean flowtime over spread's"]
    ratios = [ours.mean_flowtime / theirs.mean_flowtime for ours, theirs in pairs]
    assert (mean["value"], mean["target"]) == (geometric_mean(ratios), 0.66)
    slowest = max(max(ours.flowtimes) / max(theirs.flowtimes) for ours, theirs in pairs)
    assert figures["/dispatch, lab: both loads, slowest over spread's"]["value"] == slowest
    assert figures["deferring batch, lab: both loads, slowest over spread's"]["target"] is None
    assert measured("lab, loads", replace(options, start_workers=None)) == (figures, tables)


@pytest.mark.parametrize(
    ("only", "runs", "names"),
    [
        ("training, urgent", 10, ["their time alone", "deadlines missed", "slowest over spread's"]),
        ("genomics, overloaded", 2, ["overloaded, slowest over spread's"]),
        ("paper", 1, ["mean flowtime over eft's"]),
    ],
)
def test_each_case_gives_its_figures(options, only, runs, names):
    figures, _ = measured(only, replace(options, workflows=runs))
    assert all(map(str.endswith, figures, names))
    assert len(figures) == len(names)


def test_the_fairness_case_tells_shares_from_oldest_first(options, monkeypatch):
    monkeypatch.setattr(two_owners, "_LARGE_TASKS", 40)
    _, [table] = measured("fairness", options)
    ratios = {who: float(ratio) for who, ratio in table["rows"]}
    assert 0.8 < ratios["/dispatch"] < 1.3 < ratios["first-fit"]
