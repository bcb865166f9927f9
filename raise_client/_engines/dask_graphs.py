"""Decides which of Dask's graphs are worth a round trip to the service for each task."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from dask.typing import Key
from distributed.scheduler import Scheduler, TaskState

from raise_client._engines.dask_hints import has_hints
from raise_client._engines.dask_holds import BARRIER
from raise_client.adapters import Workflow

# A larger graph is left to Dask, since sending it would hold up the pool for seconds.
_LARGEST_GRAPH = 100_000
# In a small graph, a task of a new kind counts as this many thresholds.
_LARGEST_SMALL_GRAPH, _TRUST = 1000, 10
# The service's pace is limited, so the threshold grows with each this many threads.
_THREADS = 4
# Other graphs gain little from the service, so their tasks must be this many times as long.
_BULK_FACTOR = 4
# A task counts as a second shorter for this much of a result.
_BYTES_A_SECOND = 1e7
LARGE_RESULT = 2**20
# A graph goes back to Dask only well under the threshold, so that it does not go to and fro.
_HAND_BACK_SHARE = 0.5
# A mean follows about this many of a prefix's latest tasks, or of the cluster's.
_PREFIX_MEMORY, _CLUSTER_MEMORY = 20, 200


@dataclass(eq=False)
class Graph:
    """The tasks that one submission, or one loss of results, has made Dask run."""

    owner: str | None
    unfinished: dict[Key, TaskState]
    prefixes: Counter[str]
    has_hints: bool
    has_resources: bool
    has_shuffle: bool
    # It is of plain functions, and not of the chunks of a collection, and has few tasks.
    is_small: bool
    time: float = field(default_factory=time.time)
    # The service hears of a graph that has a workflow, and places the tasks of one that is held.
    workflow: Workflow[Key] | None = None
    is_held: bool = False
    has_large_results: bool = False


@dataclass(slots=True)
class _Timing:
    mean: float
    count: int = 0
    # The mean when the graphs were last reviewed.
    reviewed: float | None = None

    def add(self, seconds: float, memory: int) -> None:
        self.count += 1
        self.mean += (seconds - self.mean) / min(self.count, memory)


class Graphs:
    """Dask's unfinished graphs, and how long the tasks of each key prefix take.

    A task's time here is its run time less a charge for the size of its result. Where data is
    most of the work, Dask's own order and placement keep memory and transfers lowest.
    """

    def __init__(self, scheduler: Scheduler, min_task_seconds: float) -> None:
        self._scheduler = scheduler
        self._min_task_seconds = min_task_seconds
        self.of_key: dict[Key, Graph] = {}
        self._of_prefix: defaultdict[str, dict[Graph, None]] = defaultdict(dict)
        self._timings: dict[str, _Timing] = {}
        self._changed: set[str] = set()
        self._of_all = _Timing(0.0)
        self._most_are_long = False

    @property
    def _threshold(self) -> float:
        threads: int = self._scheduler.total_nthreads
        return self._min_task_seconds * max(1, threads / _THREADS)

    def add(self, tasks: Iterable[TaskState], owner: str | None) -> Graph | None:
        if not (by_key := {ts.key: ts for ts in tasks}):
            return None
        states = by_key.values()
        # The chunks of arrays and frames have tuples for keys.
        is_of_functions = not any(isinstance(key, tuple) for key in by_key)
        graph = Graph(
            owner,
            by_key,
            Counter(ts.prefix.name for ts in states),
            any(has_hints(ts.annotations) for ts in states),
            any(ts.resource_restrictions for ts in states),
            any(isinstance(key, str) and key.startswith(BARRIER) for key in by_key),
            is_of_functions and len(by_key) <= _LARGEST_SMALL_GRAPH,
        )
        self.of_key.update(dict.fromkeys(by_key, graph))
        for prefix in graph.prefixes:
            self._of_prefix[prefix][graph] = None
        return graph

    def remove_task(self, key: Key) -> None:
        if (graph := self.of_key.pop(key, None)) is None:
            return
        del graph.unfinished[key]
        for prefix in () if graph.unfinished else graph.prefixes:
            del self._of_prefix[prefix][graph]
            if not self._of_prefix[prefix]:
                del self._of_prefix[prefix]

    def note_finish(self, graph: Graph, ts: TaskState, seconds: float) -> None:
        graph.has_large_results |= ts.nbytes >= LARGE_RESULT
        seconds -= max(0, ts.nbytes) / _BYTES_A_SECOND
        timing = self._timings.setdefault(ts.prefix.name, _Timing(seconds))
        timing.add(seconds, _PREFIX_MEMORY)
        self._note_change(ts.prefix.name, timing)
        self._of_all.add(max(0.0, seconds), _CLUSTER_MEMORY)
        if self._most_are_long != self._is_long(self._of_all.mean, self._most_are_long):
            self._most_are_long = not self._most_are_long
            self._changed.update(self._of_prefix)

    def take_changed(self) -> Iterator[Graph]:
        """Yield the graphs that have a prefix whose time has halved or doubled."""
        for worker in self._scheduler.workers.values():
            for ts, seconds in worker.executing.items():
                if ts.prefix.name not in self._timings and seconds > _TRUST * self._threshold:
                    # The first of its kind may run for hours.
                    timing = self._timings[ts.prefix.name] = _Timing(seconds)
                    self._note_change(ts.prefix.name, timing)
        changed, self._changed = self._changed, set()
        yield from {graph: None for name in changed for graph in self._of_prefix.get(name, ())}

    def can_send(self, graph: Graph) -> bool:
        return graph.prefixes.total() <= _LARGEST_GRAPH

    def is_worth_holding(self, graph: Graph) -> bool:
        """Say whether its tasks have hints, or take the threshold's time on average.

        A small graph also goes with the cluster's recent tasks. Among long ones, it would wait
        behind them on the workers, and upset what the service expects of those.
        """
        if graph.has_hints or not self._threshold or (graph.is_small and self._most_are_long):
            return True
        if graph.has_shuffle:
            return False  # Its data moves outside the tasks' results, and Dask places its outputs.
        unknown = _TRUST * self._threshold if graph.is_small else 0.0
        seconds = sum(
            count * (timing.mean if (timing := self._timings.get(name)) else unknown)
            for name, count in graph.prefixes.items()
        )
        mean = seconds / graph.prefixes.total()
        return self._is_long(mean if graph.is_small else mean / _BULK_FACTOR, graph.is_held)

    def _is_long(self, seconds: float, was_long: bool) -> bool:
        return seconds >= self._threshold * (_HAND_BACK_SHARE if was_long else 1)

    def _note_change(self, prefix: str, timing: _Timing) -> None:
        mean = max(timing.mean, self._threshold / 4)  # Changes below that decide nothing.
        if timing.reviewed is None or not timing.reviewed / 2 <= mean <= 2 * timing.reviewed:
            timing.reviewed = mean
            self._changed.add(prefix)


def tasks_to_run(wanted: Iterable[TaskState]) -> list[TaskState]:
    """Return the tasks that Dask will begin on for a new graph's wanted keys."""
    found: dict[TaskState, None] = {}
    stack = list(wanted)
    while stack:
        if (ts := stack.pop()).state == "released" and ts.run_spec and ts not in found:
            found[ts] = None
            stack += ts.dependencies
    return list(found)
