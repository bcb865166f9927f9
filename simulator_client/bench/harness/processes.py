"""Waiting for processes, measuring them and ending them."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from service.core.errors import UnavailableError

PYTHON_MODULE = (sys.executable, "-P", "-m")
_PATIENCE_SECONDS = 300


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise UnavailableError("bench_failed", f"gave up waiting for {what}")
        time.sleep(0.05)


def cpu_seconds(pid: int) -> float:
    return float(sum(psutil.Process(pid).cpu_times()[:2]))


def peak_bytes(pid: int) -> int:
    """Return Linux's count of a process's peak memory. `ru_maxrss` would include its parent's."""
    if sys.platform != "linux":
        raise UnavailableError("bench_failed", "measuring peak memory needs Linux")
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])


def kill_children(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children():
            child.kill()
