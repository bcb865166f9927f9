"""Measures the time that an engine takes around each task, which no scheduler saves."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from service.core.resources import MEMORY, amount_of
from service.core.specs import MachineSpec
from simulator_client.files.histories.history import Run, TaskRecord
from simulator_client.gain.cluster import LONGEST_STARTUP, needs_of

# Longer delays have other causes, such as a limit on a user's jobs.
_LONGEST_IN_MEDIANS = 4.0
_ENDS_SEARCHED = 64


class Delays(NamedTuple):
    # From the end of a task's last parent to its submission.
    handover: float = 0.0
    # From the moment that it was submitted and had room, to its start.
    startup: float = 0.0


def measure_delays(runs: Sequence[Run], machines: Sequence[MachineSpec]) -> Delays:
    sizes = {
        m.id: np.array([m.slots, amount_of(m.resources, MEMORY), m.gpu_count]) for m in machines
    }
    by_host: defaultdict[str | None, list[TaskRecord]] = defaultdict(list)
    for task in (task for run in runs for task in run.tasks):
        if task.start is not None and task.end is not None:
            by_host[task.machine if task.machine in sizes else None].append(task)
    whole = np.sum([*sizes.values()], axis=0)
    startups = [
        seconds
        for host, tasks in by_host.items()
        for seconds in _startups(tasks, whole if host is None else sizes[host])
    ]
    handovers = [seconds for run in runs for seconds in _handovers(run)]
    return Delays(_usual(handovers), _usual([s for s in startups if s <= LONGEST_STARTUP]))


def _usual(delays: list[float]) -> float:
    longest = _LONGEST_IN_MEDIANS * median(delays or [0.0])
    return fmean(min(delay, longest) for delay in delays or [0.0])


def _handovers(run: Run) -> Iterator[float]:
    ends = {task.id: task.end for task in run.tasks}
    for task in {task.id: task for task in reversed(run.tasks)}.values():
        parents = [end for parent in task.parents or () if (end := ends.get(parent)) is not None]
        if parents and task.submit is not None:
            yield max(0.0, task.submit - max(parents))


def _startups(tasks: list[TaskRecord], size: np.ndarray) -> Iterator[float]:
    """Yield each task's wait since its submission, or since the end that made room for it."""
    room = np.where(size > 0, size, np.inf)
    held = np.zeros(len(size))
    running: list[tuple[float, tuple[float, float, float]]] = []
    ended: list[tuple[float, tuple[float, float, float]]] = []
    for task in sorted(tasks, key=lambda task: task.start or 0.0):
        start = task.start or 0.0
        while running and running[0][0] <= start:
            ended.append(heappop(running))
            held -= ended[-1][1]
        held += needs_of(task)
        heappush(running, (task.end or 0.0, needs_of(task)))
        if task.submit is None:
            continue
        since, then_held = task.submit, held.copy()
        for end, needs in reversed(ended[-_ENDS_SEARCHED:]):
            then_held += needs
            if end <= task.submit or (then_held > room).any():
                since = max(since, end)
                break
        yield max(0.0, start - since)
