"""Comparing frozen policies with `eft` on a suite's cases."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from statistics import geometric_mean

from service.policies.base import Policy
from service.policies.rules import EFT, RULES
from service.simulation import engine
from service.simulation.in_process import InProcessScheduler
from service.simulation.scenario import Scenario
from simulator_client.bench.flowtime.entrants import Entrant
from simulator_client.bench.flowtime.scenarios import Case, Suite
from simulator_client.bench.flowtime.summaries import compared, summary
from simulator_client.bench.frame import Options, Result, fingerprint
from simulator_client.workloads.load import seconds_of_capacity


def scenario_for(policy: Policy, scenario: Scenario) -> Scenario:
    """Return the scenario to run. A rule always gets one task at a time, as in a plain engine."""
    return replace(scenario, asking="single") if policy.name in RULES else scenario


def compare(suite: Suite, known: Mapping[str, Entrant], options: Options) -> Result:
    """Run each of the suite's policies, which must include `eft`, on each of its cases."""
    entrants = [known[label] for label in suite.policies]
    streams = [fingerprint(case.scenario) for case in suite.cases]
    jobs = {
        (stream, label, checksum): partial(_run, case.scenario, policy)
        for label, policy, checksum in entrants
        for stream, case in zip(streams, suite.cases, strict=True)
    }
    runs = options.run_all(suite.name, jobs)
    cases = [
        _case_result(
            case, {label: runs[stream, label, checksum] for label, _, checksum in entrants}
        )
        for stream, case in zip(streams, suite.cases, strict=True)
    ]
    means = {
        entrant.label: geometric_mean(case["policies"][entrant.label]["ratio"] for case in cases)
        for entrant in entrants
    }
    return {"name": suite.name, "geometric_means": means, "cases": cases}


def _run(scenario: Scenario, policy: Policy) -> Result:
    scheduler = InProcessScheduler(policy)
    outcome = engine.run(scenario_for(policy, scenario), scheduler)
    return {**summary(outcome.flowtimes), "answers_by_policy": dict(scheduler.answers_by_policy)}


def _case_result(case: Case, runs: dict[str, Result]) -> Result:
    scenario = case.scenario
    seconds = scenario.arrivals[-1].time - scenario.arrivals[0].time
    truth = scenario.with_true_hints()
    mean_work = seconds_of_capacity([arrival.dag for arrival in truth.arrivals], truth.machines)
    return {
        "name": case.name,
        "workflows": len(scenario.arrivals),
        "workflows_an_hour": 3600 * (len(scenario.arrivals) - 1) / seconds if seconds else None,
        "load": mean_work * len(scenario.arrivals) / seconds if seconds else None,
        "lower_bound": scenario.lower_bound,
        "best_published": case.best_published,
        "policies": {
            label: {
                **{name: value for name, value in run.items() if name != "batch_means"},
                **compared(run, runs[EFT.name]),
            }
            for label, run in runs.items()
        },
    }
