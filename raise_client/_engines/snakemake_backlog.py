"""The ready jobs that are neither offered nor started, and Snakemake's own limits on them."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Any, TypeAlias

from raise_client._engines.snakemake_graph import TaskKey
from raise_client._engines.snakemake_jobs import Job
from raise_client._engines.snakemake_nodes import Needs
from raise_client.adapters import Task


@dataclass(eq=False)
class Attempt:
    """One attempt at a job, from when it is ready until it ends."""

    job: Job
    number: int
    rule: str
    priority: float
    size: int
    resources: Mapping[str, Any] = field(repr=False)
    # What it takes of `--cores`, `--jobs` and `--resources`.
    demand: Mapping[str, int]
    needs: Needs | None = None
    task: Task[TaskKey] | None = None
    node: str | None = None
    selected_at: float = 0.0


class Budget:
    """What is free of Snakemake's limits."""

    def __init__(self, free: Mapping[str, int]) -> None:
        self.free = dict(free)

    def covers(self, attempt: Attempt) -> bool:
        return all(amount <= self.free[name] for name, amount in attempt.demand.items())

    def spend(self, attempt: Attempt) -> None:
        for name, amount in attempt.demand.items():
            self.free[name] -= amount


_Entry: TypeAlias = tuple[float, int, int, Attempt]


class Backlog:
    """A queue for each rule, in Snakemake's own order: by priority, and then by input size."""

    def __init__(self) -> None:
        self._queues: defaultdict[str, list[_Entry]] = defaultdict(list)
        self._arrivals = count()

    def add(self, attempt: Attempt) -> None:
        entry = (-attempt.priority, -attempt.size, next(self._arrivals), attempt)
        heappush(self._queues[attempt.rule], entry)

    def take_while(self, takes: Callable[[Attempt], bool]) -> None:
        """Show `takes` the jobs in order. A job that it refuses stays, with its rule's others."""
        heads = [queue[0] for queue in self._queues.values()]
        heapify(heads)
        while heads:
            attempt = heappop(heads)[-1]
            if takes(attempt):
                queue = self._queues[attempt.rule]
                heappop(queue)
                if queue:
                    heappush(heads, queue[0])
                else:
                    del self._queues[attempt.rule]

    def take_all(self) -> list[Attempt]:
        queues, self._queues = self._queues, defaultdict(list)
        return [entry[-1] for queue in queues.values() for entry in queue]
