"""The order of a cycle over the waiting line, which looks at a bounded part of it.

Each group offers the workflows that are likeliest to go first, and those are sorted exactly. More
are taken in as they run out of tasks. A group drops out once a few of its tasks could neither start
nor reserve, and the cycle ends when no group that is left fits in the free room.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from heapq import heappop, heappush, merge
from itertools import islice
from operator import itemgetter

from service.core.line.groups import Bundle, Group
from service.core.pool import Pool
from service.core.task import Task
from service.policies.base import Policy
from service.scheduling.filters import first_suitable
from service.scheduling.order import OwnersOrder, ReadyTask, SortKey
from service.scheduling.permit.line import LinePermit
from service.scheduling.shares import by_share

# How many of a group's workflows are on the shortlist at once, from each of its three orders.
SMALLEST, OLDEST, SOONEST_DUE = 8, 2, 4
_GROUPS_AT_ONCE = 64

# The workflow's id and the task's position settle ties, so that a restart changes no order.
_Turn = tuple[tuple[SortKey, str, int], ReadyTask]


def line_in_order(pool: Pool, policy: Policy, permit: LinePermit) -> Iterator[ReadyTask]:
    """Yield waiting tasks in turn. The caller applies each decision before it takes the next."""
    table = pool.forecast.table(permit.now)
    groups = pool.line.groups(partial(first_suitable, table))
    groups = [group for group in groups if permit.has_turn(group.key.engine)]
    shortlist = _Shortlist(OwnersOrder(pool, policy, permit), permit, groups)
    if not shortlist.can_go_on():
        return
    by_owner: defaultdict[str | None, list[Group]] = defaultdict(list)
    for group in groups:
        by_owner[group.key.owner].append(group)
    queues = {owner: shortlist.merged(its_groups) for owner, its_groups in by_owner.items()}
    for ready in by_share(pool, queues, permit.granted, permit.now):
        if not shortlist.can_go_on():
            return
        yield ready


class _Shortlist:
    def __init__(self, order: OwnersOrder, permit: LinePermit, groups: list[Group]) -> None:
        self._order = order
        self._permit = permit
        # Room only shrinks during a cycle, so a group that has none is never asked about again.
        self._may_have_room = list(groups)
        self._misses = 0
        self._ended: set[Group] = set()
        self._last_checked: tuple[Group, int] | None = None

    def can_go_on(self) -> bool:
        """Say whether some task that is yet to have its turn might be placed."""
        groups, permit = self._may_have_room, self._permit
        while groups and not permit.is_exhausted:
            group = groups[-1]
            if group not in self._ended and (
                self._last_checked == (group, len(permit.granted))
                or permit.has_room_for(group.key.need)
            ):
                self._last_checked = group, len(permit.granted)
                return True
            groups.pop()
        return False

    def merged(self, groups: list[Group]) -> Iterator[ReadyTask]:
        """Yield one owner's tasks. Of very many groups, those with the oldest work come first."""
        if len(groups) > _GROUPS_AT_ONCE:
            groups = sorted(groups, key=Group.seniority)
        for first in range(0, len(groups), _GROUPS_AT_ONCE):
            turns = map(self._turns_of, groups[first : first + _GROUPS_AT_ONCE])
            yield from map(itemgetter(1), merge(*turns, key=itemgetter(0)))

    def _turns_of(self, group: Group) -> Iterator[_Turn]:
        """Yield the group's tasks in order, and then its shortest, which may still backfill."""
        permit, (owner, _, need) = self._permit, group.key
        tried: set[Task] = set()
        misses, depths = 0, permit.depths
        for turn in self._in_order(group):
            if not (permit.may_reserve(owner, need) or permit.has_room_for(need)):
                break
            yield turn
            tried.add(task := turn[1].task)
            if task in permit.granted or task in permit.reserved:
                continue
            misses, self._misses = misses + 1, self._misses + 1
            if misses >= depths.misses_of_a_group and self._misses >= depths.misses_of_a_cycle:
                # Its shortest tasks are taken to be halfway along the rest of it.
                permit.pass_over(task, len(group) - len(tried), share=0.5)
                yield from self._shortest(group, tried)
                break
        self._ended.add(group)

    def _shortest(self, group: Group, tried: set[Task]) -> Iterator[_Turn]:
        for bundle, task in group.shortest():
            if task not in tried:
                yield self._turn(bundle, task)
                if task not in self._permit.granted:
                    return

    def _in_order(self, group: Group) -> Iterator[_Turn]:
        # In an open workflow, newer tasks of its own could hide the longest waiting for ever.
        first = self._turn(*group.longest_waiting())
        others = (turn for turn in self._of_bundles(group) if turn[1].task is not first[1].task)
        return iter(merge([first], others, key=itemgetter(0)))

    def _of_bundles(self, group: Group) -> Iterator[_Turn]:
        orders = group.smallest(), group.oldest(), group.soonest_due(self._permit.now)
        entered: set[Bundle] = set()
        heads: list[tuple[_Turn, Bundle, Iterator[Task]]] = []

        def enter(counts: tuple[int, int, int]) -> None:
            for bundles, count in zip(orders, counts, strict=True):
                for bundle in islice((each for each in bundles if each not in entered), count):
                    entered.add(bundle)
                    tasks = iter(bundle)
                    heappush(heads, (self._turn(bundle, next(tasks)), bundle, tasks))

        enter((SMALLEST, OLDEST, SOONEST_DUE))
        while heads:
            turn, bundle, tasks = heappop(heads)
            yield turn
            if task := next(tasks, None):
                heappush(heads, (self._turn(bundle, task), bundle, tasks))
            else:
                enter((1, 1, 1))

    def _turn(self, bundle: Bundle, task: Task) -> _Turn:
        ready = ReadyTask(bundle.workflow, task, bundle.priority)
        return (self._order.sort_key(ready), task.workflow_id, task.position), ready
