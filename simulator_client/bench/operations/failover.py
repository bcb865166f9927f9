"""From Redis's failover to the next write, and what is lost: `python -m simulator_client.bench.operations.failover`.

One client asks `/assign` all along. It starts its own Redis servers and Sentinel.
"""

import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from raise_cli.output import print_table
from raise_client import Client, UnavailableError
from simulator_client.bench.harness.redis_servers import OneAddress, Sentinel, primary_and_replica
from simulator_client.bench.harness.servers import wait_for
from simulator_client.replay.local_service import temporary_service

RUNS = 5
_SECONDS_BETWEEN_ASKS = 0.005

# The service's Redis URL, and a function that fails over and returns once there is a new primary.
Setup = tuple[str, Callable[[], None]]


@contextmanager
def behind_one_address(folder: Path) -> Iterator[Setup]:
    with primary_and_replica(folder) as (first, second), OneAddress(first) as proxy:

        def fail_over() -> None:
            first.call("FAILOVER")
            wait_for(second.is_primary, "the failover")
            proxy.target = second

        yield proxy.url, fail_over


@contextmanager
def with_a_sentinel(folder: Path, is_killed: bool) -> Iterator[Setup]:
    with (
        primary_and_replica(folder, password="a") as (first, second),
        Sentinel(first, "a", "b") as sentinel,
    ):

        def fail_over() -> None:
            (first.kill if is_killed else sentinel.order_a_failover)()
            wait_for(second.is_primary, "the failover")

        yield f"redis+sentinel://:a@127.0.0.1:{sentinel.port}/main?sentinel_password=b", fail_over


def measure(setup: Callable[[Path], AbstractContextManager[Setup]]) -> tuple[float, int]:
    """The seconds from the new primary to the first write that it keeps, and the answers lost."""
    answered: list[float] = []
    stop = threading.Event()

    def ask_on(client: Client) -> None:
        while not stop.wait(_SECONDS_BETWEEN_ASKS):
            try:
                client.assign(None, str(len(answered)), task={})
            except UnavailableError:
                continue
            answered.append(time.monotonic())

    with (
        tempfile.TemporaryDirectory() as folder,
        setup(Path(folder)) as (redis_url, fail_over),
        temporary_service(flags=("--redis-url", redis_url, "--learner", "off")) as (url, _, _),
        Client(url, retries=0) as client,
        ThreadPoolExecutor(1) as thread,
    ):
        client.declare_machines([{"id": "m"}])
        asking = thread.submit(ask_on, client)
        try:
            wait_for(lambda: len(answered) > 200, "some answers")
            fail_over()
            promoted, count = time.monotonic(), len(answered)
            time.sleep(6)
            wait_for(lambda: len(answered) > count + 200, "answers from the new primary")
        finally:
            stop.set()
        asking.result()
        lost = len(answered) - client.status()["assignments"]
        # Answers that the old primary gave after the promotion are among the lost.
        return [at for at in answered if at > promoted][max(lost, 0)] - promoted, lost


if __name__ == "__main__":
    rows = []
    setups: dict[str, Callable[[Path], AbstractContextManager[Setup]]] = {
        "FAILOVER behind one address": behind_one_address,
        "Sentinel, primary killed": partial(with_a_sentinel, is_killed=True),
        "SENTINEL FAILOVER": partial(with_a_sentinel, is_killed=False),
    }
    for name, setup in setups.items():
        seconds, lost = zip(*(measure(setup) for _ in range(RUNS)), strict=True)
        rows.append((name, f"{min(seconds):.2f} to {max(seconds):.2f}", " ".join(map(str, lost))))
    print_table(("failover", "seconds to the next write", "answers lost in each run"), rows)
