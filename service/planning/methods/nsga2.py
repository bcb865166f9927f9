"""pymoo's NSGA-II, with operators that suit schedules."""

from typing import Any

import numpy as np
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.config import Config
from pymoo.core.mutation import Mutation
from pymoo.core.problem import Problem
from pymoo.core.termination import NoTermination
from pymoo.operators.crossover.ux import UniformCrossover

from service.planning.methods.genomes import Genomes
from service.planning.search import Search
from service.policies.arrays import Doubles

_POPULATION = 50
_FLEET_MUTATION_RATE = 0.3

# pymoo would print this warning to standard output, which carries results.
Config.warnings["not_compiled"] = False


class _Scheduling(Problem):  # type: ignore[misc]
    def __init__(self, search: Search, genomes: Genomes) -> None:
        super().__init__(n_var=2 * genomes.task_count, n_obj=2, xl=0, xu=genomes.upper_bounds)
        self._search, self._genomes = search, genomes

    def _evaluate(self, x: Doubles, out: dict[str, Doubles], *_: Any, **__: Any) -> None:
        out["F"] = self._genomes.submit(x, self._search)


class _Reassign(Mutation):  # type: ignore[misc]
    """Moves about one task, and at times all of a machine's tasks, which can save its lease."""

    def __init__(self, genomes: Genomes, rng: np.random.Generator) -> None:
        super().__init__()
        self._genomes, self._rng = genomes, rng

    def _do(self, _: Problem, x: Doubles, **__: Any) -> Doubles:
        rng, tasks = self._rng, self._genomes.task_count
        places, priorities = x[:, :tasks], x[:, tasks:]
        in_use = rng.permuted(places, axis=1)
        anywhere = rng.integers(self._genomes.machine_count, size=places.shape) + 0.5
        targets = np.where(rng.random(places.shape) < 0.7, in_use, anywhere)
        vacated = (places == in_use[:, -1:]) & (rng.random((len(x), 1)) < _FLEET_MUTATION_RATE)
        moved, reordered = rng.random((2, *places.shape)) < 1 / tasks
        places = np.where(vacated, targets[:, :1], np.where(moved, targets, places))
        return np.hstack([places, np.where(reordered, rng.random(places.shape), priorities)])


def nsga2(search: Search) -> None:
    genomes = Genomes(search.problem)
    algorithm = NSGA2(
        pop_size=_POPULATION,
        sampling=genomes.random(_POPULATION, search.rng),
        crossover=UniformCrossover(prob=0.5),
        mutation=_Reassign(genomes, search.rng),
        eliminate_duplicates=False,
    )
    seed = int(search.rng.integers(2**32))
    algorithm.setup(_Scheduling(search, genomes), termination=NoTermination(), seed=seed)
    while not search.is_over:
        algorithm.next()
