"""The servers that suites measure. Each is on loopback, and gone when its block ends."""

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil
from prometheus_client.parser import text_string_to_metric_families

from service.runtime import learner_process
from simulator_client.bench.harness.connection import Connection, Request
from simulator_client.bench.harness.processes import PYTHON_MODULE
from simulator_client.bench.harness.redis_servers import temporary_redis
from simulator_client.files.errors import Remark
from simulator_client.replay.local_service import temporary_service

# Transitions are still written, but nothing learns from them. With a short window their buffer
# is soon full, and drops the oldest as it does in a long run.
NOT_LEARNING = ("--learner", "external", "--window", "64")


def available_stores(remark: Remark) -> list[str]:
    if shutil.which("redis-server"):
        return ["SQLite", "Redis"]
    remark("redis-server is not installed, so only SQLite is measured")
    return ["SQLite"]


class Service(ExitStack):
    """`serve` on a new store. With a `checkout`, it runs that folder's code."""

    def __init__(self, store: str, flags: Sequence[str] = (), checkout: Path | None = None) -> None:
        super().__init__()
        with ExitStack() as stack:
            self.redis = stack.enter_context(temporary_redis()) if store == "Redis" else None
            self.store_flags = ("--redis-url", self.redis.url) if self.redis else ()
            started = time.perf_counter()
            with patch.dict(os.environ, {"PYTHONPATH": str(checkout)} if checkout else {}):
                server = temporary_service(flags=(*flags, *self.store_flags))
                self.url, pid, self.data_dir = stack.enter_context(server)
            self.start_seconds = time.perf_counter() - started
            self.process = psutil.Process(pid)
            self.push(stack.pop_all())

    def connect(self, pool: str | None = "default") -> Connection:
        return self.enter_context(closing(Connection(self.url, pool)))

    def memory(self) -> int:
        """Return the server's resident bytes."""
        return self.process.memory_info().rss

    def learner(self) -> psutil.Process | None:
        return self.child(learner_process.__name__)

    def child(self, module: str) -> psutil.Process | None:
        for child in self.process.children():
            with suppress(psutil.Error):  # A child that is just ending has no command line.
                if module in child.cmdline():
                    return child
        return None

    def metric(self, name: str, **labels: str) -> float:
        with closing(Connection(self.url)) as connection:
            families = text_string_to_metric_families(connection.call(Request("/metrics")).decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


@contextmanager
def empty_routes() -> Iterator[Connection]:
    """Start a server whose routes do nothing, and connect to it."""
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        command = [*PYTHON_MODULE, f"{__package__}.empty_routes", str(listener.fileno())]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as child, ExitStack() as stack:
            stack.callback(child.kill)
            yield stack.enter_context(closing(Connection(url, "default")))
