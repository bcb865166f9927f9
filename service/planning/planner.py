"""Runs the methods that a request names, one after another, into one front.

To add a method, write a function of one `Search` in `methods/` that calls `search.submit` until
`search.is_over`. Name it in `MethodName`, `_ALLOWANCES` and `_load`. Its place in `MethodName` is
its place in the run and part of its seed, so moving a method changes its plans.
"""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from service.core.dag import Dag
from service.core.specs import MachineSpec, TaskSpec
from service.planning.answer import MethodRun, PlanAnswer
from service.planning.baselines import LIST, on_one_machine, on_several_machines
from service.planning.front import Front
from service.planning.list_scheduling import fastest_and_cheapest
from service.planning.methods.ecmsmoo import ecmsmoo
from service.planning.methods.local_search import local_search
from service.planning.methods.moheft import moheft
from service.planning.presenting import present
from service.planning.problem import Problem, build_problem
from service.planning.request import METHOD_NAMES, MethodName, PlanRequest, Rental
from service.planning.search import Search
from service.planning.tfp_rl.rollouts import NetworkMethod

Method = Callable[[Search], None]

# The `method` of the plans that answer when no method has finished one in time.
_FALLBACK = "heft"


class _Allowance(NamedTuple):
    # The method's weight in sharing out the time limit.
    share: float
    # Its default count of evaluations is effort * tasks ** 2 * machines. So a small problem is
    # answered at once, and only a large one takes the whole time limit.
    effort: float
    # About how long its first schedules take. With less time, it would only waste its share.
    seconds_per_task: float = 0


_ALLOWANCES: dict[MethodName, _Allowance] = {
    "moheft": _Allowance(1, 10, 7e-4),
    "tfp-rl": _Allowance(1, 0.25, 4e-3),
    "rl-np": _Allowance(1, 0.25, 4e-3),
    "nsga2": _Allowance(1, 5),
    "ecmsmoo": _Allowance(1, 5),
    "local-search": _Allowance(20, 500),
}
_MIN_EVALUATIONS = 16
# Of the time limit, the most that goes to list schedules on several machines of a type.
_BASELINES_SHARE = 0.2


class Planner:
    """Loads each method once. The `given` methods replace the usual ones of those names."""

    def __init__(self, given: Mapping[MethodName, Method] | None = None) -> None:
        self._methods: dict[MethodName, Method] = dict(given or {})
        self._warm: set[MethodName] = set()

    def prepare(self, names: Sequence[MethodName]) -> None:
        """Load the methods and compile their kernels, which must not count against a time limit."""
        for name in set(names) - self._warm:
            if name not in self._methods:
                self._methods[name] = _load(name)
            dag = Dag([TaskSpec("a", 1.0), TaskSpec("b", 1.0, parents=("a",))])
            problem = build_problem(dag, [Rental(MachineSpec("m", 1.0), 1.0)], 1.0)
            rng = np.random.default_rng(0)
            evaluations = _default_evaluations(name, problem)
            self._methods[name](Search(name, problem, Front(problem), rng, np.inf, evaluations))
            fastest_and_cheapest(problem)
            on_one_machine(problem, Front(problem))
            self._warm.add(name)

    def plan(self, request: PlanRequest) -> PlanAnswer:
        dag = request.checked_dag()
        problem = build_problem(dag, request.rentals, request.billing_unit, request.billing)
        limits = request.time_limit, request.max_evaluations
        front, runs = self.search(
            problem, request.methods, *limits, request.seed, request.has_baselines
        )
        return present(request, problem, front, runs)

    def search(
        self,
        problem: Problem,
        methods: Sequence[MethodName],
        time_limit: float,
        max_evaluations: int | None,
        seed: int,
        with_baselines: bool = False,
    ) -> tuple[Front, list[MethodRun]]:
        """Run the methods in the order of METHOD_NAMES. Unused time goes to the later ones."""
        self.prepare(methods)
        names = [name for name in METHOD_NAMES if name in methods]
        front, runs, ends_at = Front(problem), [], time.monotonic() + time_limit
        if with_baselines:
            on_one_machine(problem, front)
            until, rng = time.monotonic() + _BASELINES_SHARE * time_limit, np.random.default_rng(0)
            on_several_machines(Search(LIST, problem, front, rng, min(until, ends_at), sys.maxsize))
        for position, name in enumerate(names):
            share, _, seconds_per_task = _ALLOWANCES[name]
            share /= sum(_ALLOWANCES[later].share for later in names[position:])
            started = time.monotonic()
            left = ends_at - started
            allowed = max(share * left, min(left / 2, seconds_per_task * problem.task_count))
            evaluations = max_evaluations or _default_evaluations(name, problem)
            rng = np.random.default_rng([seed, METHOD_NAMES.index(name)])
            search = Search(name, problem, front, rng, started + allowed, evaluations)
            self._methods[name](search)
            seconds = time.monotonic() - started
            runs.append(MethodRun(method=name, evaluations=search.evaluations, seconds=seconds))
        if not any(run.evaluations for run in runs):
            fallback = Search(_FALLBACK, problem, front, rng, ends_at, 2)
            fallback.submit(*fastest_and_cheapest(problem))
        return front, runs


def _default_evaluations(name: MethodName, problem: Problem) -> int:
    size = problem.task_count**2 * problem.machine_count
    return max(_MIN_EVALUATIONS, int(_ALLOWANCES[name].effort * size))


def _load(name: MethodName) -> Method:
    if name == "tfp-rl" or name == "rl-np":
        return NetworkMethod.load(name)
    if name == "nsga2":
        from service.planning.methods.nsga2 import nsga2  # pymoo takes most of a second to load.

        return nsga2
    return {"moheft": moheft, "ecmsmoo": ecmsmoo, "local-search": local_search}[name]
