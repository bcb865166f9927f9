from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import geometric_mean

import pytest

from service.models.loading import load_policy
from service.policies.rules import EFT
from service.simulation.baselines import BASELINES, run_baseline
from service.simulation.in_process import simulate
from simulator_client.bench import runner
from simulator_client.bench.flowtime.scenarios import build_suite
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
    assert [row[0] for row in tables[0]["rows"]] == ["/dispatch", "the rule", *BASELINES]
    assert {"p95", "slowest", "gpu used"} < {*tables[2]["headings"], *tables[3]["headings"]}
    streams = [shared_nodes(1000, load, runs=3) for load in (0.4, 0.8)]
    pairs = [
        (simulate(each, load_policy("raise")), run_baseline(each, "spread")) for each in streams
    ]
    mean = figures["/dispatch, lab: mean flowtime over spread's"]
    ratios = [ours.mean_flowtime / theirs.mean_flowtime for ours, theirs in pairs]
    assert (mean["value"], mean["target"]) == (geometric_mean(ratios), 0.66)
    rule = [simulate(each, EFT).mean_flowtime for each in streams]
    ratios = [ours.mean_flowtime / theirs for (ours, _), theirs in zip(pairs, rule, strict=True)]
    mean = figures["/dispatch, lab: loads 0.4 and 0.8, mean flowtime over the rule's"]
    assert (mean["value"], mean["target"]) == (geometric_mean(ratios), 0.95)
    slowest = max(max(ours.flowtimes) / max(theirs.flowtimes) for ours, theirs in pairs)
    assert figures["/dispatch, lab: both loads, slowest over spread's"]["value"] == slowest
    assert figures["deferring batch, lab: both loads, slowest over spread's"]["target"] is None
    assert measured("lab, loads", replace(options, start_workers=None)) == (figures, tables)


@pytest.mark.parametrize(
    ("only", "runs", "names"),
    [
        ("training, urgent", 10, ["their time alone", "deadlines missed", "slowest over spread's"]),
        ("genomics, overloaded", 2, ["over the rule's", "slowest over spread's"]),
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


def test_the_dispatch_suite_compares_with_the_rule_and_eft(options):
    result = runner.run(["dispatch"], "loaded", replace(options, workflows=2))
    figures = {f["name"]: f for f in result["measurements"]["dispatch"]["figures"]}
    cases = build_suite("loaded", replace(options, workflows=2)).cases
    ratios = [
        simulate(replace(case.scenario, asking="dispatch"), load_policy("raise")).mean_flowtime
        / simulate(case.scenario, EFT).mean_flowtime
        for case in cases
    ]
    assert figures["loaded: over eft"]["value"] == pytest.approx(geometric_mean(ratios))
    assert [figures[f"loaded: over {rival}"]["target"] for rival in ("eft", "rule")] == [0.85, 0.96]
