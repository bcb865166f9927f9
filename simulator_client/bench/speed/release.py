"""The release suite: `/assign` on this code beside `/assign` on another checkout's."""

from collections.abc import Iterator
from pathlib import Path

from service.models.loading import Model
from simulator_client.bench.figures import Figure, ms
from simulator_client.bench.frame import Cases, Options, checkout_of
from simulator_client.bench.harness.servers import NOT_LEARNING, Service, available_stores
from simulator_client.bench.speed.players import Player, take_turns
from simulator_client.bench.speed.workloads import Sizes, Workloads

_RATIO_LIMIT = 1.15


def cases(options: Options) -> Cases:
    other = checkout_of(options)
    work = Workloads(Model.load(), Sizes(), available_stores(options.remark))
    return {store: assign(work, store, other) for store in work.stores}


def assign(work: Workloads, store: str, other: Path) -> Iterator[Figure]:
    script = work.usual(work.sizes.decisions)
    with Service(store, NOT_LEARNING) as new, Service(store, NOT_LEARNING, other) as old:
        ours, theirs = Player(script, new.connect()), Player(script, old.connect())
        take_turns([ours, theirs])
    note = f"beside {other}; p99 {ms(ours.seconds, 99):.2f} and {ms(theirs.seconds, 99):.2f} ms"
    name = f"/assign on {store}, median"
    yield Figure(name, ms(ours.seconds), "ms", ms(theirs.seconds), _RATIO_LIMIT, note=note)
