"""Hypervolume and run time of each planning method: `python -m simulator_client.bench.planning.methods --help`."""

import multiprocessing
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

from model_store import SHIPPED_MODELS, read_model
from raise_cli import output
from service.planning.front import hypervolume
from service.planning.planner import Planner
from service.planning.problem import Problem, build_problem
from service.planning.request import (
    DEFAULT_METHODS,
    DEFAULT_TIME_LIMIT,
    METHOD_NAMES,
    NETWORK_NAMES,
    MethodName,
)
from service.planning.tfp_rl.rollouts import NetworkMethod
from service.planning.tfp_rl.settings import PlannerProfile, Screening
from service.policies.arrays import Doubles
from simulator_client.bench.frame import run_all
from simulator_client.files.catalogue import paper_catalogue
from simulator_client.workloads.sources import Runtimes, load_workflows

# The public files have no Epigenomics of about 100 tasks, so that one is generated.
SIZES = {
    "Montage": (25, 50, 100),
    "CyberShake": (30, 50, 100),
    "Inspiral": (30, 50, 100),
    "Sipht": (30, 60, 100),
    "Epigenomics": (24, 46, 100),
}
FIRST_SEED = 101
_NO_LIMIT = 10**12


class Suite(NamedTuple):
    entrants: tuple[str, ...]
    seconds: float = _NO_LIMIT
    evaluations: int = _NO_LIMIT
    billing_unit: float = 3600
    fewest_tasks: int = 0
    seeds: int = 3


_EVERYONE = ("default", *METHOD_NAMES, "untrained")
SUITES = {
    "evaluations": Suite(METHOD_NAMES, evaluations=5000),
    "equal-time": Suite(_EVERYONE, seconds=1),
    "by-minute": Suite(_EVERYONE, seconds=1, billing_unit=60, seeds=2),
    # The default keeps its own time limit, which leaves room for starting up.
    "five-seconds": Suite(("default", *METHOD_NAMES), seconds=5, fewest_tasks=100),
    "screening": Suite(("tfp-rl", "all-pairs"), evaluations=16, seeds=1),
}


class Run(NamedTuple):
    suite: str
    workflow: str
    entrant: str
    seed: int


@cache
def problem_of(source: str, billing_unit: float) -> Problem:
    [(_, dag)] = load_workflows([source], Runtimes(), lambda _: None, with_inputs=True)
    return build_problem(dag, paper_catalogue(), billing_unit)


@cache
def entrant_named(name: str) -> tuple[Planner, tuple[MethodName, ...]]:
    if name not in ("untrained", "all-pairs"):
        return Planner(), tuple(each for each in METHOD_NAMES if each == name) or DEFAULT_METHODS
    manifest, weights = read_model(SHIPPED_MODELS / "tfp-rl")
    profile = PlannerProfile.model_validate(manifest.settings)
    screening = Screening(ready_tasks=_NO_LIMIT, pairs=_NO_LIMIT, drop_dominated=False)
    if name == "untrained":
        from service.planning.tfp_rl.networks import Agent

        weights = Agent.untrained(profile.architecture, manifest.seed).weights()
        screening = profile.screening
    method = NetworkMethod(profile.model_copy(update={"screening": screening}), weights)
    return Planner({"tfp-rl": method}), ("tfp-rl",)


def measure(run: Run, source: str) -> dict[str, Any]:
    suite, (planner, methods) = SUITES[run.suite], entrant_named(run.entrant)
    seconds = min(suite.seconds, DEFAULT_TIME_LIMIT) if run.entrant == "default" else suite.seconds
    problem = problem_of(source, suite.billing_unit)
    front, searches = planner.search(problem, methods, seconds, suite.evaluations, run.seed)
    return {
        "points": front.points.tolist(),
        "methods": front.methods,
        "seconds": sum(search.seconds for search in searches),
        "evaluations": sum(search.evaluations for search in searches),
    }


