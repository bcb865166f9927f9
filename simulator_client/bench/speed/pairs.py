"""What a decision costs, each time beside a baseline that is measured in the same run."""

import time
from collections.abc import Callable, Iterator
from statistics import fmean

from service.core.reports import Report
from service.simulation.in_process import InProcessScheduler
from service.simulation.scenario import Arrival
from simulator_client.bench.figures import LIMIT_MS, Figure, ms
from simulator_client.bench.harness.connection import Request
from simulator_client.bench.harness.processes import cpu_seconds, wait_for
from simulator_client.bench.harness.servers import NOT_LEARNING, Service, empty_routes
from simulator_client.bench.speed.players import Player, take_turns
from simulator_client.bench.speed.scripts import ASSIGN, Script, Step
from simulator_client.bench.speed.workloads import Workloads, montage

_BATCH_ROUNDS = 60
_LEARNER_TURNS = 10
# A Montage has this many tasks for each of its first stage.
_MONTAGE_WIDTH = 5.8


def decision(work: Workloads) -> Iterator[Figure]:
    from simulator_client.bench.speed.plain_networks import PlainNetworks

    script = work.usual(work.sizes.decisions)
    ensemble, networks = work.model.ensemble(), PlainNetworks(work.model)
    scheduler = InProcessScheduler(ensemble)
    ours, plain = Player(script, InProcessScheduler(ensemble)), Player(script, scheduler)
    stride, plain_seconds = work.sizes.decisions // work.sizes.plain_decisions, []
    # The plain modules make a sample of the same decisions.
    while ours.position < ours.length:
        ours.advance(10 * stride)
        for step in range(10 * stride):
            is_sampled, before = step < 10, len(plain.seconds)
            scheduler.policy = networks if is_sampled else ensemble
            plain.advance(1)
            plain_seconds += plain.seconds[before:] if is_sampled else []
    note = f"{script.unfinished_tasks:.0f} unfinished tasks; beside plain PyG"
    mean, beside = 1000 * fmean(ours.seconds), 1000 * fmean(plain_seconds[1:])
    yield Figure("a decision in process, mean", mean, "ms", beside, 40, "less", note)


def http(work: Workloads) -> Iterator[Figure]:
    script = work.usual(work.sizes.decisions)
    for store in work.stores:
        with Service(store, NOT_LEARNING) as service, empty_routes() as connection:
            ours, empty = Player(script, service.connect()), Player(script, connection)
            take_turns([ours, empty])
        note = f"beside an empty route; p99 {ms(ours.seconds, 99):.2f} ms"
        name = f"/assign on {store}, median"
        yield Figure(name, ms(ours.seconds), "ms", ms(empty.seconds), 4, note=note)


def learner(work: Workloads) -> Iterator[Figure]:
    """Let the learner take a whole core, and suspend it during the other server's turns."""
    sizes = work.sizes
    window = sizes.window or work.model.profile.update.window
    script = work.usual(2 * (sizes.decisions + window))
    flags = ("--learner-cpu", "1", "--window", str(window))
    for store in work.stores:
        with Service(store, flags) as busy, Service(store, ("--learner", "off")) as calm:
            on, off = Player(script, busy.connect()), Player(script, calm.connect())
            while len(on.seconds) < 2 * window:
                take_turns([on, off], share=0.01)
            wait_for(lambda: busy.metric("raise_learner_windows_total"), "the first window")
            child = busy.learner()
            assert child
            on.seconds, off.seconds = [], []
            turn = (on.length - on.position) // _LEARNER_TURNS
            worked, seconds = cpu_seconds(child.pid), 0.0
            for _ in range(_LEARNER_TURNS):
                child.resume()
                started = time.perf_counter()
                on.advance(turn)
                seconds += time.perf_counter() - started
                child.suspend()
                off.advance(turn)
            share = (cpu_seconds(child.pid) - worked) / seconds
        note = f"beside --learner off; the learner used {share:.0%} of a core"
        name = f"/assign on {store} while learning, p99"
        yield Figure(name, ms(on.seconds, 99), "ms", ms(off.seconds, 99), 2, note=note)


def batch(work: Workloads) -> Iterator[Figure]:
    dag = montage(round(work.sizes.batch * _MONTAGE_WIDTH) + 6)
    for store in work.stores:
        together, apart = [], []
        with Service(store, NOT_LEARNING) as service:
            pools = service.connect("together"), service.connect("apart")
            for pool in pools:
                pool.call(Step(0.0, work.machines).request())
            for number in range(_BATCH_ROUNDS):
                asks = [
                    {"workflow_id": f"w{number}", "task_id": dag.specs[n].id} for n in dag.roots
                ]
                for pool in pools:
                    pool.call(Step(0.0, Arrival(0.0, f"w{number}", dag)).request())
                together.append(pools[0].seconds(Request.of("/assign/batch", tasks=asks)))
                apart.append(sum(pools[1].seconds(Request.of(ASSIGN, **ask)) for ask in asks))
                for pool in pools:
                    pool.call(Step(0.0, Report("workflow_cancelled", 0.0, f"w{number}")).request())
        count = len(dag.roots)
        name = f"a task in a batch of {count} on {store}, median"
        each = ms(together) / count
        yield Figure(name, each, "ms", ms(apart) / count, 3, "less", "beside single calls")


def large_pool(work: Workloads) -> Iterator[Figure]:
    large, usual = work.large, work.usual(work.sizes.decisions)
    note = (
        f"{large.unfinished_tasks:,.0f} unfinished tasks, {large.queued_tasks:,.0f} queued; "
        f"beside 40 machines and {usual.unfinished_tasks:.0f} tasks"
    )
    for where, player in _places(work):
        big, small = player(large), player(usual)
        take_turns([big, small])
        name = f"{work.sizes.large_machines:,} machines, {where}"
        yield Figure(f"{name}, median", ms(big.seconds), "ms", ms(small.seconds), 3, note=note)
        yield Figure(f"{name}, p99", ms(big.seconds, 99), "ms", target=LIMIT_MS)


def large_workflows(work: Workloads) -> Iterator[Figure]:
    size = f"{work.sizes.long_workflow:,}"
    scripts = {
        f"a task in a workflow of {size}": work.long_workflow,
        f"a task with {size} parents": work.joins(with_inputs=False),
    }
    for where, player in _places(work):
        short, large = player(work.short_workflows), [*map(player, scripts.values())]
        take_turns([short, *large])
        for name, each in zip(scripts, large, strict=True):
            note = f"beside a workflow of 30; slowest {ms(each.seconds, 100):.1f} ms"
            beside = ms(short.seconds)
            yield Figure(f"{name}, {where}, median", ms(each.seconds), "ms", beside, 3, note=note)
    reader = Player(work.joins(with_inputs=True), InProcessScheduler(work.model.ensemble()))
    take_turns([reader])
    yield Figure(f"a task with {size} inputs, in process, median", ms(reader.seconds), "ms")


def _places(work: Workloads) -> Iterator[tuple[str, Callable[[Script], Player]]]:
    policy = work.model.ensemble()
    yield "in process", lambda script: Player(script, InProcessScheduler(policy))
    with Service(work.stores[-1], NOT_LEARNING) as service:
        yield "over HTTP", lambda script: Player(script, service.connect(str(id(script))))
