"""How many decisions a second one replica sustains, and how long it takes to start."""

import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import NamedTuple

import numpy as np

from simulator_client.bench.speed.figures import LIMIT_MS, Figure, ms
from simulator_client.bench.speed.players import HttpPlayer, take_turns
from simulator_client.bench.speed.scripts import ASSIGN, Script
from simulator_client.bench.speed.servers import Service, cpu_seconds, store_names
from simulator_client.bench.speed.workloads import Workloads

# The first trial is at this many times what one client gets, and each next one at this share.
_FIRST_TRIAL, _NEXT_TRIAL, _MOST_TRIALS = 1.3, 0.9, 20
_STARTS = 3


class _Trial(NamedTuple):
    # From when each /assign was due, however late it could be sent.
    seconds: list[float]
    cores: float
    redis_cores: float


def rate(work: Workloads) -> Iterator[Figure]:
    """Each client has a pool, and sends its events and workflows too. The learner is on."""
    sizes = work.sizes
    script = work.usual(sizes.decisions // 4)
    for store in store_names():
        with Service(store) as service:
            alone = HttpPlayer(script, service.connect("alone"))
            take_turns([alone])
            offered = _FIRST_TRIAL * len(alone.seconds) / sum(alone.seconds + alone.other_seconds)
            each = int(offered * sizes.trial_seconds / sizes.clients) + 1
            its_script, memory = work.usual(2 * each), service.process.memory_info().rss
            for number in range(_MOST_TRIALS):
                trial = _trial(work, service, its_script, offered, number)
                if number == 0:
                    grown = (service.process.memory_info().rss - memory) / sizes.clients / 1e6
                if trial.seconds and ms(trial.seconds, 100) < LIMIT_MS:
                    break
                offered *= _NEXT_TRIAL
            else:
                yield Figure(f"highest rate on {store}", 0, "/s", note="none was sustained")
                continue
        note = (
            f"{sizes.clients} open-loop clients for {sizes.trial_seconds:g} s; p99 "
            f"{ms(trial.seconds, 99):.0f} ms, slowest {ms(trial.seconds, 100):.0f} ms; the server "
            f"used {trial.cores:.0%} of a core"
        )
        note += f", and Redis {trial.redis_cores:.0%}" if service.redis else ""
        sustained = len(trial.seconds) / sizes.trial_seconds
        yield Figure(f"highest rate on {store}", sustained, "/s", note=note)
        yield Figure(f"memory for such a pool, on {store}", grown, "MB")


def _trial(work: Workloads, service: Service, script: Script, offered: float, seed: int) -> _Trial:
    """A client that falls behind the limit gives up, and leaves that wait to fail the trial."""
    clients, duration = work.sizes.clients, work.sizes.trial_seconds
    connections = [service.connect(f"client{number}") for number in range(clients)]
    for connection in connections:
        for step in script.setup:
            connection.call(*step.request())
    requests = [step.request() for step in script.steps]
    gap = clients / offered * sum(request.path == ASSIGN for request in requests) / len(requests)
    times = np.random.default_rng(seed).exponential(gap, (clients, len(requests))).cumsum(axis=1)
    processes = [service.process, service.redis]
    before, start = [*map(cpu_seconds, processes)], time.perf_counter() + 0.1

    def send(client: int) -> list[float]:
        waits: list[float] = []
        for request, due in zip(requests, (start + times[client]).tolist(), strict=True):
            if due > start + duration or (waits and 1000 * waits[-1] > LIMIT_MS):
                break
            time.sleep(max(0.0, due - time.perf_counter()))
            connections[client].call(*request)
            if request.path == ASSIGN:
                waits.append(time.perf_counter() - due)
        return waits

    with ThreadPoolExecutor(clients) as threads:
        seconds = [wait for waits in threads.map(send, range(clients)) for wait in waits]
    cores = [(cpu_seconds(p) - used) / duration for p, used in zip(processes, before, strict=True)]
    for connection in connections:
        connection.call("/pool", method="DELETE")
        connection.close()
    return _Trial(seconds, *cores)


def start_up(_: Workloads) -> Iterator[Figure]:
    def serve() -> float:
        with Service("SQLite") as service:
            return service.start_seconds

    def command(*arguments: str) -> float:
        started = time.perf_counter()
        line = [sys.executable, "-P", "-m", "raise_cli", *arguments]
        subprocess.run(line, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - started

    with Service("SQLite") as service:
        yield Figure("memory of an idle server", service.process.memory_info().rss / 1e6, "MB")
    for name, run in (
        ("serve, until it listens", serve),
        ("--help", lambda: command("--help")),
        ("inspect", lambda: command("inspect", "montage:30")),
    ):
        yield Figure(f"start-up of {name}", median(run() for _ in range(_STARTS)), "s")
