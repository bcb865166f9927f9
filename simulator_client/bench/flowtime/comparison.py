"""Frozen policies beside `eft` on a suite's cases."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from service.policies.base import Policy
from service.policies.rules import EFT, RULES
from service.simulation import engine
from service.simulation.in_process import InProcessScheduler
from service.simulation.scenario import Scenario
from simulator_client.bench.flowtime.entrants import Entrant
from simulator_client.bench.flowtime.scenarios import Case, Suite
from simulator_client.bench.flowtime.summaries import compared, summary
from simulator_client.bench.frame import Result, fingerprint, run_all
from simulator_client.replay.runs import ShowProgress


def as_asked_of(policy: Policy, scenario: Scenario) -> Scenario:
    """A rule is always asked one task at a time, as an engine without us would use it."""
    return replace(scenario, asking="single") if policy.name in RULES else scenario


def compare(
    suite: Suite, entrants: Sequence[Entrant], kept: Path, executor: Executor, show: ShowProgress
) -> Result:
    """`entrants` must include `eft`."""
    streams = [fingerprint(case.scenario) for case in suite.cases]
    jobs = {
        (stream, label, checksum): partial(_run, case.scenario, policy)
        for label, policy, checksum in entrants
        for stream, case in zip(streams, suite.cases, strict=True)
    }
    runs = run_all(jobs, kept, executor, suite.name, show)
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
    outcome = engine.run(as_asked_of(policy, scenario), scheduler)
    return {**summary(outcome.flowtimes), "answers_by_policy": dict(scheduler.answers_by_policy)}


def _case_result(case: Case, runs: dict[str, Result]) -> Result:
    scenario = case.scenario
    seconds = scenario.arrivals[-1].time - scenario.arrivals[0].time
    capacity = sum(scenario.true_speed(machine) * machine.slots for machine in scenario.machines)
    work = sum(arrival.true_dag.total_work for arrival in scenario.arrivals)
    return {
        "name": case.name,
        "workflows": len(scenario.arrivals),
        "load": work / capacity / seconds if seconds else None,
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
