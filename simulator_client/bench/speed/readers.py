"""The readers suite: the time and memory that reading a workflow file takes, at two sizes."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from service.core.dag import Dag
from service.core.specs import TaskSpec
from simulator_client.bench.figures import Figure
from simulator_client.bench.frame import Cases, Options, new_processes
from simulator_client.bench.harness.processes import peak_bytes
from simulator_client.bench.speed.workflow_files import WRITERS
from simulator_client.bench.speed.workloads import montage
from simulator_client.files.traces.loading import read_trace


def cases(_: Options, size: int = 10_000) -> Cases:
    # One task of a Montage has two thirds of the others as parents.
    shapes = {"montage": lambda size: montage(size, seed=0), "chain": _chain}
    return {
        f"{form}, {name}": _reading(f"{form}, {name}", write, shape, size)
        for form, write in WRITERS.items()
        for name, shape in shapes.items()
    }


def _chain(size: int) -> Dag:
    return Dag(TaskSpec(f"t{i}", 16.0, "step", (f"t{i - 1}",) if i else ()) for i in range(size))


def _reading(
    name: str, write: Callable[[Dag], str], shape: Callable[[int], Dag], size: int
) -> Iterator[Figure]:
    readings = []
    for tasks in (size, 10 * size):
        with tempfile.TemporaryDirectory() as folder, new_processes() as process:
            path = Path(folder, "workflow")
            path.write_text(write(shape(tasks)))
            readings.append(process.submit(_read, path).result())
    for what, unit, small, large in zip(("time", "memory"), ("s", "MiB"), *readings, strict=True):
        note = f"{10 * size:,} tasks beside {size:,}"
        yield Figure(f"{name}, {what}", large, unit, small, note=note)


def _read(path: Path) -> tuple[float, float]:
    """Return the seconds taken, and the MiB added to this process's peak."""
    before, started = peak_bytes(os.getpid()), time.perf_counter()
    read_trace(path)
    return time.perf_counter() - started, (peak_bytes(os.getpid()) - before) / 2**20
