"""The suite's parts, by the names that `--only` takes."""

import os
import platform
from collections.abc import Callable, Iterator, Sequence

from simulator_client.bench.figures import Figure
from simulator_client.bench.frame import Result
from simulator_client.bench.harness.servers import store_names
from simulator_client.bench.speed import capacity, pairs, pauses
from simulator_client.bench.speed.workloads import Workloads

PARTS: dict[str, Callable[[Workloads], Iterator[Figure]]] = {
    "decision": pairs.decision,
    "http": pairs.http,
    "learner": pairs.learner,
    "batch": pairs.batch,
    "large pool": pairs.large_pool,
    "large workflows": pairs.large_workflows,
    "pauses": pauses.pauses,
    "rate": capacity.rate,
    "start-up": capacity.start_up,
}


def measure(names: Sequence[str], work: Workloads, remark: Callable[[str], None]) -> Result:
    if "Redis" not in store_names():
        remark("redis-server is not installed, so only SQLite is measured")
    figures: list[Figure] = []
    for number, name in enumerate(names, 1):
        remark(f"speed {number}/{len(names)}: {name}")
        figures += PARTS[name](work)
    machine = f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"
    return {"machine": machine, "figures": [figure.plain() for figure in figures]}
