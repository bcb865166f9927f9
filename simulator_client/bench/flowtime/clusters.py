"""The clusters suite: flowtime with wrong hints and with deferring, over an informed `eft`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import fmean

from service.policies.base import Policy
from service.policies.rules import EFT
from service.simulation.scenario import Scenario
from simulator_client.bench.figures import Figure
from simulator_client.bench.flowtime.entrants import Entrant
from simulator_client.bench.flowtime.scenarios import load, papers_workflows
from simulator_client.bench.frame import Cases, Options, Result, fingerprint
from simulator_client.files.machines import paper_machines
from simulator_client.replay.runs import run_in_process
from simulator_client.workloads.arrivals import NamedDag, poisson_arrivals
from simulator_client.workloads.distortions import with_noise, with_slow_machines, without_workloads

_FAMILIES = ("CyberShake", "Montage", "Inspiral", "Sipht")


def cases(options: Options) -> Cases:
    usual = papers_workflows(options)
    large = load(options, [f"{f}_100.xml" for f in _FAMILIES], [f"{f}:100" for f in _FAMILIES])
    slow = {f"s96-{number}": 0.25 for number in (1, 2, 3)}

    def stream(dags: list[NamedDag], rate: float, seed: int) -> Scenario:
        arrivals = poisson_arrivals(dags, options.workflows or 1500, [rate], seed)
        return Scenario(paper_machines(6, 4), arrivals, seed=seed)

    scenarios: dict[str, Callable[[int], Scenario]] = {
        "slow": lambda seed: with_slow_machines(stream(usual, 18, seed), slow),
        "types": lambda seed: without_workloads(stream(usual, 18, seed)),
        "noise": lambda seed: with_noise(stream(usual, 18, seed), 0.5, seed),
        "defer": lambda seed: replace(stream(large, 9, seed), asking="defer"),
    }
    return {name: _figures(name, each, options) for name, each in scenarios.items()}


def _figures(
    name: str, scenario_of: Callable[[int], Scenario], options: Options
) -> Iterator[Figure]:
    _, policy, checksum = Entrant.named("raise", {})
    jobs = {
        (name, fingerprint(scenario), checksum): partial(_mean_flowtimes, scenario, policy)
        for scenario in map(scenario_of, options.seeds((1, 2, 3)))
    }
    runs = list(options.run_all(name, jobs).values())
    means = {label: fmean(run[label] for run in runs) for label in runs[0]}
    truth = "eft-on-truth" if "eft-on-truth" in means else "eft"
    for label in sorted(means.keys() - {truth}):
        by_seed = " ".join(f"{run[label] / run[truth]:.3f}" for run in runs)
        note = f"beside an eft that knows the truth; by seed {by_seed}"
        yield Figure(f"{name}: {label}", means[label], "s", means[truth], note=note)


def _mean_flowtimes(scenario: Scenario, policy: Policy) -> Result:
    report = run_in_process(scenario, policy, [EFT], lambda *_: None).report
    return {"ours": report["mean_flowtime"], **report["rules"]}
