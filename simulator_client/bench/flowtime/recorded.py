"""The recorded suite: what it costs not to be told run times, and whether the quantiles hold."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, geometric_mean

from service.core.errors import InvalidInputError
from service.models.loading import Model, load_policy
from service.simulation import engine
from service.simulation.baselines import run_baseline
from service.simulation.in_process import InProcessScheduler
from service.simulation.scenario import Scenario
from simulator_client.bench.figures import Figure, Table
from simulator_client.bench.flowtime import left_out
from simulator_client.bench.frame import Cases, Options, Result, checkout_of, fingerprint
from simulator_client.files.walking import read_traces
from simulator_client.workloads import distortions
from simulator_client.workloads.recorded_runs import RUNS, RecordedRun, recorded_stream
from simulator_client.workloads.shared_nodes import RUNS as SHARED_RUNS
from simulator_client.workloads.shared_nodes import shared_nodes

_SEEDS, _LOADS = (1, 2, 3, 4, 5), (0.4, 0.8)
_RECORDED_LIMIT, _SHARED_LIMIT, _RULE_LIMIT = 1.25, 1.10, 1.01
# In percent: how many tasks may outrun their predicted 90th percentile.
_OUTRAN_RANGE = (5.0, 15.0)

_TRUTH, _NOTHING = "told the truth", "told nothing"
_OWN_SIZES = "told nothing, and entry tasks have no size"
_Runner = Callable[[Scenario], Result]


def cases(options: Options) -> Cases:
    found = {
        "recorded runs": _recorded(options),
        "shared nodes, with sizes": _shared(options, with_sizes=True),
        "shared nodes, without sizes": _shared(options, with_sizes=False),
    }
    if options.against:
        found["families left out"] = _left_out(options, checkout_of(options))
    return found


def _recorded_runs(options: Options) -> list[RecordedRun]:
    """Read the folder `runs`, which has a folder of recorded runs for each family."""
    folders = sorted(options.files.rglob("runs")) if options.files else []
    families = [each for each in sorted(folders[0].iterdir()) if each.is_dir()] if folders else []
    runs = [
        RecordedRun.of(family.name, trace)
        for family in families
        for _, trace in read_traces(family, options.remark)
    ]
    if not runs:
        raise InvalidInputError(
            "missing_file",
            "this case needs --files FOLDER, with recorded runs in runs/FAMILY/ below it; "
            "without any, use --only 'shared nodes'",
        )
    return runs


def _recorded(options: Options) -> Iterator[Figure | Table]:
    runs, count = _recorded_runs(options), options.workflows or RUNS
    streams = {f"seed {s}": recorded_stream(runs, s, count) for s in options.seeds(_SEEDS)}
    runners: dict[str, _Runner] = {
        _TRUTH: _dispatched,
        _NOTHING: _told_nothing,
        _OWN_SIZES: _told_own_sizes,
        f"the rule, {_TRUTH}": partial(_dispatched, policy="eft"),
        f"the rule, {_NOTHING}": partial(_told_nothing, policy="eft"),
        "spread": partial(_baseline, "spread"),
        "fastest-fit": partial(_baseline, "fastest-fit"),
    }
    results = _run_all("recorded runs", streams, runners, options)
    means = {who: [fmean(run["flowtimes"]) for run in each] for who, each in results.items()}
    rows = [[who, *(f"{m:,.0f}" for m in (*each, fmean(each)))] for who, each in means.items()]
    yield Table(["mean flowtime (s)", *streams, "mean"], rows)
    for who, limit in ((_NOTHING, _RECORDED_LIMIT), (_OWN_SIZES, None)):
        yield _ratio(f"recorded runs: {who}, over {_TRUTH}", means[who], means[_TRUTH], limit)
    for who in (_TRUTH, _NOTHING):
        what = f"recorded runs: {who}, over the rule"
        yield _ratio(what, means[who], means[f"the rule, {who}"], _RULE_LIMIT)
    yield from _outran("recorded runs", results[_NOTHING])


def _shared(options: Options, with_sizes: bool) -> Iterator[Figure | Table]:
    count, name = options.workflows or SHARED_RUNS, f"with{'' if with_sizes else 'out'} sizes"
    draw = partial(shared_nodes, runs=count, with_sizes=with_sizes)
    seeds = options.seeds(_SEEDS)
    streams = {f"load {load:g}, seed {s}": draw(s, load) for load in _LOADS for s in seeds}
    runners: dict[str, _Runner] = {_TRUTH: _dispatched, _NOTHING: _told_no_speeds_either}
    results = _run_all(f"shared nodes, {name}", streams, runners, options)
    truth, nothing = ([fmean(r["flowtimes"][count // 2 :]) for r in results[w]] for w in runners)
    what = f"shared nodes, {name}: second half, over fully informed"
    yield _ratio(what, nothing, truth, _SHARED_LIMIT)
    yield from _outran(f"shared nodes, {name}", results[_NOTHING])


def _left_out(options: Options, release: Path) -> Iterator[Figure | Table]:
    yield from left_out.figures(_recorded_runs(options), options.seeds(_SEEDS), release, options)


def _run_all(
    stage: str, streams: Mapping[str, Scenario], runners: Mapping[str, _Runner], options: Options
) -> dict[str, list[Result]]:
    checksum = Model.load().checksum
    keys = {name: (fingerprint(scenario), checksum) for name, scenario in streams.items()}
    jobs = {
        ("recorded", keys[name], who): partial(run, scenario)
        for who, run in runners.items()
        for name, scenario in streams.items()
    }
    results = options.run_all(stage, jobs)
    return {who: [results["recorded", key, who] for key in keys.values()] for who in runners}


def _dispatched(scenario: Scenario, policy: str = "raise") -> Result:
    scheduler = InProcessScheduler(load_policy(policy))
    flowtimes = engine.run(replace(scenario, asking="dispatch"), scheduler).flowtimes
    accuracy = scheduler.pool.estimates.accuracy
    return {"flowtimes": flowtimes, "predicted": accuracy.count, "outran": accuracy.outran}


def _told_nothing(scenario: Scenario, policy: str = "raise") -> Result:
    return _dispatched(distortions.without_workloads(scenario), policy)


def _told_own_sizes(scenario: Scenario) -> Result:
    return _told_nothing(distortions.without_borrowed_sizes(scenario))


def _told_no_speeds_either(scenario: Scenario) -> Result:
    return _told_nothing(distortions.without_speeds(scenario))


def _baseline(name: str, scenario: Scenario) -> Result:
    return {"flowtimes": run_baseline(scenario, name).flowtimes}


def _ratio(name: str, ours: Sequence[float], truth: Sequence[float], limit: float | None) -> Figure:
    ratios = [value / beside for value, beside in zip(ours, truth, strict=True)]
    note = "geometric mean of " + " ".join(f"{ratio:.2f}" for ratio in ratios)
    return Figure(name, geometric_mean(ratios), "times", None, limit, note=note)


def _outran(name: str, runs: Sequence[Result]) -> Iterator[Figure]:
    shares = [100 * run["outran"] / run["predicted"] for run in runs if run["predicted"]]
    what, (least, most) = f"{name}: tasks that outran their 90th percentile", _OUTRAN_RANGE
    if shares:
        yield Figure(f"{what}, least", min(shares), "%", None, least, "less")
        yield Figure(f"{what}, most", max(shares), "%", None, most)
