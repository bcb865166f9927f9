"""The dispatch suite: the ensemble through `/dispatch`, beside the rule and `eft`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from statistics import geometric_mean

from service.policies.base import Policy
from service.policies.rules import EFT
from service.simulation.in_process import simulate
from service.simulation.scenario import Scenario
from simulator_client.bench.figures import Figure, Table
from simulator_client.bench.flowtime.entrants import Entrant, chosen_entrant
from simulator_client.bench.flowtime.scenarios import build_suite
from simulator_client.bench.flowtime.summaries import compared, summary, with_margin
from simulator_client.bench.frame import Cases, Options, Result, fingerprint

# Each suite whose scenarios it runs, with the workflows of each and the limits of its figures.
_SUITES: dict[str, tuple[int, dict[str, float]]] = {
    "loaded": (1000, {"eft": 0.85, "rule": 0.96}),
    "paper": (1000, {"worst": 1.01}),
    "held-out": (200, {"worst": 1.01}),
}
RULE = Entrant("rule", EFT)


def cases(options: Options) -> Cases:
    entrant = chosen_entrant(options)
    return {f"{name} scenarios": _figures(name, entrant, options) for name in _SUITES}


def summaries(
    stage: str, streams: Mapping[str, Scenario], entrant: Entrant, options: Options
) -> dict[str, Result]:
    """Return the summary of one policy's flowtimes on each stream."""
    keys = {name: (fingerprint(s), entrant.label, entrant.checksum) for name, s in streams.items()}
    jobs = {keys[name]: partial(_summary, s, entrant.policy) for name, s in streams.items()}
    runs = options.run_all(f"{stage}, {entrant.label}", jobs)
    return {name: runs[key] for name, key in keys.items()}


def _summary(scenario: Scenario, policy: Policy) -> Result:
    return summary(simulate(scenario, policy).flowtimes)


def _figures(name: str, entrant: Entrant, options: Options) -> Iterator[Figure | Table]:
    count, limits = _SUITES[name]
    count = options.workflows or count
    asked = {c.name: c.scenario for c in build_suite(name, replace(options, workflows=count)).cases}
    streams = {title: replace(each, asking="dispatch") for title, each in asked.items()}
    ours, rule = (summaries(name, streams, each, options) for each in (entrant, RULE))
    eft = summaries(name, asked, Entrant("eft", EFT), options)
    over_eft = {title: compared(ours[title], eft[title]) for title in streams}
    over_rule = {title: compared(ours[title], rule[title]) for title in streams}
    rows = [
        [
            title,
            f"{eft[title]['mean_flowtime']:,.2f}",
            with_margin(over_eft[title]),
            with_margin(over_rule[title]),
            f"{ours[title]['p99_flowtime'] / rule[title]['p99_flowtime']:.2f}",
            f"{streams[title].lower_bound / rule[title]['mean_flowtime']:.3f}",
        ]
        for title in streams
    ]
    headings = ["eft (s)", "over eft", "over the rule", "slowest 1%", "lower bound over the rule"]
    yield Table([name, *headings], rows)
    note = f"geometric mean; {count:,} workflows each"
    for rival, ratios in (("eft", over_eft), ("rule", over_rule)):
        mean = geometric_mean(each["ratio"] for each in ratios.values())
        yield Figure(f"{name}: over {rival}", mean, "times", None, limits.get(rival), note=note)
    worst = max(streams, key=lambda title: over_rule[title]["ratio"])
    ratio = over_rule[worst]["ratio"]
    yield Figure(f"{name}: over rule, worst", ratio, "times", None, limits.get("worst"), note=worst)