def _shares(results: dict[Run, dict[str, Any]], logarithmic: bool) -> dict[Run, float]:
    """Of the hypervolume of all runs on the same problem together."""
    points: dict[Run, Doubles] = {
        run: np.log(result["points"]) if logarithmic else np.array(result["points"])
        for run, result in results.items()
    }
    rivals = defaultdict(list)
    for run in results:
        rivals[run.workflow, SUITES[run.suite].billing_unit].append(run)
    shares: dict[Run, float] = {}
    for runs in rivals.values():
        merged = np.vstack([points[run] for run in runs])
        whole = hypervolume(merged, merged)
        shares |= {run: hypervolume(points[run], merged) / whole for run in runs}
    return shares


def _print_suite(name: str, results: dict[Run, dict[str, Any]], workflows: list[str]) -> None:
    linear, logarithmic = _shares(results, False), _shares(results, True)
    entrants = SUITES[name].entrants

    def runs(entrant: str, workflow: str | None = None, seed: int | None = None) -> list[Run]:
        return [
            run
            for run in results
            if (run.suite, run.entrant) == (name, entrant)
            and workflow in (None, run.workflow)
            and seed in (None, run.seed)
        ]

    def share(some: list[Run], axes: dict[Run, float] = linear) -> float:
        return fmean(axes[run] for run in some)

    def mean_of(field: str, some: list[Run]) -> float:
        return fmean(results[run][field] for run in some)

    def spread(entrant: str) -> str:
        means = [share(runs(entrant, seed=seed)) for seed in {run.seed for run in runs(entrant)}]
        return f"{stdev(means):.4f}" if len(means) > 1 else "-"

    def cell(entrant: str, workflow: str) -> str:
        text = f"{share(runs(entrant, workflow)):.4f}"
        if SUITES[name].seconds == _NO_LIMIT:
            text += f" ({mean_of('seconds', runs(entrant, workflow, FIRST_SEED)):.2f} s)"
        return text

    rows = [[w, *(cell(e, w) for e in entrants)] for w in workflows if runs(entrants[0], w)]
    rows += [
        ["mean", *(f"{share(runs(e)):.4f}" for e in entrants)],
        ["its deviation over seeds", *map(spread, entrants)],
        ["mean on log axes", *(f"{share(runs(e), logarithmic):.4f}" for e in entrants)],
        ["seconds", *(f"{mean_of('seconds', runs(e, seed=FIRST_SEED)):.2f}" for e in entrants)],
        ["evaluations", *(f"{mean_of('evaluations', runs(e)):,.0f}" for e in entrants)],
    ]
    output.print_table((name, *entrants), rows)


def main(
    files: Annotated[
        Path | None,
        typer.Option(help="Searched for Montage_25.xml and the rest.  [default: generated shapes]"),
    ] = None,
    suite: Annotated[
        list[str] | None, typer.Option(help=f"{', '.join(SUITES)}. Repeatable.  [default: all]")
    ] = None,
    seeds: Annotated[
        int | None, typer.Option(min=1, help="Times are the first one's.  [default: the suite's]")
    ] = None,
    workers: Annotated[int, typer.Option(min=1)] = 1,
    out: Annotated[Path, typer.Option(help="Keeps finished runs.")] = Path("raise-bench/planning"),
) -> None:
    names = suite or list(SUITES)
    for name in set(names) - set(SUITES):
        raise typer.BadParameter(f"there is no suite {name!r}")
    sources = {}
    for family, sizes in SIZES.items():
        for size in sizes:
            found = files and next(files.rglob(f"{family}_{size}.xml"), None)
            label = f"{family} {size}" if found else f"{family} {size}, generated"
            sources[label] = size, str(found or f"{family}:{size}")
    runs = [
        Run(name, workflow, entrant, seed)
        for name in names
        for seed in range(FIRST_SEED, FIRST_SEED + (seeds or SUITES[name].seeds))
        for workflow, (size, _) in sources.items()
        if size >= SUITES[name].fewest_tasks
        for entrant in SUITES[name].entrants
    ]
    models = tuple(read_model(SHIPPED_MODELS / n).manifest.weights_sha256 for n in NETWORK_NAMES)
    jobs = {
        (run, SUITES[run.suite], models): partial(measure, run, sources[run.workflow][1])
        for run in runs
    }
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, spawn) as executor, output.progress() as show:
        results = {key[0]: each for key, each in run_all(jobs, out, executor, "runs", show).items()}
    for name in names:
        _print_suite(name, results, list(sources))


if __name__ == "__main__":
    typer.run(main)
