"""The planning suite's case of multi-core instances: plans against list schedules on one of them.

Every search ends by its count of evaluations, so the figures do not depend on the hardware.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import product
from statistics import fmean

import moocore
import numpy as np
from msgspec import structs

from model_store import SHIPPED_MODELS, read_model
from service.core.dag import Dag
from service.core.specs import MachineSpec
from service.planning.baselines import on_one_machine
from service.planning.front import Front
from service.planning.planner import Planner
from service.planning.problem import build_problem
from service.planning.request import (
    DEFAULT_METHODS,
    METHOD_NAMES,
    NETWORK_NAMES,
    MethodName,
    Rental,
)
from service.planning.shortlist import shortlist
from simulator_client.bench.figures import Table
from simulator_client.bench.frame import Options, Result
from simulator_client.files.catalogue import DEFAULT_INSTANCES
from simulator_client.files.price_lists import PriceList
from simulator_client.workloads.shared_nodes import SITES, Size, shared_nodes
from simulator_client.workloads.sources import Runtimes, load_workflows

_SEEDS = (101, 102, 103)
_SAMPLES = 24
_RECORDED = {
    "BLAST": "blast-chameleon-large-001.json*",
    "SRA search": "srasearch-chameleon-50a-001.json*",
    "taxprofiler": "*taxprofiler-dirt02-001.json*",
}
_BILLING_UNIT = 60.0
_EVALUATIONS, _ROLLOUTS = 50_000, 64
# Hypervolumes reach to this many times the least makespan and the least cost.
_REFERENCE_FACTOR = 4

# A made-up price list. Each family has its GiB and GPUs for a core, and the price of a core's hour.
_FAMILIES = {"c": (2, 0, 0.043), "m": (4, 0, 0.048), "r": (8, 0, 0.063), "g": (8, 1 / 8, 0.16)}
_CORES = (2, 4, 8, 16, 32, 48, 64, 96, 128, 192)
_SERIES = 10


def price_list() -> list[Rental]:
    """Return 380 types of speed 1, whose prices scatter around their family's."""
    rng, types = np.random.default_rng(0), []
    for (family, (gib, gpus, price)), series in product(_FAMILIES.items(), range(_SERIES)):
        price *= rng.lognormal(0, 0.12)
        for cores in (cores for cores in _CORES if cores * gpus % 1 == 0):
            resources = Size(cores, cores * gib, int(cores * gpus)).resources
            name, bandwidth = f"{family}{series}.{cores}", max(10, cores / 2) * 1e9 / 8
            machine = MachineSpec(name, 1.0, cores, bandwidth=bandwidth, resources=resources)
            types.append(Rental(machine, round(cores * price, 4)))
    return types


def tables(options: Options) -> Iterator[Table]:
    seeds = options.seeds(_SEEDS)
    workflows = {f"{site} {seed}": (site, seed) for site in SITES for seed in seeds}
    for name, pattern in _RECORDED.items():
        if found := options.files and min(options.files.rglob(pattern), default=None):
            workflows[name] = (str(found), seeds[0])
    models = tuple(read_model(SHIPPED_MODELS / n).manifest.weights_sha256 for n in NETWORK_NAMES)
    jobs = {("instances", each, models): partial(_fronts, *each) for each in workflows.values()}
    results = options.run_all("instances", jobs, options.workers or 1).values()
    yield _against_list_schedules(dict(zip(workflows, results, strict=True)))
    yield _shares(list(results))


def _workflow(source: str, seed: int, types: list[Rental]) -> Dag:
    if source in SITES:
        site = replace(SITES[source], sample_counts=(_SAMPLES,))
        return shared_nodes(seed, 1.0, site, runs=1).arrivals[0].dag
    machines, runtimes = [each.machine for each in types], Runtimes(reference_speed=1.0)
    return load_workflows([source], runtimes, lambda _: None, True, machines)[0].dag


@cache
def _planner() -> Planner:
    return Planner()


def _fronts(source: str, seed: int) -> Result:
    """Return the points of each entrant's front on one workflow."""
    types = price_list()
    dag = _workflow(source, seed, types)
    rentals = PriceList(types, {}).rentals(
        shortlist(dag, types, _BILLING_UNIT, "span"), DEFAULT_INSTANCES
    )

    def points(
        dag: Dag, rentals: list[Rental], methods: tuple[MethodName, ...], baselines: bool
    ) -> list[list[float]]:
        problem = build_problem(dag, rentals, _BILLING_UNIT, "span")
        count = _ROLLOUTS if methods[0] in NETWORK_NAMES else _EVALUATIONS
        front, _ = _planner().search(problem, methods, 1e9, count, seed, baselines)
        return [*front.points.tolist()]

    whole = build_problem(dag, types, _BILLING_UNIT, "span")
    on_one_machine(whole, lists := Front(whole))
    return {
        "tasks": len(dag),
        "one instance": lists.points.tolist(),
        "default": points(dag, rentals, DEFAULT_METHODS, True),
        "one slot": points(*_one_task_at_a_time(dag, rentals), DEFAULT_METHODS, False),
        **{name: points(dag, rentals, (name,), True) for name in METHOD_NAMES},
        **{f"{name} alone": points(dag, rentals, (name,), False) for name in METHOD_NAMES},
    }


def _one_task_at_a_time(dag: Dag, rentals: list[Rental]) -> tuple[Dag, list[Rental]]:
    """Give each machine one slot, and each task the machines that it fits as its candidates."""
    tasks = [
        structs.replace(
            task,
            slots=1,
            resources=(),
            candidates=tuple(each.machine.id for each in rentals if each.has_room_for(task)),
        )
        for task in dag.specs
    ]
    return Dag(tasks), [
        replace(each, machine=structs.replace(each.machine, slots=1)) for each in rentals
    ]


def _against_list_schedules(results: dict[str, Result]) -> Table:
    def cell(point: list[float]) -> str:
        return f"{point[0]:,.0f} s, {point[1]:.2f}"

    rows = []
    for name, result in results.items():
        lists, plans = result["one instance"], result["default"]
        as_fast = [plan for plan in plans if plan[0] <= lists[0][0] * (1 + 1e-9)][-1]
        shown = result["one slot"][0], lists[0], plans[0], as_fast, lists[-1], plans[-1]
        rows.append([name, str(result["tasks"]), *map(cell, shown)])
    fast = [
        "fastest at one task a machine",
        "fastest list",
        "fastest plan",
        "cheapest plan as fast",
    ]
    return Table(["instances", "tasks", *fast, "cheapest list", "cheapest plan"], rows)


def _shares(results: list[Result]) -> Table:
    """Tabulate each entrant's mean share of the hypervolume, on log axes.

    These fronts are often nearly one point, so the axes are not scaled to their span.
    """

    def share(result: Result, entrant: str) -> float:
        merged = np.log(np.vstack([front for name, front in result.items() if name != "tasks"]))
        area = partial(moocore.hypervolume, ref=merged.min(0) + np.log(_REFERENCE_FACTOR))
        return float(area(np.log(result[entrant])) / area(merged))

    def mean(entrant: str) -> str:
        if entrant not in results[0]:
            return "-"
        return f"{fmean(share(result, entrant) for result in results):.3f}"

    entrants = ["default", *METHOD_NAMES, "one instance"]
    rows = [
        ["with the list schedules", *map(mean, entrants)],
        ["without", *(mean(f"{name} alone") for name in entrants)],
    ]
    return Table(["share of the hypervolume", *entrants], rows)
