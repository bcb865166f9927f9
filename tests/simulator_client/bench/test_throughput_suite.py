"""The throughput suite at toy sizes. What it measures is checked, and never how fast it is."""

import math
from pathlib import Path

import pytest

import service
from simulator_client.bench.frame import Options
from simulator_client.bench.harness.servers import NOT_LEARNING, Service
from simulator_client.bench.speed import throughput
from simulator_client.bench.speed.steady_engine import (
    QueueingEngine,
    SteadyEngine,
    one_slot_machines,
)
from support.marks import long

TOY = throughput.Sizes(large_machines=48, large_line=300, turns=1, dask_tasks=120)


def test_each_engine_keeps_its_line_and_the_ensemble_decides():
    with Service("SQLite", NOT_LEARNING) as server:
        for name, build in zip("ab", throughput.CLUSTERS.values(), strict=True):
            engine = SteadyEngine(server.connect(name), cluster := build(40), 100)
            for _ in range(20):
                engine.report(3, with_workflows=True)
            engine.top_up()
            assert (len(cluster.machines), engine.finished) == (40, 60)
            assert 100 <= server.metric("raise_tasks_waiting", pool=name) == engine.waiting < 140
        for name, in_batches in (("single", False), ("batch", True)):
            engine = QueueingEngine(server.connect(name), one_slot_machines(8), 20, in_batches)
            for _ in range(10):
                engine.report(8, with_workflows=True)
            assert server.metric("raise_tasks_queued", pool=name) == 8 + engine.waiting >= 28
        assert server.metric("raise_events_total", outcome="applied") == 2 * 60 + 2 * 80
        by_the_ensemble = server.metric("raise_assignments_total", policy="raise")
        assert by_the_ensemble == server.metric("raise_assignments_total")


@long
@pytest.mark.parametrize(
    ("case", "targets"),
    [
        ("one call, shared nodes", [6]),
        ("large pool, one-slot machines", [3, 100]),
        ("batches beside the release", [2, 2]),
        ("batches beside Dask", [None]),
        ("memory", [2]),
    ],
)
def test_a_case_gives_its_figures_with_their_limits(case, targets, monkeypatch):
    monkeypatch.setattr(throughput, "available_stores", lambda remark: ["SQLite"])
    monkeypatch.setattr(throughput, "_CALLS_A_TURN", 10)
    monkeypatch.setattr(throughput, "_BATCHES_A_TURN", 1)
    monkeypatch.setattr(throughput, "_WORKFLOW_SIZES", [1000])
    options = Options(against=Path(service.__file__).parents[1])
    figures = list(throughput.cases(options, TOY)[case])
    assert [figure.target for figure in figures] == targets
    assert all(0 < figure.value < math.inf for figure in figures)
