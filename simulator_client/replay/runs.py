"""Runs a scenario in process or over HTTP, and compares it with `eft` and the lower bound."""

import csv
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from service.core.errors import ConflictError, InvalidInputError, SchedulerError
from service.models.loading import load_policy
from service.policies.architecture import ENSEMBLE_NAME
from service.policies.base import Policy
from service.policies.dispatch_rule import DISPATCHING
from service.policies.rules import EFT
from service.settings import POLICY_NAMES
from service.simulation import engine
from service.simulation.baselines import BASELINES, run_baseline
from service.simulation.in_process import InProcessScheduler, simulate
from service.simulation.scenario import Asking, Outcome, Scenario
from simulator_client.replay.http_scheduler import HttpScheduler
from simulator_client.replay.measures import Yardstick
from simulator_client.replay.pool_client import PoolClient

ShowProgress = Callable[[str, int, int], None]
# A policy, or a baseline's name.
Rival = Policy | str


@dataclass(frozen=True)
class Run:
    scenario: Scenario
    outcome: Outcome
    # What `--json` prints.
    report: dict[str, Any]

    def write_flowtimes(self, path: Path) -> None:
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(("workflow", "arrival", "flowtime"))
            for arrival, flowtime in zip(
                self.scenario.arrivals, self.outcome.flowtimes, strict=True
            ):
                name = arrival.workflow_id.rpartition("-")[0]
                # A spreadsheet would run it as a formula.
                name = f"'{name}" if name.lstrip().startswith(tuple("=+-@")) else name
                writer.writerow((name, arrival.time, flowtime))


def decisions_sha256(outcome: Outcome) -> str:
    """Return a hash of every placement, which is equal for two runs that decided alike."""
    return hashlib.sha256(json.dumps(outcome.placements).encode()).hexdigest()


def rivals_named(names: Sequence[str], asking: Asking) -> list[Rival]:
    """Load the rivals: `eft`, then the named ones, and beside `/dispatch` every baseline."""
    for name in {*names} - {*POLICY_NAMES, *BASELINES}:
        known = ", ".join([*POLICY_NAMES, *BASELINES])
        raise InvalidInputError("unknown_policy", f"no policy {name!r}; there are: {known}")
    unasked = BASELINES if asking == "dispatch" else ()
    return [
        name if name in BASELINES else load_policy(name)
        for name in dict.fromkeys([EFT.name, *names, *unasked])
    ]


def run_in_process(
    scenario: Scenario, policy: Policy, rivals: Sequence[Rival], show: ShowProgress
) -> Run:
    scheduler = InProcessScheduler(policy)
    outcome = engine.run(scenario, scheduler, _counter("simulating", scenario, show))
    known = {policy: outcome} if scenario.asking == "single" else {}
    others = _rival_outcomes(scenario, rivals, known, scheduler.answers_by_policy)
    report = _report(scenario, outcome, policy.name, scheduler.answers_by_policy, others)
    return Run(scenario, outcome, report)


def run_over_http(
    scenario: Scenario,
    client: PoolClient,
    rivals: Sequence[Rival],
    show: ShowProgress,
    speedup: float | None = None,
) -> Run:
    _require_unused_pool(client)
    scheduler = HttpScheduler(client, speedup)
    outcome = engine.run(scenario, scheduler, _counter("replaying", scenario, show))
    status = client.call("/status")
    others = _rival_outcomes(scenario, rivals, {}, scheduler.answers_by_policy)
    percentiles = np.percentile(scheduler.assign_seconds, (50, 90, 99, 100)).tolist()
    report = {
        **_report(scenario, outcome, status["policy"], scheduler.answers_by_policy, others),
        "pool": client.pool,
        "service_mean_flowtime": status["flowtime"]["mean"],
        "assign_latency_seconds": dict(zip(("p50", "p90", "p99", "max"), percentiles, strict=True)),
        "model_versions": sorted(scheduler.model_versions),
        "learner_windows": status["learner"]["windows"],
    }
    return Run(scenario, outcome, report)


def _rival_outcomes(
    scenario: Scenario,
    rivals: Sequence[Rival],
    known: Mapping[Policy, Outcome],
    answered: Mapping[str, int],
) -> dict[str, Outcome]:
    """Run each rival, or reuse its `known` run. A policy is asked one task at a time."""
    plain = replace(scenario, asking="single")
    outcomes = {}
    for rival in rivals:
        if isinstance(rival, str):
            outcomes[rival] = run_baseline(scenario, rival)
        else:
            outcomes[rival.name] = known.get(rival) or simulate(plain, rival)
    if scenario.asking in ("defer", "dispatch") and ENSEMBLE_NAME in answered:
        outcomes[DISPATCHING.name] = simulate(scenario, EFT)
    if scenario.true_speeds or any(arrival.truth for arrival in scenario.arrivals):
        outcomes["eft-on-hints"] = simulate(plain, EFT, learns_estimates=False)
        outcomes["eft-on-truth"] = simulate(plain.with_true_hints(), EFT)
    return outcomes


def _require_unused_pool(client: PoolClient) -> None:
    """Refuse a pool that is in use, so that simulated work never queues on real machines."""
    try:
        used = client.pool in ("default", *client.call("/status")["pools"])
    except SchedulerError as error:
        if error.code != "unknown_pool":
            raise
        used = False
    if used:
        raise ConflictError(
            "pool_in_use",
            f"the pool {client.pool!r} is in use or reserved; leave out --pool to get a new one",
        )


def _counter(stage: str, scenario: Scenario, show: ShowProgress) -> Callable[[], None]:
    done = count(1)
    return lambda: show(stage, next(done), len(scenario.arrivals))


def _report(
    scenario: Scenario,
    outcome: Outcome,
    policy: str,
    answers_by_policy: Mapping[str, int],
    rivals: Mapping[str, Outcome],
) -> dict[str, Any]:
    eft, yardstick = rivals[EFT.name].mean_flowtime, Yardstick(scenario)
    return {
        "policy": policy,
        "asking": scenario.asking,
        "workflows": len(scenario.arrivals),
        "tasks": scenario.task_count,
        "machines": len(scenario.machines),
        "mean_flowtime": outcome.mean_flowtime,
        "eft_mean_flowtime": eft,
        "ratio_to_eft": outcome.mean_flowtime / eft if eft else None,
        "lower_bound": scenario.lower_bound,
        "rules": {name: each.mean_flowtime for name, each in rivals.items()},
        "measures": yardstick.measure(outcome),
        "rule_measures": {name: yardstick.measure(each) for name, each in rivals.items()},
        "answers_by_policy": dict(answers_by_policy),
        "decisions_sha256": decisions_sha256(outcome),
    }
