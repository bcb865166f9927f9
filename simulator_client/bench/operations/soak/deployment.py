"""The soak's servers and store, which it kills and starts again, and their sizes and logs."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

from service.core.errors import UnavailableError
from service.runtime import learner_process, snapshot_process
from simulator_client.bench.harness.connection import Connection, Request
from simulator_client.bench.harness.processes import (
    PYTHON_MODULE,
    cpu_seconds,
    peak_bytes,
    wait_for,
)
from simulator_client.bench.harness.redis_servers import SentinelGroup, free_port
from simulator_client.replay.local_service import LISTENING

_CHILDREN = {learner_process.__name__: "learner", snapshot_process.__name__: "snapshots' process"}


class Server:
    """`serve` on a port that it keeps over restarts. Each start adds to one log."""

    def __init__(self, log: Path, flags: Sequence[str]) -> None:
        port = free_port()
        self.log, self.url = log, f"http://127.0.0.1:{port}"
        self._flags = ("--port", str(port), "--log-format", "json", *flags)
        log.write_bytes(b"")
        self.start()

    def start(self) -> None:
        starts = self.log.read_text().count(LISTENING)
        # RAISE_ variables are left out, so that it never writes to a real Redis.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("RAISE_")}
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*PYTHON_MODULE, "raise_cli", "serve", "--end-with-stdin", *self._flags],
                stdin=subprocess.PIPE,
                stderr=log,
                env=environment,
                start_new_session=True,
            )

        def is_listening() -> bool:
            if self.process.poll() is not None:
                raise UnavailableError("no_service", f"a server did not start; see {self.log}")
            return self.log.read_text().count(LISTENING) > starts

        wait_for(is_listening, "a server to start")

    def kill(self) -> None:
        with self.process:
            self.process.kill()

    def children(self) -> Iterator[tuple[str, psutil.Process]]:
        """Yield the learner and the process that takes a snapshot, where they now run."""
        with suppress(psutil.Error):
            for child in psutil.Process(self.process.pid).children():
                with suppress(psutil.Error, IndexError, KeyError):  # It is starting or ending.
                    yield _CHILDREN[child.cmdline()[-1]], child

    def has_a_pool(self) -> bool:
        with suppress(OSError), closing(Connection(self.url)) as connection:
            return b"\nraise_pools 1" in connection.call(Request("/metrics"))
        return False


class Deployment(ExitStack):
    """One server on SQLite, or two on a Redis with a replica and a Sentinel."""

    def __init__(self, store: str, flags: Sequence[str], log_folder: Path) -> None:
        super().__init__()
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="raise-soak-")))
            self.redis = stack.enter_context(SentinelGroup(folder)) if store == "Redis" else None
            flags = (*flags, "--redis-url", self.redis.url) if self.redis else flags
            self._folder, self.servers = folder, list[Server]()
            for number in (1, 2) if self.redis else (1,):
                own = ("--data-dir", str(folder / f"data-{number}"))
                self.servers.append(Server(log_folder / f"server-{number}.log", (*flags, *own)))
                stack.callback(self.servers[-1].kill)
            self.push(stack.pop_all())

    def learners(self) -> list[psutil.Process]:
        children = (child for server in self.servers for child in server.children())
        return [process for name, process in children if name == "learner"]

    def cpu_seconds(self) -> float:
        """Return the CPU time of the servers that now run, without their children."""
        total = 0.0
        for server in self.servers:
            with suppress(psutil.Error):
                total += cpu_seconds(server.process.pid)
        return total

    def sizes(self) -> Iterator[tuple[str, int]]:
        """Yield the peak bytes of each process that now runs, and the store's present size."""
        pids = [("server", server.process.pid) for server in self.servers]
        pids += [(name, child.pid) for server in self.servers for name, child in server.children()]
        if self.redis:
            pids += [("Redis process", each.process.pid) for each in self.redis.servers]
            if used := self.redis.used_memory():
                yield "store", used
        else:
            yield "store", _folder_size(self._folder)
        for name, pid in pids:
            with suppress(psutil.Error, OSError, IndexError):  # It has ended.
                is_linux = sys.platform == "linux"
                yield name, peak_bytes(pid) if is_linux else psutil.Process(pid).memory_info().rss

    def log_lines(self) -> list[str]:
        return [line for server in self.servers for line in server.log.read_text().splitlines()]


def unexpected_errors(log_lines: Iterable[str]) -> list[str]:
    """Return the errors in a server's log that a kill or a failover does not explain."""
    errors = []
    for line in log_lines:
        try:
            record = json.loads(line)
        except ValueError:
            errors += [line] * line.startswith("Traceback")
            continue
        if record["level"] in ("error", "critical") and record.get("event") != "store_down":
            errors.append(record["message"])
    return errors


def _folder_size(folder: Path) -> int:
    size = 0
    # Models come and go meanwhile. `Path.rglob` would raise for a folder that has gone.
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                size += Path(parent, name).stat().st_size
    return size
