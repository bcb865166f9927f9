import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from service.core.errors import InvalidInputError
from service.models.loading import load_policy
from service.simulation.in_process import simulate
from simulator_client.bench import runner
from simulator_client.bench.flowtime import stored_models
from simulator_client.bench.frame import Options
from simulator_client.files.walking import read_traces
from simulator_client.workloads.distortions import without_workloads
from simulator_client.workloads.recorded_runs import RecordedRun, recorded_stream


@pytest.fixture
def options(tmp_path):
    for family, seconds in (("long", 100), ("short", 3)):
        tasks = [
            {
                "name": f"{family}_{n}",
                "runtime": seconds * n,
                "files": [{"name": f"in{n}", "link": "input", "size": 1000 * n}],
            }
            for n in range(1, 13)
        ]
        (folder := tmp_path / "runs" / family).mkdir(parents=True)
        (folder / "run.json").write_text(json.dumps({"workflow": {"tasks": tasks}}))
    workers = lambda: ThreadPoolExecutor(1)  # noqa: E731
    return Options(tmp_path, workflows=4, seed=1000, out=tmp_path / "out", start_workers=workers)


def measured(only, options):
    result = runner.run(["recorded"], only, options)["measurements"]["recorded"]
    return result["figures"], result["tables"]


def test_the_target_is_told_nothing_over_told_the_truth(options):
    runs = [
        RecordedRun.of(family, trace)
        for family in ("long", "short")
        for _, trace in read_traces(options.files / "runs" / family, print)
    ]
    assert [spec.size for spec in runs[0].dag.specs[:2]] == [1000, 2000]
    stream = recorded_stream(runs, 1000, 4)
    told, untold = (simulate(s, load_policy("raise")) for s in (stream, without_workloads(stream)))
    ratio = untold.mean_flowtime / told.mean_flowtime
    figure = measured("recorded runs", options)[0][0]
    assert (figure["value"], figure["target"]) == (pytest.approx(ratio), 1.25)
    assert ratio > 1


def test_shared_nodes_need_no_files_and_recorded_runs_say_that_they_do(options):
    figures, _ = measured("with sizes", replace(options, files=None))
    assert figures[0]["target"] == 1.10
    with pytest.raises(InvalidInputError, match="runs/FAMILY"):
        measured("recorded runs", replace(options, files=None))


def test_each_family_is_left_out_in_turn(options):
    this_checkout = Path(__file__).parents[3]
    [figure], [table] = measured("left out", replace(options, against=this_checkout))
    assert [row[0] for row in table["rows"]] == ["long", "short"]
    ratios = [float(cell) for row in table["rows"] for cell in row[2:] if cell]
    assert figure["value"] == pytest.approx(max(ratios), abs=1e-3)


def test_the_shipped_ensemble_keeps_the_score_that_it_was_stored_with():
    [figure] = stored_models.cases(Options())["stored model raise"]
    assert figure.value == pytest.approx(figure.beside, rel=0.005)
