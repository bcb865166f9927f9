"""The planning suite: the hypervolume and run time of each planning method.

A figure is a front's hypervolume, as a share of that of all the table's runs on that workflow
together. Each axis spans that joint front, with the reference point a tenth beyond it. The slow,
cheap end takes up most of such an axis, so the mean is also given on log axes.
"""

from collections.abc import Iterator
from functools import cache, partial
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np

from model_store import SHIPPED_MODELS, read_model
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
from simulator_client.bench.figures import Table
from simulator_client.bench.frame import Cases, Options, Result
from simulator_client.bench.planning import instances
from simulator_client.files.catalogue import paper_catalogue
from simulator_client.workloads.sources import Runtimes, load_workflows

# The public files have no Epigenomics of about 100 tasks, so that one is generated.
_SIZES = {
    "Montage": (25, 50, 100),
    "CyberShake": (30, 50, 100),
    "Inspiral": (30, 50, 100),
    "Sipht": (30, 60, 100),
    "Epigenomics": (24, 46, 100),
}
_FIRST_SEED = 101
_NO_LIMIT = 10**12


class Case(NamedTuple):
    entrants: tuple[str, ...]
    seconds: float = _NO_LIMIT
    evaluations: int = _NO_LIMIT
    billing_unit: float = 3600
    fewest_tasks: int = 0
    seeds: int = 3


_EVERYONE = ("default", *METHOD_NAMES, "untrained")
_CASES = {
    "evaluations": Case(METHOD_NAMES, evaluations=5000, seeds=2),
    "equal-time": Case(_EVERYONE, seconds=1),
    "by-minute": Case(_EVERYONE, seconds=1, billing_unit=60, seeds=2),
    # The default keeps its own time limit, which leaves room for starting up.
    "five-seconds": Case(("default", *METHOD_NAMES), seconds=5, fewest_tasks=100),
    "screening": Case(("tfp-rl", "all-pairs"), evaluations=16, seeds=1),
}


class Run(NamedTuple):
    workflow: str
    entrant: str
    seed: int


@cache
def _problem(source: str, billing_unit: float) -> Problem:
    [(_, dag)] = load_workflows([source], Runtimes(), lambda _: None, with_inputs=True)
    return build_problem(dag, paper_catalogue(), billing_unit)


@cache
def _entrant(name: str) -> tuple[Planner, tuple[MethodName, ...]]:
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


def cases(options: Options) -> Cases:
    tables: Cases = {name: _table(name, case, options) for name, case in _CASES.items()}
    return {**tables, "instances": instances.tables(options)}


def _search(case: Case, run: Run, source: str) -> Result:
    planner, methods = _entrant(run.entrant)
    seconds = min(case.seconds, DEFAULT_TIME_LIMIT) if run.entrant == "default" else case.seconds
    problem = _problem(source, case.billing_unit)
    front, searches = planner.search(problem, methods, seconds, case.evaluations, run.seed)
    return {
        "points": front.points.tolist(),
        "seconds": sum(search.seconds for search in searches),
        "evaluations": sum(search.evaluations for search in searches),
    }


def _search_all(name: str, case: Case, options: Options) -> dict[Run, Result]:
    sources = {}
    for family, sizes in _SIZES.items():
        for size in (size for size in sizes if size >= case.fewest_tasks):
            found = options.files and next(options.files.rglob(f"{family}_{size}.xml"), None)
            label = f"{family} {size}" if found else f"{family} {size}, generated"
            sources[label] = str(found or f"{family}:{size}")
    models = tuple(read_model(SHIPPED_MODELS / n).manifest.weights_sha256 for n in NETWORK_NAMES)
    runs = [
        Run(workflow, entrant, seed)
        for seed in options.seeds(range(_FIRST_SEED, _FIRST_SEED + case.seeds))
        for workflow in sources
        for entrant in case.entrants
    ]
    jobs = {(run, case, models): partial(_search, case, run, sources[run.workflow]) for run in runs}
    results = options.run_all(name, jobs, options.workers or 1)
    return dict(zip(runs, results.values(), strict=True))


def _add_shares(rivals: list[Result]) -> None:
    """Give each run on one workflow its share of the hypervolume of all of them together."""
    for field, scale in (("share", np.array), ("log share", np.log)):
        merged = np.vstack([scale(run["points"]) for run in rivals])
        whole = hypervolume(merged, merged)
        for run in rivals:
            run[field] = hypervolume(scale(run["points"]), merged) / whole


def _table(name: str, case: Case, options: Options) -> Iterator[Table]:
    """Tabulate mean shares of the hypervolume. Times are the first seed's."""
    results = _search_all(name, case, options)
    workflows = list(dict.fromkeys(run.workflow for run in results))
    seeds = sorted({run.seed for run in results})
    for workflow in workflows:
        _add_shares([result for run, result in results.items() if run.workflow == workflow])

    def column(entrant: str) -> Iterator[str]:
        def mean(field: str, workflows: list[str] = workflows, seeds: list[int] = seeds) -> float:
            return fmean(results[Run(w, entrant, seed)][field] for w in workflows for seed in seeds)

        for workflow in workflows:
            seconds = f" ({mean('seconds', [workflow], seeds[:1]):.2f} s)"
            yield f"{mean('share', [workflow]):.4f}{seconds if case.seconds == _NO_LIMIT else ''}"
        yield f"{mean('share'):.4f}"
        yield f"{stdev(mean('share', seeds=[seed]) for seed in seeds):.4f}" if seeds[1:] else "-"
        yield f"{mean('log share'):.4f}"
        yield f"{mean('seconds', seeds=seeds[:1]):.2f}"
        yield f"{mean('evaluations'):,.0f}"

    totals = ["mean", "its deviation over seeds", "mean on log axes", "seconds", "evaluations"]
    rows = zip([*workflows, *totals], *map(column, case.entrants), strict=True)
    yield Table([name, *case.entrants], [list(row) for row in rows])
