"""Finds the types that ask for far more memory or cores than they use."""

from collections import defaultdict
from math import ceil
from statistics import median_high
from typing import NamedTuple

from simulator_client.files.histories.history import History, TaskRecord

# "Far more" is this many times what would be enough.
_FAR_MORE = 2
# Enough memory is this many times the highest peak, in whole GiB.
_HEADROOM, _GIB = 1.5, 2**30
# Memory and cores are compared at this rate when the types are ranked.
_BYTES_A_CORE = 4 * _GIB


class Excess(NamedTuple):
    # The median request, and the most that any of the tasks used.
    asked: float
    used: float
    enough: float


class Oversized(NamedTuple):
    type: str
    tasks: int
    seconds: float
    cores: Excess | None
    memory: Excess | None


def oversized_types(history: History) -> list[Oversized]:
    """Return such types, the one that holds the most unused room first."""
    by_type: defaultdict[str, list[TaskRecord]] = defaultdict(list)
    for task in (task for run in history.runs for task in run.tasks):
        by_type[task.type].append(task)
    found = []
    for name, tasks in by_type.items():
        # What a killed task used is not measured in full.
        cores = _excess([(t.cores, t.used_cores) for t in tasks if not t.failed], 1.0, 1)
        # A failure may have been for want of memory.
        has_failed = any(task.failed for task in tasks)
        pairs = [] if has_failed else [(t.memory, t.used_memory) for t in tasks]
        memory = _excess(pairs, _HEADROOM, _GIB)
        if cores or memory:
            found.append(Oversized(name, len(tasks), sum(t.seconds for t in tasks), cores, memory))
    return sorted(found, key=_unused, reverse=True)


def _excess(
    pairs: list[tuple[float | None, float | None]], headroom: float, unit: int
) -> Excess | None:
    known = [(asked, used) for asked, used in pairs if asked and used is not None]
    if not known or 2 * len(known) < len(pairs):
        return None
    asked, used = median_high(asked for asked, _ in known), max(used for _, used in known)
    enough = max(1, ceil(used * headroom / unit)) * unit
    return Excess(asked, used, enough) if used and asked >= _FAR_MORE * enough else None


def _unused(found: Oversized) -> float:
    cores, memory = (
        each.asked - each.enough if each else 0 for each in (found.cores, found.memory)
    )
    return found.seconds * max(cores, memory / _BYTES_A_CORE)
