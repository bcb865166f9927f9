"""What all suites share: the command's options, and running jobs whose results are kept."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

from model_store import write_atomically
from service.core.dag import Dag
from service.core.errors import InvalidInputError
from service.simulation.scenario import Scenario
from simulator_client.bench.figures import Figure, Table
from simulator_client.files.errors import Remark
from simulator_client.replay.runs import ShowProgress

Key = TypeVar("Key")
Result = dict[str, Any]
# A suite's cases by name. Each is a generator, so a case that `--only` leaves out never runs.
Cases = dict[str, Iterator[Figure | Table]]


def new_processes(count: int = 1) -> Executor:
    return ProcessPoolExecutor(count, get_context("spawn"))


@dataclass(frozen=True)
class Options:
    """The command's flags, and its ways to start workers and to show progress."""

    # Holds the public workflow files, at any depth. Without it, generated shapes stand in.
    files: Path | None = None
    # These replace a suite's own.
    workflows: int | None = None
    seed: int | None = None
    policies: Sequence[str] = ()
    model: Path | None = None
    learning_budget: int | None = None
    minutes: float | None = None
    # Another checkout, for the release and recorded suites.
    against: Path | None = None
    workers: int | None = None
    out: Path = Path("raise-bench")
    start_workers: Callable[[], AbstractContextManager[Executor]] = new_processes
    progress: Callable[[], AbstractContextManager[ShowProgress]] = lambda: nullcontext(print)
    remark: Remark = print

    def seeds(self, own: Sequence[int]) -> Sequence[int]:
        return own if self.seed is None else [self.seed]

    def run_all(
        self, stage: str, jobs: Mapping[Key, Callable[[], Result]], processes: int | None = None
    ) -> dict[Key, Result]:
        """Run the jobs on the workers, or on that many local processes, and keep each result.

        A job whose result was kept is not run again, so its key must hold all that it depends on.
        """
        folder, release = self.out / "runs", version("raise-scheduler")
        folder.mkdir(parents=True, exist_ok=True)
        paths = {key: folder / f"{_digest((release, key))}.json" for key in jobs}
        results = {}
        for key, path in paths.items():
            with suppress(FileNotFoundError, ValueError):
                results[key] = json.loads(path.read_bytes())
        if len(results) == len(jobs):
            return results
        workers = new_processes(processes) if processes else self.start_workers()
        with workers as executor, self.progress() as show:
            show(stage, len(results), len(jobs))
            futures = {executor.submit(jobs[key]): key for key in jobs if key not in results}
            for future in as_completed(futures):
                key = futures[future]
                results[key] = future.result()
                write_atomically(paths[key], json.dumps(results[key]).encode())
                show(stage, len(results), len(jobs))
        return {key: results[key] for key in jobs}


def fingerprint(scenario: Scenario) -> str:
    """Return a digest of the whole scenario, for a job's key."""

    @cache
    def of_dag(dag: Dag) -> str:
        return _digest(dag.specs)

    arrivals = [
        (a.time, of_dag(a.dag), of_dag(a.true_dag), a.owner, a.priority, a.deadline)
        for a in scenario.arrivals
    ]
    return _digest({**vars(scenario), "arrivals": arrivals})


def checkout_of(options: Options) -> Path:
    # Python would quietly fall back on this code for any package that the folder lacks.
    other = options.against
    if not other or not all((other / name).is_dir() for name in ("raise_cli", "service")):
        raise InvalidInputError(
            "missing_checkout", "this suite needs --against FOLDER, a checkout of this project"
        )
    return other.resolve()


def find_file(folder: Path, name: str) -> Path:
    if found := sorted(folder.rglob(f"*{name}")):
        return found[0]
    raise InvalidInputError(
        "missing_file",
        f"{folder} has no file whose name ends in {name}; add it, or change or leave out --files",
    )


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]
