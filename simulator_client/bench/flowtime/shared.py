"""The shared suite: `/dispatch` and the deferring batch beside the baselines, on shared nodes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import starmap
from statistics import fmean, geometric_mean
from typing import NamedTuple

from service.policies.base import Policy
from service.policies.rules import EFT
from service.simulation.baselines import BASELINES, run_baseline
from service.simulation.in_process import simulate
from service.simulation.scenario import Asking, Scenario
from simulator_client.bench.figures import Figure, Table
from simulator_client.bench.flowtime.entrants import chosen_entrant
from simulator_client.bench.frame import Cases, Options, Result, fingerprint
from simulator_client.replay.measures import Yardstick, measures_tables
from simulator_client.workloads.shared_nodes import RUNS, SITES, shared_nodes, urgent_mix
from simulator_client.workloads.two_owners import LARGE_OWNER, two_owners

_DISPATCH, _DEFER, _RULE = "/dispatch", "deferring batch", "the rule"
_ASKINGS: dict[str, Asking] = {_DISPATCH: "dispatch", _DEFER: "defer", _RULE: "dispatch"}
_SEEDS = (1, 2, 3, 4, 5)
_LOADS, _OVERLOAD = (0.4, 0.8), 1.2
# They hold for `/dispatch` on the first site. The other sites show whether it is tuned to that.
_TARGETS = {"mean": 0.66, "rule": 0.95, "best": 1.0, "slowest": 1.5, "urgent": 1.2, "missed": 10.0}
_OTHER_SITES_TARGETS = {"rule": 1.01}
_FAIR_RANGE = (0.8, 1.15)

# Each stream's name, and each scheduler's measures of it.
_Runs = dict[str, dict[str, Result]]


class _Trial(NamedTuple):
    """One way of asking on one site, with its seeds and targets."""

    who: str
    site: str
    options: Options
    seeds: Sequence[int]
    targets: Mapping[str, float]

    def at_load(self, load: float) -> _Runs:
        return self.run(f"load {load:g}", lambda seed, *rest: shared_nodes(seed, load, *rest))

    def run(self, name: str, draw: Callable[..., Scenario]) -> _Runs:
        site, runs = SITES[self.site], self.options.workflows or RUNS
        streams = {f"{name}, seed {seed}": draw(seed, site, runs) for seed in self.seeds}
        return _run_all(
            f"{self.site}, {name}", streams, [self.who, _RULE, *BASELINES], self.options
        )

    def figure(self, what: str, value: float, target: str, note: str) -> Figure:
        name, unit = f"{self.who}, {self.site}: {what}", "%" if target == "missed" else "times"
        return Figure(name, value, unit, None, self.targets.get(target), note=note)

    def worst(self, what: str, ratios: dict[str, float], target: str) -> Figure:
        stream = max(ratios, key=ratios.__getitem__)
        return self.figure(what, ratios[stream], target, f"{stream} is worst of {_listed(ratios)}")

    def over_the_rule(self, stream: str, runs: _Runs, target: str) -> Figure:
        ratios = _ratios(runs, self.who, "mean_flowtime", [_RULE])
        mean, note = geometric_mean(ratios.values()), f"geometric mean of {_listed(ratios)}"
        return self.figure(f"{stream}, mean flowtime over the rule's", mean, target, note)

    def slowest(self, stream: str, runs: _Runs) -> Figure:
        ratios = _ratios(runs, self.who, "slowest_flowtime", ["spread"])
        return self.worst(f"{stream}, slowest over spread's", ratios, "slowest")


def cases(options: Options) -> Cases:
    first, *others = SITES
    all_seeds, few_seeds = options.seeds(_SEEDS), options.seeds(_SEEDS[:3])
    found = _cases_of(_Trial(_DISPATCH, first, options, all_seeds, _TARGETS))
    for site in others:
        found |= _cases_of(_Trial(_DISPATCH, site, options, few_seeds, _OTHER_SITES_TARGETS))
    found[f"{_DISPATCH}, fairness"] = _fairness(options)
    # It comes last, being by far the slowest: the engine sends its whole line at every event.
    return found | _cases_of(_Trial(_DEFER, first, options, all_seeds, {}))


def _cases_of(trial: _Trial) -> Cases:
    kinds = {"loads 0.4 and 0.8": _loads, "urgent mix": _urgent, "overloaded": _overloaded}
    return {f"{trial.who}, {trial.site}, {name}": kind(trial) for name, kind in kinds.items()}


def _loads(trial: _Trial) -> Iterator[Figure | Table]:
    runs: _Runs = {}
    for load in _LOADS:
        runs |= (at_load := trial.at_load(load))
        yield from _tables(f"{trial.site}, load {load:g}", at_load)
    over_spread = _ratios(runs, trial.who, "mean_flowtime", ["spread"])
    mean, note = geometric_mean(over_spread.values()), f"geometric mean of {_listed(over_spread)}"
    yield trial.figure("mean flowtime over spread's", mean, "mean", note)
    yield trial.over_the_rule("loads 0.4 and 0.8", runs, "rule")
    over_best = _ratios(runs, trial.who, "mean_flowtime", BASELINES)
    yield trial.worst("mean flowtime over the best baseline's", over_best, "best")
    yield trial.slowest("both loads", runs)


def _overloaded(trial: _Trial) -> Iterator[Figure | Table]:
    runs = trial.at_load(_OVERLOAD)
    yield from _tables(f"{trial.site}, load {_OVERLOAD:g}", runs)
    yield trial.over_the_rule("overloaded", runs, "")
    yield trial.slowest("overloaded", runs)


def _urgent(trial: _Trial) -> Iterator[Figure | Table]:
    runs = trial.run("urgent mix", urgent_mix)
    yield from _tables(f"{trial.site}, urgent mix", runs)
    own = [stream[trial.who] for stream in runs.values()]
    pooled = _pooled(own)
    if (ratio := pooled["urgent_over_idle"]) is not None:
        note = "mean of " + " ".join(f"{each['urgent_over_idle']:.2f}" for each in own)
        yield trial.figure("urgent over their time alone", ratio, "urgent", note)
    if pooled["deadlines"]:
        percent = 100 * pooled["deadlines_missed"] / pooled["deadlines"]
        note = ", ".join("{deadlines_missed} of {deadlines}".format(**each) for each in own)
        yield trial.figure("deadlines missed", percent, "missed", note)
    yield trial.slowest("urgent mix", runs)


def _fairness(options: Options) -> Iterator[Figure | Table]:
    drawn = {f"seed {seed}": two_owners(seed) for seed in options.seeds(_SEEDS)}
    streams = {name: each.scenario for name, each in drawn.items()}
    schedulers = [_DISPATCH, *BASELINES]
    runs = _run_all("fairness", streams, schedulers, options)
    ratios = {
        who: [
            runs[name][who]["mean_flowtime_by_owner"][LARGE_OWNER] / each.fair_seconds
            for name, each in drawn.items()
        ]
        for who in schedulers
    }
    what = "large job over its time on half the cluster"
    yield Table([what, *drawn], [[who, *(f"{r:.3f}" for r in ratios[who])] for who in schedulers])
    own, (least, most), name = ratios[_DISPATCH], _FAIR_RANGE, f"{_DISPATCH}, fairness: {what}"
    yield Figure(f"{name}, least", min(own), "times", None, least, "less")
    yield Figure(f"{name}, most", max(own), "times", None, most)


def _run_all(
    stage: str, streams: Mapping[str, Scenario], schedulers: Sequence[str], options: Options
) -> _Runs:
    keys = {name: fingerprint(scenario) for name, scenario in streams.items()}
    _, policy, checksum = chosen_entrant(options)
    label = "".join(options.policies[:1])
    versions = {who: (label, checksum) if who in (_DISPATCH, _DEFER) else () for who in schedulers}
    jobs = {
        ("shared", keys[name], who, versions[who]): partial(_measures, scenario, who, policy)
        for who in schedulers
        for name, scenario in streams.items()
    }
    results = options.run_all(stage, jobs)
    return {
        name: {who: results["shared", key, who, versions[who]] for who in schedulers}
        for name, key in keys.items()
    }


def _measures(scenario: Scenario, who: str, policy: Policy) -> Result:
    if who in BASELINES:
        outcome = run_baseline(scenario, who)
    else:
        outcome = simulate(replace(scenario, asking=_ASKINGS[who]), EFT if who == _RULE else policy)
    return Yardstick(scenario).measure(outcome)


def _ratios(runs: _Runs, who: str, measure: str, rivals: Iterable[str]) -> dict[str, float]:
    """Return, for each stream, a measure of one scheduler over the least of the rivals'."""
    return {
        name: run[who][measure] / min(run[rival][measure] for rival in rivals)
        for name, run in runs.items()
    }


def _listed(ratios: dict[str, float]) -> str:
    return " ".join(f"{ratio:.2f}" for ratio in ratios.values())


def _tables(title: str, runs: _Runs) -> Iterator[Table]:
    schedulers = next(iter(runs.values()))
    rows = {who: _pooled([run[who] for run in runs.values()]) for who in schedulers}
    return starmap(Table, measures_tables(title, rows))


def _pooled(runs: Sequence[Result]) -> Result:
    """Return the mean of each measure over the seeds, and the sums of the deadlines."""
    pooled: Result = {
        name: None if runs[0][name] is None else fmean(run[name] for run in runs)
        for name in ("mean_flowtime", "p95_flowtime", "slowest_flowtime", "urgent_over_idle")
    }
    pooled |= {name: sum(run[name] for run in runs) for name in ("deadlines", "deadlines_missed")}
    return pooled | {"use": {r: fmean(run["use"][r] for run in runs) for r in runs[0]["use"]}}
