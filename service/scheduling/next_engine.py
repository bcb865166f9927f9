"""Finds which of the engines that wait in long polls would get a task now."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from service.core.pool import Pool
from service.policies.base import Policy
from service.policies.dispatch_rule import DISPATCHING
from service.scheduling.cycle import run_cycle
from service.scheduling.order import ReadyTask
from service.scheduling.permit.line import LinePermit
from service.scheduling.presence import Presence
from service.scheduling.shortlist import line_in_order
from service.scheduling.transaction import Transaction


class NextEngine(NamedTuple):
    engine: str | None
    # Without an engine: when the passing of time alone could give one a task, if it could.
    look_again_by: float | None = None


def next_engine(
    pool: Pool, policy: Policy, presence: Presence, now: float, engines: Collection[str]
) -> NextEngine:
    """Run a cycle that changes nothing, up to the first task that one of `engines` would get.

    Up to there, each of their own cycles would be the same, unless it has a lookahead.
    """
    permit, policy = (
        LinePermit(pool, now, presence, None),
        policy.for_waiting(DISPATCHING, pool, now),
    )
    found: str | None = None

    def turns() -> Iterator[ReadyTask]:
        nonlocal found
        for ready in line_in_order(pool, policy, permit):
            yield ready
            if ready.task in permit.granted and ready.workflow.engine in engines:
                found = ready.workflow.engine
                return

    deferred = run_cycle(Transaction(pool), policy, turns(), permit).deferred
    if found is not None or not any(each.has_room for each in deferred):
        return NextEngine(found)
    return NextEngine(
        None, min((d.offer_again_by for d in deferred if d.is_reserved), default=None)
    )
