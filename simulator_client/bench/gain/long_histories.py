"""The long-histories suite: the time and memory that reading a history takes, at two sizes."""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from simulator_client.bench.figures import Figure
from simulator_client.bench.frame import Cases, Options, new_processes
from simulator_client.bench.gain.history_files import FORMATS, write_history
from simulator_client.bench.harness.processes import peak_bytes
from simulator_client.files.histories.joining import joined
from simulator_client.files.walking import read_histories

_MOST_SECONDS, _MOST_MIB = 60.0, 2e9 / 2**20


def cases(_: Options, size: int = 1_000_000) -> Cases:
    return {name: _reading(name, size) for name in FORMATS}


def _reading(name: str, size: int) -> Iterator[Figure]:
    readings = []
    for count in (size // 10, size):
        with tempfile.TemporaryDirectory() as folder, new_processes() as process:
            write_history(name, count, Path(folder))
            readings.append(process.submit(_read, Path(folder), count).result())
    limits = ("time", "s", _MOST_SECONDS), ("memory", "MiB", _MOST_MIB)
    for (what, unit, limit), small, large in zip(limits, *readings, strict=True):
        note = f"{size:,} tasks; {large / small:.1f} times that of a tenth of them"
        yield Figure(f"{name}, {what}", large, unit, target=limit, note=note)


def _read(folder: Path, count: int) -> tuple[float, float]:
    """Return the seconds taken, and the MiB of this process's peak."""
    started = time.perf_counter()
    history = joined(read_histories([folder], print))
    assert history.attempt_count == count
    return time.perf_counter() - started, peak_bytes(os.getpid()) / 2**20
