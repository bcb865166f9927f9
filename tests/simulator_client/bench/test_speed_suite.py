"""The suite at toy sizes. It is checked for what it measures, and never for how fast that is."""

import json
import math

import numpy as np
import psutil
import pytest

from service.models.loading import Model
from service.policies.features.graphs import task_field
from service.policies.features.situation import Situation
from service.simulation.in_process import simulate
from simulator_client.bench import tables
from simulator_client.bench.figures import Figure
from simulator_client.bench.speed import capacity, pairs, pauses, suite
from simulator_client.bench.speed.plain_networks import PlainNetworks
from simulator_client.bench.speed.workloads import Sizes, Workloads
from support.builders import Spy, stream
from support.processes import run_command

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


@pytest.mark.parametrize("part", [name for name in suite.PARTS if name != "start-up"])
def test_a_part_gives_its_figures_and_leaves_no_process(part, program, monkeypatch):
    program("redis-server")
    for module in (capacity, pairs, pauses):
        monkeypatch.setattr(module, "store_names", lambda: ["Redis"])
    before = {*psutil.Process().children()}
    result = suite.measure([part], Workloads(Model.load(), TOY), print)
    timings = [figure for figure in result["figures"] if figure["unit"] == "ms"]
    assert result["figures"]
    assert all(0 < f["value"] < math.inf and f["beside"] != 0 for f in timings)
    assert len(tables.speed_table(result).rows) == len(result["figures"])
    assert {*psutil.Process().children()} <= before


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


def test_the_command_writes_its_results_and_report(tmp_path):
    refused = run_command("bench", "--suite", "speed", "--policy", "eft", cwd=tmp_path)
    assert (refused.returncode, "--only" in refused.stderr) == (2, True)
    done = run_command("bench", "--suite", "speed", "--only", "start-up", cwd=tmp_path)
    assert "start-up of --help" in done.stdout, done.stderr
    results = json.loads((tmp_path / "raise-bench" / "results.json").read_text())
    page = (tmp_path / "raise-bench" / "report.html").read_text()
    assert [figure["name"] in page for figure in results["speed"]["figures"]] == [True] * 4
