"""Checks that the run-time model is not fitted to the recorded families, by leaving each one out.

For each family, the model's settings are chosen on streams of the other families. The chosen ones
then run the benchmark's streams, which have that family, beside another checkout's deferring batch.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from math import inf
from pathlib import Path
from statistics import fmean, geometric_mean
from unittest.mock import patch

from service.core.forecast.run_times import completions, sizes, task_types
from service.policies.rules import EFT
from service.simulation import engine
from service.simulation.in_process import simulate
from service.simulation.scenario import Scenario
from simulator_client.bench.figures import Figure, Table
from simulator_client.bench.frame import Options, Result, fingerprint
from simulator_client.bench.harness.servers import Service
from simulator_client.replay.http_scheduler import HttpScheduler
from simulator_client.replay.pool_client import PoolClient
from simulator_client.workloads import distortions
from simulator_client.workloads.recorded_runs import RUNS, RecordedRun, family_of, recorded_stream

_TUNING_SEEDS = (1000, 1001)
# The shipped settings, and each of them that a recorded family gave the reason for, undone.
_SHIPPED, _NO_BORROWED_SIZES = "as shipped", "entry tasks have no size"
_SETTINGS: dict[str, list[tuple[object, str, float]]] = {
    _SHIPPED: [],
    _NO_BORROWED_SIZES: [],
    "slopes hold at any size": [(sizes, "_LEAST_REACH", inf)],
    "no allowance for long tails": [
        (completions, "_LONG_STREAK", 3),
        (completions, "_MOST_ALIKE", 1),
        (task_types, "_LONGER", 1),
    ],
}


def figures(
    runs: Sequence[RecordedRun], seeds: Sequence[int], release: Path, options: Options
) -> Iterator[Figure | Table]:
    count = options.workflows or RUNS
    streams = [recorded_stream(runs, seed, count) for seed in seeds]
    jobs = {
        ("release", fingerprint(s), str(release)): partial(_served, release, s) for s in streams
    }
    released = list(options.run_all("the other checkout", jobs).values())
    rows, worst = [], 0.0
    for family in sorted({run.family for run in runs}):
        others = [run for run in runs if run.family != family]
        chosen = _best([recorded_stream(others, s, -(-count // 2)) for s in _TUNING_SEEDS], options)
        ours = _run(chosen, streams, options)
        whole, own = (_ratio(streams, ours, released, only) for only in (None, family))
        rows.append([family, chosen, f"{whole:.3f}", f"{own:.3f}" if own else ""])
        worst = max(worst, whole or 0.0, own or 0.0)
    yield Table(["left out", "chosen", "all workflows", "the family's own"], rows)
    yield Figure("families left out: over the other checkout, worst", worst, "times", None, 1.0)


def _best(streams: Sequence[Scenario], options: Options) -> str:
    def score(name: str) -> float:
        return geometric_mean(fmean(run["flowtimes"]) for run in _run(name, streams, options))

    return min(_SETTINGS, key=score)


def _run(name: str, streams: Sequence[Scenario], options: Options) -> list[Result]:
    jobs = {("left out", fingerprint(s), name): partial(_simulated, name, s) for s in streams}
    return list(options.run_all(name, jobs).values())


def _simulated(name: str, scenario: Scenario) -> Result:
    if name == _NO_BORROWED_SIZES:
        scenario = distortions.without_borrowed_sizes(scenario)
    with ExitStack() as stack:
        for setting in _SETTINGS[name]:
            stack.enter_context(patch.object(*setting))
        return {"flowtimes": simulate(distortions.without_workloads(scenario), EFT).flowtimes}


def _served(checkout: Path, scenario: Scenario) -> Result:
    told = distortions.without_sizes(distortions.without_workloads(scenario))
    with (
        Service("SQLite", ("--policy", "eft"), checkout) as service,
        closing(PoolClient(service.url, "default")) as client,
    ):
        outcome = engine.run(replace(told, asking="defer"), HttpScheduler(client))
    return {"flowtimes": outcome.flowtimes}


def _ratio(
    streams: Sequence[Scenario], ours: list[Result], theirs: list[Result], family: str | None
) -> float | None:
    """Return the ratio of mean flowtimes, over one family's workflows or over all."""
    pairs = [
        (own, other)
        for stream, a, b in zip(streams, ours, theirs, strict=True)
        for arrival, own, other in zip(stream.arrivals, a["flowtimes"], b["flowtimes"], strict=True)
        if family in (None, family_of(arrival))
    ]
    return sum(own for own, _ in pairs) / sum(other for _, other in pairs) if pairs else None
