"""How long `/plan` takes, and `/assign` meanwhile: `python -m simulator_client.bench.planning.latency`."""

import gc
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from itertools import count
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from msgspec import structs

from raise_cli.output import print_table
from service.core.specs import Input
from service.planning.request import MAX_MACHINES, MAX_TASKS
from simulator_client.files.catalogue import paper_catalogue
from simulator_client.replay.local_service import temporary_service
from simulator_client.replay.pool_client import plain_fields
from simulator_client.workloads.shapes import generate

# Each case's tasks, machines of each type, and requests sent at once.
CASES = {
    "100 tasks, starting the child": (100, 4, 1),
    "100 tasks": (100, 4, 1),
    "100 tasks, 6 at once": (100, 4, 6),
    "5 tasks": (5, 1, 1),
    "the most tasks and machines": (MAX_TASKS, MAX_MACHINES // 6, 1),
    "too many tasks": (MAX_TASKS + 1, 4, 1),
    "too large a body": (10 * MAX_TASKS, 4, 1),
}


def plan_body(size: int, instances: int) -> dict[str, Any]:
    dag = generate("montage" if size > 8 else "cybershake", size, np.random.default_rng(0))
    tasks = [structs.replace(t, inputs=tuple(Input(4e6, p) for p in t.parents)) for t in dag.specs]
    return {"tasks": tasks, "machines": [each.as_json() for each in paper_catalogue(instances)]}


def timed_post(url: str, body: dict[str, Any]) -> tuple[int, float]:
    data = json.dumps(body, default=plain_fields, separators=(",", ":")).encode()
    address = urlsplit(url)
    with closing(HTTPConnection(address.netloc)) as connection:
        started = time.perf_counter()
        connection.request("POST", address.path, data, {"Content-Type": "application/json"})
        response = connection.getresponse()
        response.read()
        return response.status, time.perf_counter() - started


def send_plans(url: str, size: int, instances: int, at_once: int) -> list[tuple[int, float]]:
    body = plan_body(size, instances)
    with ThreadPoolExecutor(at_once) as threads:
        return sorted(threads.map(timed_post, [f"{url}/plan"] * at_once, [body] * at_once))


def main() -> None:
    gc.disable()  # A pause here would count against the service.
    rows, numbers = [], count()
    # The plans are sent from another process, so that writing them delays no `/assign` here.
    sender = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with temporary_service() as (url, _, _), sender:
        timed_post(f"{url}/machines", {"machines": [{"id": "m", "speed": 1}]})
        for name, case in CASES.items():
            plans, waits = sender.submit(send_plans, url, *case), list[float]()
            while not (waits and plans.done()):
                ask = {"task_id": f"t{next(numbers)}", "task": {"workload": 1}}
                status, seconds = timed_post(f"{url}/assign", ask)
                assert status == 200
                waits.append(1000 * seconds)
                time.sleep(0.005)
            answers = ", ".join(f"{status} in {took:.2f} s" for status, took in plans.result())
            rows.append((name, answers, f"{np.median(waits):.1f}", f"{max(waits):.1f}"))
    print_table(("case", "/plan", "/assign, median (ms)", "slowest (ms)"), rows)


if __name__ == "__main__":
    main()
