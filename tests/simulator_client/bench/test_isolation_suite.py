"""The isolation suite at toy sizes. What it measures is checked, and never how fast it is."""

import math
import time
from unittest.mock import Mock

import pytest

from simulator_client.bench.frame import Options
from simulator_client.bench.harness.open_loop import OpenLoopEngine
from simulator_client.bench.speed import isolation, long_polls
from support.marks import long

TOY = isolation.Sizes(20, 3, 400, 4, 40, 4, 0.05, 0.2, 1.0)
TARGETS = {
    "losing machines, at 100 calls a second": [100] * 5,
    "cancelling many workflows, at 100 calls a second": [100] * 2,
    "filling a large machine, at 100 calls a second": [100],
    "forecasting, at 100 calls a second": [100],
    "predicting the gain, at 20 calls a second": [100],
    "long polls in one full pool": [5, None],
    "long polls in a full pool each": [5],
}


@long
@pytest.mark.parametrize("case", TARGETS)
def test_a_case_gives_its_figures_with_their_limits(case, monkeypatch):
    monkeypatch.setattr(long_polls, "_COMPLETIONS", 3)
    figures = list(isolation.cases(Options(), TOY)[case])
    assert [figure.target for figure in figures] == TARGETS[case]
    assert all(0 <= figure.value < math.inf for figure in figures)


def test_a_stall_shows_in_every_call_that_fell_due_during_it():
    stalls = [0.0, 0.5]

    def post(path, **body):
        time.sleep(stalls.pop(0) if stalls else 0)
        return {"cursor": 0, "assignments": body["ready"]}

    waits, seconds = OpenLoopEngine(Mock(post=post), 100).waits_during(lambda: time.sleep(0.3))
    assert len(waits) == pytest.approx(seconds * 100, abs=1)
    assert min(waits[:30]) > 0.2
