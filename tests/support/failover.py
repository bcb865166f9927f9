"""Redis primaries with replicas, behind one address or watched by Sentinels."""

import select
import socket
import socketserver
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress

import redis

from support.processes import RedisServer, free_port, wait_for


@contextmanager
def primary_and_replica(folder, password=None):
    with ExitStack() as stack:
        quick = ("--repl-diskless-sync-delay", 0)
        primary = RedisServer(folder / "first", *quick, password=password)
        stack.callback(primary.kill)
        follow = ("--replicaof", "127.0.0.1", primary.port)
        replica = RedisServer(folder / "second", *quick, *follow, password=password)
        stack.callback(replica.kill)
        wait_until_copied(primary)
        yield primary, replica


def wait_until_copied(primary):
    with redis.Redis.from_url(primary.url) as client:
        wait_for(lambda: client.set("copied", 1) and client.wait(1, 500), "the replica")


def is_primary(server):
    return server.call("ROLE")[0] == b"master"


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        address = ("127.0.0.1", self.server.target.port)
        with suppress(OSError), socket.create_connection(address) as upstream:
            other = {self.request: upstream, upstream: self.request}
            while True:
                for source in select.select(other, [], [])[0]:
                    if not (data := source.recv(2**16)):
                        return
                    other[source].sendall(data)


@contextmanager
def one_address(target):
    """As with a DNS name: after `target` changes, open connections stay where they are."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Relay) as proxy:
        proxy.daemon_threads, proxy.target = True, target
        proxy.url = f"redis://127.0.0.1:{proxy.server_address[1]}/0"
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


@contextmanager
def sentinel_of(primary, password, sentinel_password):
    """A client of the Sentinel, and its port. It calls the primary `main`."""
    port, settings = free_port(), primary.folder / "sentinel.conf"
    settings.write_text(
        f"bind 127.0.0.1\nport {port}\ndir {primary.folder}\nrequirepass {sentinel_password}\n"
        f"sentinel monitor main 127.0.0.1 {primary.port} 1\nsentinel auth-pass main {password}\n"
        "sentinel down-after-milliseconds main 3000\nsentinel failover-timeout main 5000\n"
    )

    def knows_the_replica():
        with suppress(redis.ConnectionError):
            return any(r.get("master-link-status") == "ok" for r in client.sentinel_slaves("main"))

    command = ["redis-server", settings, "--sentinel"]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL) as process,
        redis.Redis("127.0.0.1", port, password=sentinel_password) as client,
    ):
        try:
            wait_for(knows_the_replica, "the Sentinel")
            yield client, port
        finally:
            process.kill()
