"""The longest that a busy client waits during large work, and the memory that a task takes."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from service.core.errors import UnavailableError
from service.core.reports import Report
from simulator_client.bench.figures import LIMIT_MS, Figure, ms
from simulator_client.bench.harness.connection import Connection, Request
from simulator_client.bench.harness.servers import NOT_LEARNING, Service
from simulator_client.bench.speed.scripts import ASSIGN
from simulator_client.bench.speed.workloads import Workloads, montage

_MEMORY_TARGET_KB = 2.0
_SUBMISSIONS = 3
_SECONDS_BETWEEN_LOOKS = 0.5


def pauses(work: Workloads) -> Iterator[Figure]:
    """Measure in the large pool. Its client never rests, so any pause holds up a request."""
    specs = montage(work.sizes.large_tasks).specs
    submissions = [
        Request.of("/workflows", id=f"large{n}", tasks=specs) for n in range(_SUBMISSIONS)
    ]
    for store in work.stores:
        # One snapshot follows another throughout.
        with Service(store, (*NOT_LEARNING, "--snapshot-every", "64")) as service:
            yield from _on_one_store(work, service, store, submissions)


def _on_one_store(
    work: Workloads, service: Service, store: str, submissions: Sequence[Request]
) -> Iterator[Figure]:
    connection, numbers, counted = service.connect(), count(), [0.0, 0.0]

    def snapshots() -> float:
        if service.metric("raise_snapshots_total", outcome="failed"):
            raise UnavailableError("bench_failed", "a snapshot failed")
        return service.metric("raise_snapshots_total", outcome="taken")

    def slowest(when: str, seconds: list[float], more: str = "") -> Figure:
        before = counted[:]
        counted[:] = service.metric("raise_full_collections_total"), snapshots()
        note = (
            f"of {len(seconds):,} requests; {counted[0] - before[0]:.0f} full collections, "
            f"{counted[1] - before[1]:.0f} snapshots{more}"
        )
        return Figure(
            f"slowest {when}, on {store}", ms(seconds, 100), "ms", None, LIMIT_MS, note=note
        )

    filling, memory = [step.request() for step in work.large.setup], service.memory()
    seconds = [connection.seconds(request) for request in filling]
    grown = (service.memory() - memory) / work.large.unfinished_tasks / 1000
    yield Figure(f"memory for an unfinished task, on {store}", grown, "kB", None, _MEMORY_TARGET_KB)
    yield slowest("while the pool fills", seconds)

    # The second snapshot to end will have begun on the full pool.
    seconds = _ask_until(lambda: snapshots() >= counted[1] + 2, connection, numbers)
    yield slowest("during snapshots of the full pool", seconds)

    other = service.connect()
    with ThreadPoolExecutor(1) as thread:
        submitting = thread.submit(lambda: [other.seconds(request) for request in submissions])
        seconds = _ask_until(submitting.done, connection, numbers)
    when = f"during {len(submissions)} submissions of {work.sizes.large_tasks:,} tasks"
    yield slowest(when, seconds, f"; each took {ms(submitting.result()) / 1000:.1f} s")


def _ask_until(
    is_over: Callable[[], bool], connection: Connection, numbers: Iterator[int]
) -> list[float]:
    """Ask about one new task after another, so that every request is decided and written."""
    seconds: list[float] = []
    while not (seconds and is_over()):
        until = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        while time.monotonic() < until:
            name = f"probe{next(numbers)}"
            ask = Request.of(ASSIGN, task_id=name, task={"workload": 100})
            end = Request.of("/events", events=[Report("task_finished", None, name, name)])
            seconds += map(connection.seconds, (ask, end))
    return seconds
