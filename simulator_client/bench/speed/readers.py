"""Time and memory of each reader at 10,000 and 100,000 tasks: `python -m simulator_client.bench.speed.readers`."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from raise_cli.output import print_table, remark
from service.core.dag import Dag
from service.core.specs import TaskSpec
from simulator_client.bench.speed.workflow_files import WRITERS
from simulator_client.files.traces.loading import read_trace
from simulator_client.workloads.shapes import generate

SIZES = (10_000, 100_000)


def chain(size: int) -> Dag:
    return Dag(TaskSpec(f"t{i}", 16.0, "step", (f"t{i - 1}",) if i else ()) for i in range(size))


def montage(size: int) -> Dag:
    """One of its tasks has two thirds of the others as parents."""
    return generate("montage", size, np.random.default_rng(0))


def peak_mib() -> float:
    """Linux's own count. `ru_maxrss` would start from that of the process that started this one."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def read_once(path: Path) -> tuple[float, float]:
    before, started = peak_mib(), time.perf_counter()
    read_trace(path)
    return time.perf_counter() - started, peak_mib() - before


def measure(path: Path) -> tuple[float, float]:
    """The seconds taken and the MiB added to the peak, in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(read_once, path).result()


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "workflow")
        for name, write in WRITERS.items():
            for shape in (montage, chain):
                remark(f"{name}, {shape.__name__}")
                figures = []
                for size in SIZES:
                    path.write_text(write(shape(size)))
                    figures.append(measure(path))
                (small_time, small_peak), (time_taken, peak) = figures
                rows.append(
                    (
                        f"{name}, {shape.__name__}",
                        f"{time_taken:.2f}",
                        f"{time_taken / small_time:.1f}",
                        f"{peak:.0f}",
                        f"{peak / small_peak:.1f}",
                    )
                )
    print_table(("file", "seconds at 100,000", "over 10,000's", "MiB", "over 10,000's"), rows)


if __name__ == "__main__":
    main()
