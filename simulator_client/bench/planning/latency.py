"""The planning-latency suite: how long `/plan` takes, and `/assign` meanwhile."""

import gc
import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count

import numpy as np
from msgspec import structs

from service.core.specs import Input
from service.planning.request import MAX_MACHINES, MAX_TASKS
from simulator_client.bench.figures import Figure, ms
from simulator_client.bench.frame import Cases, Options, new_processes
from simulator_client.bench.harness.connection import Connection, Request
from simulator_client.bench.harness.servers import Service
from simulator_client.files.catalogue import paper_catalogue
from simulator_client.replay.pool_client import plain_fields
from simulator_client.workloads.shapes import generate

# The tasks, the machines of each type, and the requests sent at once. They go to one server.
_REQUESTS = {
    "100 tasks, starting the child": (100, 4, 1),
    "100 tasks": (100, 4, 1),
    "100 tasks, 6 at once": (100, 4, 6),
    "5 tasks": (5, 1, 1),
    "the most tasks and machines": (MAX_TASKS, MAX_MACHINES // 6, 1),
    "too many tasks": (MAX_TASKS + 1, 4, 1),
    "too large a body": (10 * MAX_TASKS, 4, 1),
}


def cases(_: Options) -> Cases:
    return {"plans": _assign_while_planning()}


def _assign_while_planning() -> Iterator[Figure]:
    numbers = count()
    # The plans are sent from another process, so that encoding them delays no `/assign` here.
    with Service("SQLite") as service, new_processes() as sender, ExitStack() as stack:
        gc.disable()  # A pause here would count against the service.
        stack.callback(gc.enable)
        service.connect().post("/machines", machines=[{"id": "m", "speed": 1}])
        for name, sizes in _REQUESTS.items():
            plans, waits = sender.submit(_send_plans, service.url, *sizes), list[float]()
            while not (waits and plans.done()):
                ask = Request.of("/assign", task_id=f"t{next(numbers)}", task={"workload": 1})
                with closing(Connection(service.url)) as connection:
                    waits.append(connection.seconds(ask))
                time.sleep(0.005)
            answers = ", ".join(f"{status} in {took:.2f} s" for status, took in plans.result())
            note = f"slowest {ms(waits, 100):.1f} ms; /plan answered {answers}"
            yield Figure(f"{name}: /assign, median", ms(waits), "ms", note=note)


def _send_plans(url: str, size: int, instances: int, at_once: int) -> list[tuple[int, float]]:
    """Return each answer's status, and the seconds that it took."""
    dag = generate("montage" if size > 8 else "cybershake", size, np.random.default_rng(0))
    tasks = [structs.replace(t, inputs=tuple(Input(4e6, p) for p in t.parents)) for t in dag.specs]
    body = {"tasks": tasks, "machines": [each.as_json() for each in paper_catalogue(instances)]}
    request = Request(
        "/plan", json.dumps(body, default=plain_fields, separators=(",", ":")).encode()
    )

    def send(_: int) -> tuple[int, float]:
        with closing(Connection(url)) as connection:
            started = time.perf_counter()
            return connection.send(request)[0], time.perf_counter() - started

    with ThreadPoolExecutor(at_once) as threads:
        return sorted(threads.map(send, range(at_once)))
