"""Waiting tasks of like needs, kept in the few orders from which a cycle takes its shortlist."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from math import floor, frexp, ldexp
from typing import NamedTuple

from sortedcontainers import SortedList

from service.core.resources import SLOTS
from service.core.specs import Need
from service.core.task import Task
from service.core.workflow import Workflow


class GroupKey(NamedTuple):
    owner: str | None
    engine: str
    # At most what any of the group's tasks needs.
    need: Need


def rounded_down(amount: float) -> float:
    """Keep three significant bits: 1 to 8 stay as they are, and nothing loses over a fifth."""
    fraction, exponent = frexp(amount)
    return ldexp(floor(fraction * 8), exponent - 3)


@lru_cache(maxsize=256)
def rounded_need(need: Need) -> Need:
    """Round a need down, so that tasks whose memory follows their inputs make few groups."""
    resources = tuple([(name, rounded_down(amount)) for name, amount in need.resources])
    return need._replace(slots=int(rounded_down(need.slots)), resources=resources)


class WorkflowRank(NamedTuple):
    """What a group sorts a workflow by. The work is rounded, so that it seldom changes."""

    priority: float
    work_left: float
    arrival: float
    deadline: float | None

    @classmethod
    def of(cls, workflow: Workflow) -> WorkflowRank:
        work = rounded_down(workflow.paths.unplaced_use(SLOTS))
        return cls(workflow.priority, work, workflow.arrival, workflow.deadline)


class Bundle:
    """One workflow's tasks in a group that were offered with one priority, most urgent first."""

    __slots__ = ("priority", "urgencies", "workflow")

    def __init__(self, workflow: Workflow, priority: float) -> None:
        self.workflow = workflow
        self.priority = priority
        self.urgencies: SortedList[tuple[float, int]] = SortedList()

    def __iter__(self) -> Iterator[Task]:
        return (self.workflow.tasks[position] for _, position in self.urgencies)


# Both priorities negated, the value that is sorted by, the arrival, and the workflow's id.
_BundleRow = tuple[float, float, float, float, str, Bundle]
# The value that is sorted by, the workflow's id, and the task's position.
_TaskRow = tuple[float, str, int, Bundle]


class Place(NamedTuple):
    """Where a task is among the groups, and the values that it was sorted by."""

    group: Group
    bundle: Bundle
    workload: float
    urgency: tuple[float, int]
    offered_at: float

    def row(self, value: float) -> _TaskRow:
        return value, self.bundle.workflow.id, self.urgency[1], self.bundle


class Group:
    """The waiting tasks of one owner and engine whose needs round to the same."""

    def __init__(self, key: GroupKey) -> None:
        self.key = key
        self._by_work_left: SortedList[_BundleRow] = SortedList()
        self._by_arrival: SortedList[_BundleRow] = SortedList()
        self._by_deadline: SortedList[_BundleRow] = SortedList()
        self._by_workload: SortedList[_TaskRow] = SortedList()
        self._by_offer: SortedList[_TaskRow] = SortedList()

    def __len__(self) -> int:
        return len(self._by_workload)

    def seniority(self) -> tuple[float, float, _TaskRow]:
        """Return a sort key: its highest priorities, and then its longest wait."""
        workflows_priority, offers_priority, *_ = self._by_arrival[0]
        return workflows_priority, offers_priority, self._by_offer[0]

    def smallest(self) -> Iterator[Bundle]:
        """Yield the bundles by priority, and then the workflow with the least work left first."""
        return (row[-1] for row in self._by_work_left)

    def oldest(self) -> Iterator[Bundle]:
        return (row[-1] for row in self._by_arrival)

    def soonest_due(self, now: float) -> Iterator[Bundle]:
        """Yield bundles from the highest priority's first deadline that has not passed."""
        rows = self._by_deadline
        first = rows.bisect_left((*rows[0][:2], now)) if rows else 0  # type: ignore[arg-type]
        return (row[-1] for row in rows.islice(first))

    def shortest(self) -> Iterator[tuple[Bundle, Task]]:
        for _, _, position, bundle in self._by_workload:
            yield bundle, bundle.workflow.tasks[position]

    def longest_waiting(self) -> tuple[Bundle, Task]:
        _, _, position, bundle = self._by_offer[0]
        return bundle, bundle.workflow.tasks[position]

    def add_bundle(self, bundle: Bundle, rank: WorkflowRank) -> None:
        for rows, row in self._rows(bundle, rank):
            rows.add(row)

    def remove_bundle(self, bundle: Bundle, rank: WorkflowRank) -> None:
        for rows, row in self._rows(bundle, rank):
            rows.remove(row)

    def add_task(self, place: Place) -> None:
        place.bundle.urgencies.add(place.urgency)
        self._by_workload.add(place.row(place.workload))
        self._by_offer.add(place.row(place.offered_at))

    def remove_task(self, place: Place) -> None:
        place.bundle.urgencies.remove(place.urgency)
        self._by_workload.remove(place.row(place.workload))
        self._by_offer.remove(place.row(place.offered_at))

    def _rows(
        self, bundle: Bundle, rank: WorkflowRank
    ) -> Iterator[tuple[SortedList[_BundleRow], _BundleRow]]:
        first = -rank.priority, -bundle.priority
        last = rank.arrival, bundle.workflow.id, bundle
        yield self._by_work_left, (*first, rank.work_left, *last)
        yield self._by_arrival, (*first, rank.arrival, *last)
        if rank.deadline is not None:
            yield self._by_deadline, (*first, rank.deadline, *last)
