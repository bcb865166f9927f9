"""The backups suite: the time and memory of `backup` and `restore`, at two sizes of store."""

import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from itertools import count
from pathlib import Path

import psutil

from raise_client import Client
from service.core.errors import UnavailableError
from simulator_client.bench.figures import Figure, ms
from simulator_client.bench.frame import Cases, Options
from simulator_client.bench.harness.processes import PYTHON_MODULE
from simulator_client.bench.harness.redis_servers import temporary_redis
from simulator_client.bench.harness.servers import Service, available_stores

# The buffer of transitions is most of a store, and with this window it keeps them all.
_FLAGS = ("--learner", "external", "--window", "10000")


def cases(options: Options) -> Cases:
    return {
        f"{store}, {decisions:,} decisions": backup_and_restore(store, decisions)
        for store in available_stores(options.remark)
        for decisions in (2000, 20_000)
    }


def backup_and_restore(store: str, decisions: int) -> Iterator[Figure]:
    """Back up a store while a client keeps asking `/assign`, and restore it into a new one."""
    case, names, seconds = f"{store}, {decisions:,} decisions", map(str, count()), []
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "backup")
        with Service(store, _FLAGS) as service, Client(service.url) as client:

            def decide() -> None:
                name, started = next(names), time.perf_counter()
                client.assign(None, name, task={})
                seconds.append(time.perf_counter() - started)
                client.report([{"type": "task_finished", "workflow_id": name, "task_id": name}])

            client.declare_machines({"id": f"m{speed}", "speed": speed} for speed in range(1, 25))
            for _ in range(decisions):
                decide()
            source = (file, "--data-dir", service.data_dir, *service.store_flags)
            yield from _command(case, "backup", source, meanwhile=decide)
        yield Figure(f"{case}: slowest /assign meanwhile", ms(seconds[decisions:], 100), "ms")
        yield Figure(f"{case}: file", file.stat().st_size / 2**20, "MiB")
        with temporary_redis() if store == "Redis" else nullcontext() as redis:
            flags = ("--redis-url", redis.url) if redis else ()
            target = (file, "--data-dir", Path(folder, "restored"), *flags)
            yield from _command(case, "restore", target, meanwhile=lambda: time.sleep(0.005))


def _command(
    case: str, command: str, arguments: tuple[object, ...], meanwhile: Callable[[], None]
) -> Iterator[Figure]:
    """Run the command, and measure its time and its peak memory."""
    line = [*PYTHON_MODULE, "raise_cli", command, *map(str, arguments)]
    started, peak = time.perf_counter(), 0
    with subprocess.Popen(line, stdout=subprocess.DEVNULL) as child:
        while child.poll() is None:
            meanwhile()
            with suppress(psutil.Error):
                peak = max(peak, psutil.Process(child.pid).memory_info().rss)
    if child.returncode:
        raise UnavailableError("bench_failed", f"{command} failed")
    yield Figure(f"{case}: {command}", time.perf_counter() - started, "s")
    yield Figure(f"{case}: peak memory of {command}", peak / 2**20, "MiB")
