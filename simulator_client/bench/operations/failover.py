"""The failover suite: from a change of Redis's primary to the next write, and what is lost."""

import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from raise_client import Client, UnavailableError
from simulator_client.bench.figures import Figure
from simulator_client.bench.frame import Cases, Options
from simulator_client.bench.harness.processes import wait_for
from simulator_client.bench.harness.redis_servers import (
    OneAddress,
    Sentinel,
    primary_and_replica,
    require_redis,
)
from simulator_client.replay.local_service import temporary_service

_RUNS, _TARGET_SECONDS = 5, 5
_SECONDS_BETWEEN_ASKS = 0.005

# The service's Redis URL, and a function that fails over and returns once there is a new primary.
Setup = tuple[str, Callable[[], None]]
StartRedis = Callable[[Path], AbstractContextManager[Setup]]


def cases(_: Options) -> Cases:
    require_redis()
    setups: dict[str, StartRedis] = {
        "FAILOVER behind one address": _behind_one_address,
        "Sentinel, primary killed": partial(_with_a_sentinel, is_killed=True),
        "SENTINEL FAILOVER": partial(_with_a_sentinel, is_killed=False),
    }
    return {name: _figures(name, setup) for name, setup in setups.items()}


def _figures(name: str, setup: StartRedis) -> Iterator[Figure]:
    seconds, lost = zip(*(_fail_over_once(setup) for _ in range(_RUNS)), strict=True)
    note = f"the slowest of {_RUNS}; the fastest took {min(seconds):.2f} s"
    yield Figure(f"{name}: next write", max(seconds), "s", target=_TARGET_SECONDS, note=note)
    yield Figure(f"{name}: lost", max(lost), "answers", note=f"in each run: {lost}")


@contextmanager
def _behind_one_address(folder: Path) -> Iterator[Setup]:
    with primary_and_replica(folder) as (first, second), OneAddress(first) as proxy:

        def fail_over() -> None:
            first.call("FAILOVER")
            wait_for(second.is_primary, "the failover")
            proxy.target = second

        yield proxy.url, fail_over


@contextmanager
def _with_a_sentinel(folder: Path, is_killed: bool) -> Iterator[Setup]:
    with (
        primary_and_replica(folder, password="a") as (first, second),
        Sentinel(first, "a", "b") as sentinel,
    ):

        def fail_over() -> None:
            (first.kill if is_killed else sentinel.order_a_failover)()
            wait_for(second.is_primary, "the failover")

        yield f"redis+sentinel://:a@127.0.0.1:{sentinel.port}/main?sentinel_password=b", fail_over


def _fail_over_once(setup: StartRedis) -> tuple[float, int]:
    """Return the seconds from the promotion to the first write that is kept, and answers lost."""
    answered: list[float] = []
    stop = threading.Event()

    def keep_asking(client: Client) -> None:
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
        asking = thread.submit(keep_asking, client)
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
