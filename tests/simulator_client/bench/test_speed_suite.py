"""The speed suites at toy sizes. What they measure is checked, and never how fast it is."""

import json
import math

import numpy as np
import psutil
import pytest

from service.core.errors import UnavailableError
from service.models.loading import Model
from service.policies.features.graphs import task_field
from service.policies.features.situation import Situation
from service.simulation.in_process import simulate
from simulator_client.bench import runner, tables
from simulator_client.bench.figures import Figure
from simulator_client.bench.frame import Options
from simulator_client.bench.speed import capacity, console, pairs, readers, release, scaling, suite
from simulator_client.bench.speed.plain_networks import PlainNetworks
from simulator_client.bench.speed.workloads import Sizes, Workloads
from support.builders import Spy, stream
from support.commands import run_here
from support.marks import long

TOY = Sizes(
    decisions=60,
    plain_decisions=6,
    large_machines=12,
    large_tasks=400,
    long_workflow=40,
    batch=4,
    clients=2,
    trial_seconds=0.2,
    window=50,
)


def test_the_plain_modules_are_the_networks_that_serve():
    model = Model.load()
    plain, served, compared = PlainNetworks(model), model.ensemble(), []

    def look(context, _):
        if context.pool.assignment_count % 20 == 19:
            situation = Situation(context)
            columns = [context.table.rows[each.machine.id] for each in situation.candidates]
            expected = served.actors.scores(task_field(situation, served.features))
            scores = plain.scores(situation)
            np.testing.assert_allclose(scores[:, columns], expected, rtol=1e-3, atol=1e-3)
            compared.append(scores.shape)

    simulate(stream(6, rate=200), Spy(served, look))
    assert {*compared} == {(5, 24)}


@long
@pytest.mark.parametrize("part", [name for name in suite.PARTS if name != "start-up"])
def test_a_part_gives_its_figures_and_leaves_no_process(part, program, monkeypatch):
    program("redis-server")
    monkeypatch.setattr(pairs, "_BATCH_ROUNDS", 5)
    monkeypatch.setattr(capacity, "_MOST_TRIALS", 3)
    before = {*psutil.Process().children()}
    result = runner.measure(
        "speed", {part: suite.PARTS[part](Workloads(Model.load(), TOY, ["Redis"]))}, Options()
    )
    timings = [figure for figure in result["figures"] if figure["unit"] == "ms"]
    assert result["figures"]
    assert all(0 < f["value"] < math.inf and f["beside"] != 0 for f in timings)
    [table] = tables.measurement_tables("speed", result)
    assert len(table.rows) == len(result["figures"])
    assert {*psutil.Process().children()} <= before


@long
@pytest.mark.parametrize(
    ("case", "targets"),
    [("sync", [20, 20]), ("events", [20]), ("dispatch beside tasks", [3, 3, 3])],
)
def test_a_scaling_case_gives_its_figures_with_their_limits(case, targets):
    cases = scaling.cases(Options(), scale=0.002 if "dispatch" in case else 0.02)
    [figures] = [list(each) for name, each in cases.items() if name.startswith(case)]
    assert [figure.target for figure in figures] == targets
    assert all(0 < figure.ratio < math.inf for figure in figures)


@long
def test_the_console_suite_times_each_view_and_a_real_forecast(forecasts, monkeypatch):
    monkeypatch.setattr(console, "_REPEATS", 1)
    forecast, *others = console.figures(machines=2, tasks=200, calls=5)
    assert forecast.note.startswith("made")
    assert [figure.target for figure in others] == [1000] * 5 + [100, 100, 1000]
    assert all(0 < figure.value < math.inf for figure in others)


def test_the_release_suite_runs_the_other_checkouts_code(tmp_path):
    work = Workloads(Model.load(), TOY, ["SQLite"])
    (tmp_path / "raise_cli").mkdir()
    (tmp_path / "raise_cli" / "__init__.py").write_text("raise SystemExit('the other code')")
    with pytest.raises(UnavailableError, match="the other code"):
        list(release.assign(work, "SQLite", tmp_path))


def test_the_readers_suite_reads_a_file_at_two_sizes():
    seconds, memory = readers.cases(Options(), size=30)["DAX 2.1, chain"]
    assert (seconds.ratio > 0, memory.note) == (True, "300 tasks beside 30")


@pytest.mark.parametrize(
    ("figure", "ratio", "met"),
    [
        (Figure("", 9.0, "ms", 2.0, 4), 4.5, False),
        (Figure("", 8.0, "ms", 2.0, 4), 4, True),
        (Figure("", 1.0, "ms", 39.0, 40, "less"), 39, False),
        (Figure("", 1.0, "ms", 41.0, 40, "less"), 41, True),
        (Figure("", 101.0, "ms", target=100), None, False),
        (Figure("", 1.0, "s"), None, None),
    ],
)
def test_a_target_can_be_missed(figure, ratio, met):
    assert (figure.ratio, figure.met) == (ratio, met)


def test_the_command_writes_its_results_and_report(tmp_path, monkeypatch):
    monkeypatch.setattr(capacity, "_STARTS", 1)
    refused = run_here("bench", "--suite", "speed", "--policy", "eft", cwd=tmp_path)
    assert (refused.returncode, "--only" in refused.stderr) == (2, True)
    done = run_here("bench", "--suite", "speed", "--only", "start-up", cwd=tmp_path)
    assert "start-up of --help" in done.stdout, done.stderr
    results = json.loads((tmp_path / "raise-bench" / "results.json").read_text())
    page = (tmp_path / "raise-bench" / "report.html").read_text()
    assert [figure["name"] in page for figure in results["speed"]["figures"]] == [True] * 4
