"""Real Redis servers on loopback: alone, with a replica, behind one address or with a Sentinel."""

import select
import shutil
import socket
import socketserver
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import redis

from service.core.errors import UnavailableError
from simulator_client.bench.harness.processes import kill_children, wait_for


def require_redis() -> None:
    if not shutil.which("redis-server"):
        raise UnavailableError("missing_program", "this suite needs redis-server on PATH")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class RedisServer:
    """A `redis-server`, by default with its append-only file on, as in docker-compose.yml."""

    def __init__(
        self, folder: Path, *flags: object, appendonly: str = "yes", password: str | None = None
    ) -> None:
        folder.mkdir(exist_ok=True)
        self.folder, self.port = folder, free_port()
        self._flags = [*map(str, flags), "--appendonly", appendonly]
        self._flags += ["--requirepass", password, "--masterauth", password] if password else []
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}/0"
        self.start()

    def start(self, *flags: str) -> None:
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--dir", str(self.folder)]
        self.process = subprocess.Popen(
            ["redis-server", *options, *self._flags, *flags, "--save", ""],
            stdout=subprocess.DEVNULL,
            # It keeps ignoring SIGXFSZ, so that a limit on file size acts as a full disk.
            restore_signals=False,
        )
        wait_for(self._answers, "Redis to start")

    def call(self, *command: object) -> Any:
        client: Any = redis.Redis.from_url(self.url)
        with client:
            return client.execute_command(*command)

    def is_primary(self) -> bool:
        with suppress(redis.ConnectionError):  # A Sentinel closes connections as it promotes.
            return bool(self.call("ROLE")[0] == b"master")
        return False

    def wait_until_copied(self) -> None:
        """Wait until a replica has all that this server has."""

        def is_copied() -> object:
            with suppress(redis.ResponseError):  # It may refuse writes until it has a replica.
                return client.set("copied", 1) and client.wait(1, 500)
            return False

        with redis.Redis.from_url(self.url) as client:
            wait_for(is_copied, "the replica")

    def kill(self) -> None:
        if self.process.poll() is None:
            kill_children(self.process.pid)  # One may be rewriting the append-only file.
        self.process.kill()
        self.process.wait()

    def _answers(self) -> object:
        with suppress(redis.RedisError):
            return self.call("PING")
        return False


@contextmanager
def temporary_redis() -> Iterator[RedisServer]:
    with tempfile.TemporaryDirectory(prefix="raise-bench-") as folder:
        server = RedisServer(Path(folder))
        try:
            yield server
        finally:
            server.kill()


@contextmanager
def primary_and_replica(
    folder: Path, *flags: object, password: str | None = None
) -> Iterator[tuple[RedisServer, RedisServer]]:
    flags += ("--repl-diskless-sync-delay", 0)
    with ExitStack() as stack:
        primary = RedisServer(folder / "first", *flags, password=password)
        stack.callback(primary.kill)
        follow = ("--replicaof", "127.0.0.1", primary.port)
        replica = RedisServer(folder / "second", *flags, *follow, password=password)
        stack.callback(replica.kill)
        primary.wait_until_copied()
        yield primary, replica


class OneAddress(socketserver.ThreadingTCPServer):
    """A proxy that acts as a DNS name does: open connections stay when `target` changes."""

    daemon_threads = True

    def __init__(self, target: RedisServer) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.target = target
        self.url = f"redis://127.0.0.1:{self.server_address[1]}/0"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def finish_request(self, request: Any, client_address: Any) -> None:
        address = ("127.0.0.1", self.target.port)
        with suppress(OSError), socket.create_connection(address) as upstream:
            other = {request: upstream, upstream: request}
            while True:
                for source in select.select(other, [], [])[0]:
                    if not (data := source.recv(2**16)):
                        return
                    other[source].sendall(data)

    def server_close(self) -> None:
        self.shutdown()
        super().server_close()


class Sentinel(ExitStack):
    """A Sentinel that calls the primary `main`, and takes it for dead after 3 s."""

    def __init__(
        self, primary: RedisServer, password: str, own_password: str, failover_seconds: int = 5
    ) -> None:
        super().__init__()
        self.port = free_port()
        settings = primary.folder / f"sentinel-{self.port}.conf"
        settings.write_text(
            f"bind 127.0.0.1\nport {self.port}\ndir {primary.folder}\nrequirepass {own_password}\n"
            f"sentinel monitor main 127.0.0.1 {primary.port} 1\n"
            f"sentinel auth-pass main {password}\n"
            "sentinel down-after-milliseconds main 3000\n"
            f"sentinel failover-timeout main {1000 * failover_seconds}\n"
        )
        command = ["redis-server", str(settings), "--sentinel"]
        with ExitStack() as stack:
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
            stack.callback(process.kill)
            client = redis.Redis("127.0.0.1", self.port, password=own_password, protocol=2)
            self._client: Any = stack.enter_context(client)
            can_log_in = f":{password}@" in primary.url
            wait_for(lambda: self._is_ready(can_log_in), "the Sentinel")
            self.push(stack.pop_all())

    def order_a_failover(self) -> None:
        def agrees() -> object:
            with suppress(redis.ResponseError):
                return self._client.execute_command("SENTINEL", "FAILOVER", "main")
            return False

        wait_for(agrees, "the Sentinel to agree")

    def _is_ready(self, needs_replica: bool) -> bool:
        with suppress(redis.ConnectionError):
            replicas = self._client.sentinel_slaves("main")
            return not needs_replica or any(r.get("master-link-status") == "ok" for r in replicas)
        return False


class SentinelGroup(ExitStack):
    """A primary, its replica and a Sentinel, which can fail over again and again."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        with ExitStack() as stack:
            # The primary comes first.
            self.servers = stack.enter_context(primary_and_replica(folder, password="a"))
            sentinel = stack.enter_context(Sentinel(self.servers[0], "a", "b"))
            self.url = f"redis+sentinel://:a@127.0.0.1:{sentinel.port}/main?sentinel_password=b"
            self.push(stack.pop_all())

    def used_memory(self) -> int | None:
        with suppress(redis.RedisError):
            return int(self.servers[0].call("INFO", "memory")["used_memory"])
        return None

    def fail_over(self) -> None:
        """Kill the primary, wait for the Sentinel to promote the replica, and start a new replica.

        The primary first stops taking writes until the replica has them all. What an asynchronous
        replica lacks at a kill is lost by design.
        """
        wait_for(self._find_primary, "one primary")
        primary, replica = self.servers
        primary.wait_until_copied()
        primary.call("CLIENT", "PAUSE", 600_000, "WRITE")
        written = primary.call("ROLE")[1]
        wait_for(lambda: replica.call("ROLE")[-1] >= written, "the replica to catch up")
        primary.kill()
        wait_for(replica.is_primary, "the failover")
        self.servers = (replica, primary)
        primary.start("--replicaof", "127.0.0.1", str(replica.port))

    def _find_primary(self) -> bool:
        """Put the primary first, since a Sentinel also fails over from one that was only slow."""
        first, second = self.servers
        if second.is_primary() and not first.is_primary():
            self.servers = (second, first)
        return self.servers[0].is_primary() and not self.servers[1].is_primary()
