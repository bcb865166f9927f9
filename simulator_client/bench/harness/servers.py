"""The processes that the suite measures. Each is on loopback, and gone when its block ends."""

import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import redis
from prometheus_client.parser import text_string_to_metric_families

from service.core.errors import UnavailableError
from simulator_client.bench.speed.players import Connection
from simulator_client.replay.local_service import temporary_service

# Transitions are written as ever, and nothing learns from them. With a short window their buffer
# is soon full, and drops the oldest as it does in a long run.
NOT_LEARNING = ("--learner", "external", "--window", "64")

_PATIENCE_SECONDS = 300


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise UnavailableError("bench_failed", f"gave up waiting for {what}")
        time.sleep(0.05)


def cpu_seconds(process: psutil.Process | None) -> float:
    return float(sum(process.cpu_times()[:2])) if process else 0.0


def peak_bytes(pid: int) -> int:
    """Return Linux's count of a process's peak memory. `ru_maxrss` would include its parent's."""
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])


def store_names() -> list[str]:
    return ["SQLite", *["Redis"] * bool(shutil.which("redis-server"))]


class Service(ExitStack):
    """`serve` with its defaults, on a new store."""

    def __init__(self, store: str, flags: Sequence[str] = ()) -> None:
        super().__init__()
        with ExitStack() as stack:
            self.redis = None
            if store == "Redis":
                url, self.redis = stack.enter_context(_redis())
                flags = [*flags, "--redis-url", url]
            started = time.perf_counter()
            self.url, pid, self.data_dir = stack.enter_context(temporary_service(flags=flags))
            self.start_seconds = time.perf_counter() - started
            self.process = psutil.Process(pid)
            self.push(stack.pop_all())

    def connect(self, pool: str = "default") -> Connection:
        return self.enter_context(closing(Connection(self.url, pool)))

    def status(self) -> Any:
        with closing(Connection(self.url)) as connection:
            return json.loads(connection.call("/status"))

    def metric(self, name: str, **labels: str) -> float:
        with closing(Connection(self.url)) as connection:
            text = connection.call("/metrics").decode()
        families = text_string_to_metric_families(text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


@contextmanager
def empty_routes() -> Iterator[Connection]:
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        module, descriptor = f"{__package__}.empty_routes", listener.fileno()
        with (
            _running([sys.executable, "-P", "-m", module, str(descriptor)], [descriptor]),
            closing(Connection(f"http://127.0.0.1:{listener.getsockname()[1]}")) as connection,
        ):
            yield connection


@contextmanager
def _redis() -> Iterator[tuple[str, psutil.Process]]:
    """With its append-only file on, as docker-compose.yml has it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"redis://127.0.0.1:{port}/0"

    def answers() -> object:
        with suppress(redis.RedisError), redis.Redis.from_url(url) as client:
            return client.ping()
        return False

    with tempfile.TemporaryDirectory(prefix="raise-bench-") as folder:
        options = ["--bind", "127.0.0.1", "--port", str(port), "--dir", folder, "--save", ""]
        with _running(["redis-server", *options, "--appendonly", "yes"]) as process:
            wait_for(answers, "Redis to start")
            yield url, process


@contextmanager
def _running(command: list[str], descriptors: Sequence[int] = ()) -> Iterator[psutil.Process]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, pass_fds=descriptors) as child:
        process = psutil.Process(child.pid)
        try:
            yield process
        finally:
            for each in (*process.children(), process):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
