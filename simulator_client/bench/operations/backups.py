"""Time and memory of `backup` and `restore` at two sizes: `python -m simulator_client.bench.operations.backups`.

One client asks `/assign` all through each backup. It starts its own services and Redis servers.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import psutil

from raise_cli.output import print_table
from raise_client import Client
from simulator_client.bench.harness.redis_servers import RedisServer
from simulator_client.replay.local_service import temporary_service

DECISIONS = (2000, 20_000)
# The buffer of transitions is most of a store, and with this window it keeps them all.
_FLAGS = ("--learner", "external", "--window", "10000")


@contextmanager
def redis_flags(kind: str, folder: Path) -> Iterator[tuple[str, ...]]:
    with ExitStack() as stack:
        if kind == "Redis":
            server = RedisServer(folder)
            stack.callback(server.kill)
        yield ("--redis-url", server.url) if kind == "Redis" else ()


def run(*arguments: object, meanwhile: Callable[[], object]) -> tuple[float, float, float]:
    """The command's seconds, its peak memory and the backup's size, both in MiB."""
    command = [sys.executable, "-P", "-m", "raise_cli", *map(str, arguments), "--json"]
    started, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        process = psutil.Process(child.pid)
        while child.poll() is None:
            meanwhile()
            with suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
        size = json.loads(child.communicate()[0])["bytes"]
    return time.perf_counter() - started, peak / 2**20, size / 2**20


def measure(kind: str, decisions: int, folder: Path) -> list[str]:
    names, seconds = map(str, count()), []
    with (
        redis_flags(kind, folder / "source") as flags,
        temporary_service(flags=(*_FLAGS, *flags)) as (url, _, data_dir),
        Client(url) as client,
    ):

        def decide() -> None:
            name, started = next(names), time.perf_counter()
            client.assign(None, name, task={})
            seconds.append(time.perf_counter() - started)
            client.report([{"type": "task_finished", "workflow_id": name, "task_id": name}])

        client.declare_machines({"id": f"m{speed}", "speed": speed} for speed in range(1, 25))
        for _ in range(decisions):
            decide()
        seconds.clear()
        backup = run("backup", folder / "file", "--data-dir", data_dir, *flags, meanwhile=decide)
    with redis_flags(kind, folder / "target") as flags:
        target = ("--data-dir", folder / "restored", *flags)
        restore = run("restore", folder / "file", *target, meanwhile=lambda: time.sleep(0.005))
    figures = (backup[2], *backup[:2], 1000 * max(seconds), *restore[:2])
    return [kind, f"{decisions:,}", *(f"{figure:.1f}" for figure in figures)]


if __name__ == "__main__":
    rows = []
    for kind in ("SQLite", "Redis"):
        for decisions in DECISIONS:
            with tempfile.TemporaryDirectory() as scratch:
                rows.append(measure(kind, decisions, Path(scratch)))
    headings = ("file, MiB", "backup, s", "MiB", "slowest /assign, ms", "restore, s", "MiB")
    print_table(("store", "decisions", *headings), rows)
