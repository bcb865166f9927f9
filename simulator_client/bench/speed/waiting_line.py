"""What one `/dispatch` costs, with a completion and its next assignment, as the line grows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from simulator_client.bench.figures import Figure, ms
from simulator_client.bench.harness.connection import Connection
from simulator_client.bench.harness.dispatching_engine import DispatchingEngine
from simulator_client.bench.harness.servers import Service

_LENGTHS = (100, 1000, 10_000, 100_000)
_TURNS, _RATIO_LIMIT = 40, 3
_GIB = 2**30
# Memory runs out before the slots do, so the tasks' sizes decide which of them fits.
_MACHINES = [
    {"id": f"m{n}", "speed": 1 + n / 8, "slots": 8, "resources": {"memory": 12 * _GIB}}
    for n in range(8)
]
_MOST_RUNNING = 8 * len(_MACHINES)
_WORKFLOWS_A_CALL = 5000

_Workflow = dict[str, Any]
# Returns the workflows that make a line of this many tasks.
Line = Callable[[int], list[_Workflow]]


def _tasks(count: int, sizes_differ: bool = False) -> list[dict[str, Any]]:
    rng = np.random.default_rng(0)
    workloads = rng.uniform(100, 1000, count).tolist()
    sizes = rng.integers(_GIB, 3 * _GIB, count).tolist() if sizes_differ else [2 * _GIB] * count
    return [
        {"id": f"t{n}", "workload": workloads[n], "resources": {"memory": sizes[n]}}
        for n in range(count)
    ]


LINES: dict[str, Line] = {
    "one workflow": lambda count: [{"id": "w", "tasks": _tasks(count)}],
    "one-task workflows": lambda count: [{"id": t["id"], "tasks": [t]} for t in _tasks(count)],
    "tasks of different memory": lambda count: [{"id": "w", "tasks": _tasks(count, True)}],
}


class _FullPool:
    """A pool with no room left, and about `length` tasks waiting."""

    def __init__(self, connection: Connection, line: Line, length: int) -> None:
        self._engine = DispatchingEngine(connection, _MACHINES)
        # The line is longer at first, and as much shorter after the last turn.
        workflows = line(length + _MOST_RUNNING + _TURNS // 2)
        for start in range(0, len(workflows), _WORKFLOWS_A_CALL):
            self._engine.submit(workflows[start : start + _WORKFLOWS_A_CALL])

    def seconds_to_next_assignment(self) -> float:
        """Report completions, one in each call, and time the first call that starts a task."""
        while True:
            seconds, started = self._engine.report_a_completion()
            if started:
                return seconds


def dispatch_cost(name: str, line: Line, flags: Sequence[str], scale: float) -> Iterator[Figure]:
    """Time the calls over HTTP, by turns in one service's pools, beside the shortest line's."""
    lengths = [max(_TURNS, round(scale * length)) for length in _LENGTHS]
    with Service("SQLite", flags) as service:
        pools = []
        for number, length in enumerate(lengths):
            pools.append(_FullPool(connection := service.connect(f"line{number}"), line, length))
            # The server would drop it while the longer lines are filled. It opens again by itself.
            connection.close()
        turns = [[pool.seconds_to_next_assignment() for pool in pools] for _ in range(_TURNS)]
    shortest, *others = zip(*turns, strict=True)
    for length, seconds in zip(lengths[1:], others, strict=True):
        note = f"medians, beside {lengths[0]:,} waiting; the slowest took {ms(seconds, 100):.1f} ms"
        title = f"/dispatch with {length:,} waiting: {name}"
        yield Figure(title, ms(seconds), "ms", ms(shortest), _RATIO_LIMIT, note=note)
