"""Runs the simulations of the service, on several cores where that is worth starting processes."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path

from service.models.loading import load_policy
from service.policies.base import Policy
from service.simulation.in_process import simulate
from service.simulation.scenario import Outcome, Scenario

# A process takes about as long to start as this many tasks take to simulate.
_TASKS_A_PROCESS = 1500
_MOST_PROCESSES = 8


def simulate_all(
    scenarios: Sequence[Scenario], model: Path | None, on_done: Callable[[int, int], None]
) -> list[Outcome]:
    """Run each scenario through `/dispatch`, in a new pool that knows nothing."""
    _policy(model)  # A broken model is refused before any process starts.
    tasks = sum(scenario.task_count for scenario in scenarios)
    processes = min(os.cpu_count() or 1, _MOST_PROCESSES, tasks // _TASKS_A_PROCESS)
    run, outcomes = partial(_simulate, model), []
    workers = ProcessPoolExecutor(max(1, processes), get_context("spawn"))
    try:
        for outcome in workers.map(run, scenarios) if processes > 1 else map(run, scenarios):
            outcomes.append(outcome)
            on_done(len(outcomes), len(scenarios))
    finally:
        workers.shutdown(cancel_futures=True)
    return outcomes


@cache
def _policy(model: Path | None) -> Policy:
    return load_policy("raise", model)


def _simulate(model: Path | None, scenario: Scenario) -> Outcome:
    return simulate(scenario, _policy(model))
