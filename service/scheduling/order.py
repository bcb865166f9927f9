"""The cycle's first step: which task chooses its machine next.

Owners' shares come first, then priority, then deadlines at risk and aging, and then the policy.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from service.core.pool import Pool
from service.core.task import Task
from service.core.workflow import Workflow
from service.policies.base import Policy
from service.scheduling.permit.base import Permit
from service.scheduling.shares import by_share

SortKey = tuple[float, float, float, float, float]


class ReadyTask(NamedTuple):
    workflow: Workflow
    task: Task
    # The one that it was offered with. It counts after its workflow's.
    priority: float = 0.0


class OwnersOrder:
    """The order of one owner's tasks in one cycle."""

    def __init__(self, pool: Pool, policy: Policy, permit: Permit) -> None:
        self._pool = pool
        self._policy = policy
        self._now = permit.now
        self._precedence = permit.precedence

    def sort_key(self, ready: ReadyTask) -> SortKey:
        workflow, task, priority = ready
        by_policy = self._policy.sort_key(self._pool, workflow, task, self._now)
        turn = self._precedence.applied_to(workflow, task, by_policy)
        return -workflow.priority, -priority, *turn, workflow.arrival


def in_order(
    ready: list[ReadyTask], pool: Pool, policy: Policy, permit: Permit
) -> Iterable[ReadyTask]:
    """Order the tasks of a request. Those that a batch may defer no longer go before all others."""
    if len(ready) < 2:
        return ready
    overdue: list[ReadyTask] = []
    by_owner: defaultdict[str | None, list[ReadyTask]] = defaultdict(list)
    for each in sorted(ready, key=OwnersOrder(pool, policy, permit).sort_key):
        is_overdue = permit.defers and not permit.may_wait(each.task)
        (overdue if is_overdue else by_owner[each.workflow.owner]).append(each)

    def turns() -> Iterator[ReadyTask]:
        yield from overdue
        queues = {owner: iter(tasks) for owner, tasks in by_owner.items()}
        yield from by_share(pool, queues, permit.granted, permit.now)

    return turns()
