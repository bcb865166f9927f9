"""How many decisions a second one replica sustains, and how long it takes to start."""

import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from math import ceil
from statistics import median

import numpy as np

from simulator_client.bench.figures import LIMIT_MS, Figure, ms
from simulator_client.bench.harness.connection import Connection, Request
from simulator_client.bench.harness.processes import PYTHON_MODULE, cpu_seconds
from simulator_client.bench.harness.servers import NOT_LEARNING, Service
from simulator_client.bench.speed.players import Player
from simulator_client.bench.speed.scripts import ASSIGN
from simulator_client.bench.speed.workloads import Workloads

# The first trial is at this many times what one client gets, and each next one at this share.
_FIRST_TRIAL, _NEXT_TRIAL, _MOST_TRIALS = 1.3, 0.93, 15
_STARTS = 3

_Client = tuple[Connection, Iterator[Request]]


def rate(work: Workloads) -> Iterator[Figure]:
    """Find the highest rate that holds. Each client has a pool, and sends its events too."""
    for store in work.stores:
        with Service(store, NOT_LEARNING) as service:
            yield from _on_one_store(work, service, store)


def _on_one_store(work: Workloads, service: Service, store: str) -> Iterator[Figure]:
    sizes, pids = work.sizes, {"the server": service.process.pid}
    if service.redis:
        pids["Redis"] = service.redis.process.pid
    alone = Player(work.usual(sizes.decisions // 4), service.connect("alone"))
    started = time.perf_counter()
    alone.advance(alone.length)
    offered = _FIRST_TRIAL * len(alone.seconds) / (time.perf_counter() - started)

    script = work.usual(ceil(_MOST_TRIALS * offered * sizes.trial_seconds / sizes.clients))
    requests, memory = [step.request() for step in script.steps], service.memory()
    requests_a_decision = len(requests) / sum(request.path == ASSIGN for request in requests)
    clients = [(service.connect(f"client{n}"), iter(requests)) for n in range(sizes.clients)]
    for step in script.setup:
        for connection, _ in clients:
            connection.call(step.request())
    grown = (service.memory() - memory) / sizes.clients / 1e6
    yield Figure(f"memory for a new pool of 40 machines, on {store}", grown, "MB")

    for seed in range(_MOST_TRIALS):
        before = {name: cpu_seconds(pid) for name, pid in pids.items()}
        seconds = _trial(clients, offered * requests_a_decision, sizes.trial_seconds, seed)
        if seconds and ms(seconds, 100) < LIMIT_MS:
            break
        offered *= _NEXT_TRIAL
    else:
        yield Figure(f"highest rate on {store}", 0, "/s", note=f"not even {offered:.0f} held")
        return
    used = (
        f"{name} used {(cpu_seconds(pid) - before[name]) / sizes.trial_seconds:.0%} of a core"
        for name, pid in pids.items()
    )
    note = (
        f"{sizes.clients} open-loop clients for {sizes.trial_seconds:g} s; "
        f"p99 {ms(seconds, 99):.0f} ms, slowest {ms(seconds, 100):.0f} ms; {', '.join(used)}"
    )
    yield Figure(f"highest rate on {store}", len(seconds) / sizes.trial_seconds, "/s", note=note)


def _trial(clients: list[_Client], rate: float, duration: float, seed: int) -> list[float]:
    """Return each `/assign`'s wait from when it was due, however late it could be sent.

    A client gives up once it has waited past the limit, which fails the trial.
    """
    start = time.perf_counter() + 0.1

    def send(number: int) -> list[float]:
        (connection, requests), rng = clients[number], np.random.default_rng([seed, number])
        waits: list[float] = []
        due = start
        while (due := due + rng.exponential(len(clients) / rate)) < start + duration:
            request = next(requests, None)
            if request is None:
                break
            time.sleep(max(0.0, due - time.perf_counter()))
            connection.call(request)
            if request.path == ASSIGN:
                waits.append(time.perf_counter() - due)
                if 1000 * waits[-1] > LIMIT_MS:
                    break
        return waits

    with ThreadPoolExecutor(len(clients)) as threads:
        return [wait for waits in threads.map(send, range(len(clients))) for wait in waits]


def start_up(_: Workloads) -> Iterator[Figure]:
    def serve() -> float:
        with Service("SQLite") as service:
            return service.start_seconds

    def command(*arguments: str) -> float:
        started = time.perf_counter()
        line = [*PYTHON_MODULE, "raise_cli", *arguments]
        subprocess.run(line, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - started

    with Service("SQLite") as service:
        yield Figure("memory of an idle server", service.memory() / 1e6, "MB")
    for name, run in (
        ("serve, until it listens", serve),
        ("--help", lambda: command("--help")),
        ("inspect", lambda: command("inspect", "montage:30")),
    ):
        yield Figure(f"start-up of {name}", median(run() for _ in range(_STARTS)), "s")
