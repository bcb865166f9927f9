"""The longest that a busy client waits while something large goes on, and what a task takes up."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from service.core.errors import UnavailableError
from simulator_client.bench.speed.figures import LIMIT_MS, Figure, ms
from simulator_client.bench.speed.players import HttpPlayer
from simulator_client.bench.speed.scripts import Request
from simulator_client.bench.speed.servers import Service, store_names
from simulator_client.bench.speed.workloads import Workloads, montage

_MEMORY_TARGET_KB = 2.0
_SUBMISSIONS = 3
_SECONDS_BETWEEN_LOOKS = 0.5
_FULL_COLLECTIONS = "raise_full_collections_total"


def pauses(work: Workloads) -> Iterator[Figure]:
    """All in the large pool. Its client never rests, so any pause holds one of its requests."""
    for store in store_names():
        # Small enough for one snapshot to follow another.
        with Service(store, ("--learner", "external", "--snapshot-every", "64")) as service:
            yield from _on_one_store(work, service, store)


def _on_one_store(work: Workloads, service: Service, store: str) -> Iterator[Figure]:
    script, memory = work.large, service.process.memory_info().rss
    setup = script._replace(setup=[], steps=script.setup)
    filling = HttpPlayer(setup, service.connect())
    filling.advance(filling.length)
    grown = (service.process.memory_info().rss - memory) / script.unfinished_tasks / 1000
    yield Figure(f"memory for an unfinished task, on {store}", grown, "kB", None, _MEMORY_TARGET_KB)
    note = f"{service.metric(_FULL_COLLECTIONS):.0f} full collections"
    yield _slowest(f"while the pool fills, on {store}", filling, note)

    player = HttpPlayer(script._replace(setup=[]), service.connect())
    # The second one to end began after now.
    enough = service.metric("raise_snapshots_total", outcome="taken") + 2
    _play_until(player, lambda: service.metric("raise_snapshots_total", outcome="taken") >= enough)
    if service.metric("raise_snapshots_total", outcome="failed"):
        raise UnavailableError("bench_failed", "a snapshot failed")
    yield _slowest(f"during its snapshots, on {store}", player)

    requests = [
        Request.of("/workflows", id=f"large{number}", tasks=montage(work.sizes.large_tasks).specs)
        for number in range(_SUBMISSIONS)
    ]
    collections, other = service.metric(_FULL_COLLECTIONS), service.connect()
    with ThreadPoolExecutor(1) as thread:
        submitting = thread.submit(lambda: [other.seconds(request) for request in requests])
        _play_until(player, submitting.done)
    note = (
        f"each took {ms(submitting.result()) / 1000:.1f} s; "
        f"{service.metric(_FULL_COLLECTIONS) - collections:.0f} full collections"
    )
    name = f"during {_SUBMISSIONS} submissions of {work.sizes.large_tasks:,} tasks, on {store}"
    yield _slowest(name, player, note)


def _play_until(player: HttpPlayer, is_over: Callable[[], bool]) -> None:
    """Past its end the script starts again, and gets the answers that it had."""
    player.seconds, player.other_seconds = [], []
    while not (player.seconds and is_over()):
        until = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        while time.monotonic() < until:
            player.position %= player.length
            player.advance(1)


def _slowest(when: str, player: HttpPlayer, note: str = "") -> Figure:
    seconds = player.seconds + player.other_seconds
    notes = "; ".join(filter(None, [f"of {len(seconds):,} requests", note]))
    return Figure(f"slowest {when}", ms(seconds, 100), "ms", target=LIMIT_MS, note=notes)
