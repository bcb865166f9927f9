"""The genome of NSGA-II and ECMSMOO: a machine gene for each task, then a priority for each."""

import numpy as np

from service.planning.list_scheduling import orders_by_priority
from service.planning.problem import Problem
from service.planning.search import Search
from service.policies.arrays import Doubles


class Genomes:
    """Draws and decodes the genomes of one problem.

    A machine gene indexes the machines by their throughput. A priority gene is from 0 to 1.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.task_count, self.machine_count = problem.run_time.shape
        self.upper_bounds = np.repeat([self.machine_count, 1.0], self.task_count)
        # A task that may not run on a gene's machine takes the next one that it may.
        slowest_first = np.argsort(problem.throughput, kind="stable")
        self._machine_at = np.empty(problem.run_time.shape, np.int64)
        for task, run_times in enumerate(problem.run_time[:, slowest_first]):
            allowed = np.flatnonzero(run_times < np.inf)
            nearest = np.searchsorted(allowed, np.arange(self.machine_count)) % len(allowed)
            self._machine_at[task] = slowest_first[allowed[nearest]]

    def random(self, count: int, rng: np.random.Generator) -> Doubles:
        """Draw genomes, each on a random subset of the machines so that some are cheap."""
        fleets = rng.permuted(np.tile(np.arange(self.machine_count), (count, 1)), axis=1)
        sizes = ((self.machine_count + 1) ** rng.random((count, 1))).astype(int)
        places = np.take_along_axis(fleets, rng.integers(sizes, size=(count, self.task_count)), 1)
        heft_order = 1 - np.argsort(self._problem.heft_order) / self.task_count
        chance = rng.random((count, 1))
        priorities = (1 - chance) * heft_order + chance * rng.random(places.shape)
        return np.hstack([places + 0.5, priorities])

    def submit(self, genomes: Doubles, search: Search) -> Doubles:
        """Decode the genomes, add their schedules to the front, and return their points."""
        places = genomes[:, : self.task_count].astype(np.int64).clip(0, self.machine_count - 1)
        orders = orders_by_priority(self._problem, genomes[:, self.task_count :])
        return search.submit(orders, self._machine_at[np.arange(self.task_count), places])
