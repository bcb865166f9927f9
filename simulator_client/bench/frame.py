"""Finished runs kept on disk, so that a stopped benchmark goes on where it was."""

import hashlib
import json
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, as_completed
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from model_store import write_atomically
from service.core.dag import Dag
from service.simulation.scenario import Scenario
from simulator_client.replay.runs import ShowProgress

Result = dict[str, Any]


def fingerprint(scenario: Scenario) -> str:
    @cache
    def of_dag(dag: Dag) -> str:
        return _digest(dag.specs)

    arrivals = [(a.time, of_dag(a.dag), of_dag(a.true_dag)) for a in scenario.arrivals]
    return _digest({**vars(scenario), "arrivals": arrivals})


def run_all(
    jobs: Mapping[Any, Callable[[], Result]],
    folder: Path,
    executor: Executor,
    stage: str,
    show: ShowProgress,
) -> dict[Any, Result]:
    """A job's key must hold all that its result depends on."""
    folder.mkdir(parents=True, exist_ok=True)
    release = version("raise-scheduler")
    paths = {key: folder / f"{_digest((release, key))}.json" for key in jobs}
    results = {}
    for key, path in paths.items():
        with suppress(FileNotFoundError, ValueError):
            results[key] = json.loads(path.read_bytes())
    show(stage, len(results), len(jobs))
    futures = {executor.submit(job): key for key, job in jobs.items() if key not in results}
    for future in as_completed(futures):
        key = futures[future]
        results[key] = future.result()
        write_atomically(paths[key], json.dumps(results[key]).encode())
        show(stage, len(results), len(jobs))
    return results


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]
