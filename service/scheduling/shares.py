"""Shares: the owner that is furthest below its weighted share goes next."""

from collections.abc import Container, Iterator, Mapping
from heapq import heapify, heappop, heapreplace
from typing import Protocol, TypeVar

from service.core.owners import Owner, dominant_share
from service.core.pool import Pool
from service.core.task import Task


class _HasTask(Protocol):
    @property
    def task(self) -> Task: ...


_Item = TypeVar("_Item", bound=_HasTask)


def share_key(pool: Pool, name: str | None, owner: Owner, now: float) -> tuple[float, float, str]:
    """Return an owner's turn, lowest first: its dominant share of the pool, over its weight.

    Owners that hold nothing tie, as they always do on one slot. Recent work then decides.
    """
    weight, totals = pool.owners.weight(name), pool.forecast.table(now).totals
    recent = owner.recent_work_at(pool.assignment_count)
    return dominant_share(owner.held, totals) / weight, recent / weight, name or ""


def by_share(
    pool: Pool, queues: Mapping[str | None, Iterator[_Item]], granted: Container[Task], now: float
) -> Iterator[_Item]:
    """Interleave the owners' queues. A task counts as held once it is in `granted`."""
    if len(queues) == 1:
        yield from next(iter(queues.values()))
        return
    owners = {name: pool.owners.by_name.get(name, Owner()).copy() for name in queues}
    turns = [(share_key(pool, name, owner, now), name) for name, owner in owners.items()]
    heapify(turns)
    while turns:
        name = turns[0][1]
        if (item := next(queues[name], None)) is None:
            heappop(turns)
            continue
        yield item
        if item.task in granted:
            owners[name].hold(item.task)
            heapreplace(turns, (share_key(pool, name, owners[name], now), name))
