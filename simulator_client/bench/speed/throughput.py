"""The throughput suite: what `/dispatch` costs for one task, at any size, and in batches."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from service.core.dag import Dag
from service.core.specs import TaskSpec
from service.runtime import snapshot_process
from simulator_client.bench.figures import LIMIT_MS, Figure, ms
from simulator_client.bench.frame import Cases, Options, checkout_of
from simulator_client.bench.harness.processes import cpu_seconds, wait_for
from simulator_client.bench.harness.servers import (
    NOT_LEARNING,
    Service,
    available_stores,
    empty_routes,
)
from simulator_client.bench.speed.steady_engine import (
    Cluster,
    QueueingEngine,
    SteadyEngine,
    one_slot_machines,
    shared_machines,
)

CLUSTERS = {"one-slot machines": one_slot_machines, "shared nodes": shared_machines}
_MACHINES, _WAITING = 40, 100
_OVER_AN_EMPTY_ROUTE, _OVER_THE_SMALL_POOL, _OVER_THE_RELEASE, _KB_A_TASK = 6, 3, 2, 2
_CALLS_A_TURN, _BATCHES_A_TURN = 50, 5
_WORKFLOW_SIZES = (1000, 1)

_Build = Callable[[int], Cluster]


class Sizes(NamedTuple):
    large_machines: int = 1000
    large_line: int = 100_000
    # As many turns again come first, and are not counted.
    turns: int = 20
    dask_tasks: int = 10_000


def cases(options: Options, sizes: Sizes | None = None) -> Cases:
    sizes, stores = sizes or Sizes(), available_stores(options.remark)
    found: Cases = {}
    for name, build in CLUSTERS.items():
        found[f"one call, {name}"] = one_call(name, build, stores, sizes)
        found[f"large pool, {name}"] = large_pool(name, build, sizes)
    if options.against:
        found["batches beside the release"] = batches(checkout_of(options), stores, sizes)
    return found | {"batches beside Dask": beside_dask(sizes), "memory": memory(sizes)}


def one_call(name: str, build: _Build, stores: Sequence[str], sizes: Sizes) -> Iterator[Figure]:
    for store in stores:
        with Service(store, NOT_LEARNING) as service, empty_routes() as empty:
            engine = SteadyEngine(service.connect(), build(_MACHINES), _WAITING)
            ours, theirs = list[float](), list[float]()
            for is_counted in _turns(sizes):
                seconds = _single_calls(engine)
                beside = [empty.seconds(engine.last_request) for _ in seconds]
                if is_counted:
                    ours += seconds
                    theirs += beside
        note = f"beside an empty route; p99 {ms(ours, 99):.1f} ms"
        title = f"one /dispatch on {store}, {name}, median"
        yield Figure(title, ms(ours), "ms", ms(theirs), _OVER_AN_EMPTY_ROUTE, note=note)


def large_pool(name: str, build: _Build, sizes: Sizes) -> Iterator[Figure]:
    with Service("SQLite", NOT_LEARNING) as service:
        cluster = build(sizes.large_machines)
        large = SteadyEngine(service.connect("large"), cluster, sizes.large_line)
        _wait_for_snapshots(service)
        small = SteadyEngine(service.connect("small"), build(_MACHINES), _WAITING)
        in_large, in_small = list[float](), list[float]()
        for is_counted in _turns(sizes):
            for engine, seconds in ((large, in_large), (small, in_small)):
                measured = _single_calls(engine)
                seconds += measured if is_counted else []
    title = f"one /dispatch with {sizes.large_line:,} waiting, {sizes.large_machines:,} {name}"
    note = f"beside {_WAITING} waiting on {_MACHINES}"
    yield Figure(
        f"{title}, median", ms(in_large), "ms", ms(in_small), _OVER_THE_SMALL_POOL, note=note
    )
    yield Figure(f"{title}, p99", ms(in_large, 99), "ms", target=LIMIT_MS)


def batches(release: Path, stores: Sequence[str], sizes: Sizes) -> Iterator[Figure]:
    """Compare the time for each task, with its submission, its placement and its completion."""
    cluster = one_slot_machines(_MACHINES)
    for store in stores:
        with Service(store, NOT_LEARNING) as new, Service(store, NOT_LEARNING, release) as old:
            ours, *theirs = _ms_a_task(
                [
                    SteadyEngine(new.connect(), cluster, _WAITING),
                    QueueingEngine(old.connect("single"), cluster, _WAITING, in_batches=False),
                    QueueingEngine(old.connect("batch"), cluster, _WAITING, in_batches=True),
                ],
                sizes,
            )
        for route, beside in zip(("/assign", "/assign/batch"), theirs, strict=True):
            title = f"a task in batches on {store}, beside the release's {route}"
            note = f"{1000 / ours:,.0f} and {1000 / beside:,.0f} tasks a second"
            yield Figure(title, ours, "ms", beside, _OVER_THE_RELEASE, "less", note)


def beside_dask(sizes: Sizes) -> Iterator[Figure]:
    """Compare the processor time of the two schedulers' own processes, for each task."""
    from distributed import Client, SubprocessCluster

    with ExitStack() as stack:
        service = stack.enter_context(Service("SQLite", NOT_LEARNING))
        engine = SteadyEngine(service.connect(), one_slot_machines(_MACHINES), _WAITING)
        cluster = SubprocessCluster(
            "127.0.0.1", dashboard_address="127.0.0.1:0", n_workers=2, threads_per_worker=1
        )
        client = stack.enter_context(Client(stack.enter_context(cluster)))
        ours = theirs = 0.0
        tasks = sizes.dask_tasks // sizes.turns
        for is_counted in _turns(sizes):
            before = cpu_seconds(service.process.pid), client.run_on_scheduler(time.process_time)
            client.gather(client.map(abs, range(tasks), pure=False))
            for _ in range(tasks // _MACHINES):
                engine.report(_MACHINES, with_workflows=True)
            if is_counted:
                ours += cpu_seconds(service.process.pid) - before[0]
                theirs += client.run_on_scheduler(time.process_time) - before[1]
            else:
                engine.finished = 0
    each, beside = ours / engine.finished, theirs / (tasks * sizes.turns)
    note = "beside Dask's scheduler on empty tasks"
    yield Figure(
        "processor time for a task in batches", 1000 * each, "ms", 1000 * beside, note=note
    )


def memory(sizes: Sizes) -> Iterator[Figure]:
    """Measure how much the server's resident memory grows while a long line forms."""
    for size in _WORKFLOW_SIZES:
        dag = Dag(TaskSpec(f"task-{number}", 100.0 + number, "step") for number in range(size))
        cluster = one_slot_machines(_MACHINES)._replace(dags=[dag])
        with Service("SQLite", NOT_LEARNING) as service:
            before = service.memory()
            engine = SteadyEngine(service.connect(), cluster, sizes.large_line)
            each = (service.memory() - before) / engine.waiting / 1000
        title = f"memory for a waiting task, in workflows of {size:,}"
        yield Figure(title, each, "kB", target=_KB_A_TASK)


def _turns(sizes: Sizes) -> list[bool]:
    return [False] * sizes.turns + [True] * sizes.turns


def _single_calls(engine: SteadyEngine) -> list[float]:
    """Report completions, one in each call. Return the times of the calls that started a task."""
    seconds = []
    for _ in range(_CALLS_A_TURN):
        engine.top_up()
        before = engine.seconds
        if engine.report():
            seconds.append(engine.seconds - before)
    return seconds


def _ms_a_task(engines: Sequence[SteadyEngine], sizes: Sizes) -> list[float]:
    """Let the engines take turns. Each call has as many completions as there are machines."""
    for is_counted in _turns(sizes):
        for engine in engines:
            for _ in range(_BATCHES_A_TURN):
                engine.report(_MACHINES, with_workflows=True)
            if not is_counted:
                engine.seconds = engine.finished = 0
    return [1000 * engine.seconds / engine.finished for engine in engines]


def _wait_for_snapshots(service: Service) -> None:
    """Let the snapshots of a pool that has just been filled end, since they take the other core."""

    def is_quiet() -> bool:
        time.sleep(1)  # The server looks twice a second whether one is due.
        return service.child(snapshot_process.__name__) is None

    wait_for(is_quiet, "the snapshots")
