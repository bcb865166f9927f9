"""Finds the hosts on which like tasks ran clearly faster or slower than elsewhere."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from math import exp, log

import numpy as np

from simulator_client.files.histories.history import Run

# A speed counts once it differs by this factor, and by this many standard errors.
_LEAST_DIFFERENCE, _STANDARD_ERRORS = 1.2, 3.0
# A larger difference is more likely between the tasks than between their machines.
_MOST_DIFFERENCE = 5.0
_MOST_TIMED, _FITTING_ROUNDS = 100_000, 30
# Names that a batch system gives by default, or people without thinking. They cover unlike work.
_GENERIC = re.compile(r"(|wrap|(ba|z|c)?sh|sbatch|srun|interactive|job|run|test|submit)(\.\w+)?")


def fitted_speeds(runs: Sequence[Run], hosts: Container[str]) -> dict[str, float]:
    """Fit log run time as a term for like tasks less a host's. Return the speeds that stand out.

    Tasks are alike if they have one owner, type and request.
    """
    kinds: dict[object, int] = {}
    by_host: defaultdict[str, list[tuple[int, float]]] = defaultdict(list)
    for number, run in enumerate(runs):
        for task in run.tasks:
            if task.machine and task.machine in hosts and not task.failed and task.seconds > 0:
                whose = number if _GENERIC.fullmatch(task.type) else run.owner
                key = whose, task.type, task.cores, task.memory, task.gpus
                by_host[task.machine].append((kinds.setdefault(key, len(kinds)), task.seconds))
    share = _MOST_TIMED // max(1, len(by_host))
    timed = [
        (host, kind, log(seconds))
        for host, tasks in enumerate(by_host.values())
        for kind, seconds in tasks[-share:]
    ]
    # A kind that ran on one host says nothing about it.
    spread = Counter(kind for _, kind in {(host, kind) for host, kind, _ in timed})
    timed = [each for each in timed if spread[each[1]] > 1]
    slowness = _slowness(timed, len(by_host)) if timed else {}
    return {name: exp(-slowness[host]) for host, name in enumerate(by_host) if host in slowness}


def _slowness(timed: list[tuple[int, int, float]], hosts: int) -> dict[int, float]:
    """Return the terms, relative to the median host's, that are beyond doubt."""
    host, kind, value = (np.array(column) for column in zip(*timed, strict=True))
    counts, slowness = np.bincount(host, minlength=hosts), np.zeros(hosts)
    for _ in range(_FITTING_ROUNDS):
        usual = np.bincount(kind, value - slowness[host]) / np.maximum(np.bincount(kind), 1)
        slowness = np.bincount(host, value - usual[kind], hosts) / np.maximum(counts, 1)
    freedom = len(timed) - len({*kind.tolist()}) - np.count_nonzero(counts) + 1
    if freedom < _STANDARD_ERRORS:
        return {}
    scatter = np.sqrt(np.sum((value - usual[kind] - slowness[host]) ** 2) / freedom)
    slowness -= np.sort(slowness[counts > 0])[np.count_nonzero(counts) // 2]
    # Among many hosts, some would stand out by chance.
    errors = _STANDARD_ERRORS + np.log10(hosts)
    least = np.maximum(log(_LEAST_DIFFERENCE), errors * scatter / np.sqrt(np.maximum(counts, 1)))
    stands_out = (counts > 0) & (least < abs(slowness)) & (abs(slowness) < log(_MOST_DIFFERENCE))
    return {int(each): float(slowness[each]) for each in np.flatnonzero(stands_out)}
