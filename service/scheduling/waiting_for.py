"""Why a task has not started."""

from collections.abc import Iterable
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np

from service.core.machines import Machine
from service.core.placement import PlacementContext
from service.core.pool import Pool
from service.core.resources import SLOTS, in_words
from service.core.specs import Need
from service.core.task import Task
from service.core.workflow import Workflow
from service.policies.base import Policy
from service.scheduling.filters import (
    NoMachineFitsError,
    apply_filters,
    first_suitable,
    suitable_machines,
)
from service.scheduling.permit.base import Deferred
from service.scheduling.presence import Presence
from service.scheduling.requests.dispatching import dry_run
from service.scheduling.shares import share_key

WaitingReason = Literal[
    "parent", "engine", "unplaceable", "owner", "resource", "reservation", "machine"
]
# A silent engine's tasks are looked for on this many machines.
_MACHINES_SEARCHED = 100


class WaitingFor(NamedTuple):
    reason: WaitingReason
    detail: str


class Explainer:
    """Explains the tasks of a pool as it is at one moment. It changes nothing."""

    def __init__(
        self, pool: Pool, policy: Policy, presence: Presence, now: float, reader: str | None = None
    ) -> None:
        """`reader` is an owner that must not learn the ids of other owners' work."""
        self._reader = reader
        self._pool = pool
        self._policy = policy
        self._presence = presence
        self._now = now
        self._shortages: dict[Need, str | None] = {}

    def waiting_for(self, workflow: Workflow, task: Task) -> WaitingFor | None:
        """Return None if the task has started or ended, or its workflow has."""
        if task.outcome or workflow.ended or self._pool.fleet.is_running(task):
            return None
        if task.machine_id:
            return WaitingFor("machine", f"it is queued on machine {task.machine_id!r}")
        is_offered = task.offer is not None or task.defer_deadline is not None
        if task.unfinished_parents and not is_offered:
            parent = next(each for each in workflow.parents_of(task) if not each.done)
            more = f", and {task.unfinished_parents - 1} more" * (task.unfinished_parents > 1)
            return WaitingFor("parent", f"its parent {parent.id!r} has not finished{more}")
        if refusal := self.refusal(workflow, task):
            return WaitingFor("unplaceable", refusal.detail)
        if not is_offered:
            return WaitingFor("engine", "it is ready, and its engine has not asked for a machine")
        engine = workflow.engine
        if task.offer and engine is not None and self._presence.is_silent(engine, self._now):
            return WaitingFor("engine", f"its engine {engine!r} is silent, and has lost its turn")
        return self._in_line(workflow, task)

    def refusal(self, workflow: Workflow, task: Task) -> NoMachineFitsError | None:
        """Say why no machine could have the task, if none could."""
        table = self._pool.forecast.table(self._now)
        if table.available_until is None and suitable_machines(table, task.spec.need).any():
            return None
        try:
            apply_filters(PlacementContext(self._pool, workflow, task, self._now))
        except NoMachineFitsError as refusal:
            return refusal
        return None

    def _in_line(self, workflow: Workflow, task: Task) -> WaitingFor:
        if (need := task.spec.need) not in self._shortages:
            self._shortages[need] = self._shortage(need)
        if shortage := self._shortages[need]:
            first = next(iter(self._owners_in_turn), workflow.owner)
            if task.offer and first != workflow.owner:
                name = "the workflows without an owner" if first is None else f"owner {first!r}"
                return WaitingFor("owner", f"{shortage}; by shares, {name} must go first")
            return WaitingFor("resource", shortage)
        if task.offer is None:
            return WaitingFor("engine", "it was deferred, and its engine must offer it again")
        deferred, granted = self._turns
        if task in granted:
            machine_id = deferred[task].option.machine.id
            return WaitingFor("engine", f"it gets machine {machine_id!r} at its engine's next call")
        if blocker := self._reservation_in_the_way(task):
            holder, machine_id = blocker.task, blocker.option.machine.id
            name = f"task {holder.id!r} of workflow {holder.workflow_id!r}"
            name = name if self._may_name(holder) else "another owner's task"
            detail = f"the free room on machine {machine_id!r} is reserved for {name}"
            return WaitingFor("reservation", detail)
        if (own := deferred.get(task)) and own.is_reserved:
            machine_id = own.option.machine.id
            if task.failed_on and machine_id not in task.failed_on:
                detail = f"it has failed on {task.failed_on[-1]!r}, and waits for {machine_id!r}"
                return WaitingFor("machine", detail)
            return WaitingFor("machine", f"machine {machine_id!r} suits it better than a free one")
        return WaitingFor("reservation", "tasks ahead of it in the line take the free room")

    def _shortage(self, need: Need) -> str | None:
        """Say what the machine that comes closest lacks, or return None if one has room."""
        table = self._pool.forecast.room(self._now)
        lacks = {(SLOTS, float(need.slots)): table.free_slots < need.slots}
        lacks |= {each: table.short_of((each,), table.free_resources) for each in need.resources}
        rows = np.flatnonzero(suitable_machines(table, need))
        counts = np.sum([mask[rows] for mask in lacks.values()], axis=0)
        closest = rows[counts.argsort(kind="stable")]
        row = int(closest[0])
        lacking = " and ".join(in_words(*each) for each, mask in lacks.items() if mask[row])
        if not lacking:
            return None
        silent = self._silent_on(table.machines[each] for each in closest[:_MACHINES_SEARCHED])
        return f"it needs {lacking} to come free, as on {table.machines[row].id!r}{silent}"

    def _silent_on(self, machines: Iterable[Machine]) -> str:
        """Name a workflow on these machines whose engine is silent, and may never free its room."""
        for task in (task for machine in machines for task in machine.running):
            workflow = self._pool.find(task.workflow_id)
            engine = workflow.engine if workflow else None
            if engine is not None and self._presence.is_silent(engine, self._now):
                if not self._may_name(task):
                    return f"; another owner's silent engine holds room on {task.machine_id!r}"
                return (
                    f"; workflow {task.workflow_id!r} holds room on {task.machine_id!r}, and its "
                    f"engine {engine!r} is silent; if its tasks no longer run, cancel it with "
                    "`raise-scheduler cancel --stopped`"
                )
        return ""

    def _may_name(self, task: Task) -> bool:
        return self._reader in (None, self._pool.running[task.workflow_id].owner)

    def _reservation_in_the_way(self, task: Task) -> Deferred | None:
        """Return the first reservation ahead of the task on a machine that has room for it."""
        table, need = self._pool.forecast.room(self._now), task.spec.need
        has_room = table.has_room(need) & suitable_machines(table, need)
        for each in self._turns[0].values():
            if each.task is task:
                break
            if each.is_reserved and has_room[table.rows[each.option.machine.id]]:
                return each
        return None

    @cached_property
    def _turns(self) -> tuple[dict[Task, Deferred], set[Task]]:
        """What a cycle would do now: the tasks that it looks at, and those that it would place."""
        step, permit = dry_run(self._pool, self._policy, self._presence, self._now)
        return {each.task: each for each in step.deferred}, permit.granted

    @cached_property
    def _owners_in_turn(self) -> list[str | None]:
        """The owners that have a task waiting, the next to go first."""
        pool, now = self._pool, self._now
        groups = pool.line.groups(partial(first_suitable, pool.forecast.table(now)))
        names = {g.key.owner for g in groups if self._presence.is_live(g.key.engine, now)}
        return sorted(names, key=lambda n: share_key(pool, n, pool.owners.by_name[n], now))
