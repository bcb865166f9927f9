"""A pool's machines, and what is derived from their speeds."""

from collections import Counter
from collections.abc import Iterable
from heapq import heappop, heappush
from math import inf
from operator import attrgetter
from typing import NamedTuple

from service.core.errors import NotFoundError
from service.core.forecast.estimates import Estimates
from service.core.forecast.fleet_table import FleetTable
from service.core.limits import MAX_MACHINES
from service.core.machines import Machine, MachineState
from service.core.specs import MachineSpec
from service.core.task import Task, TaskKey

# Bounds the candidates that a policy scores when every machine has its own speed.
MAX_SPEED_BANDS = 8
# A machine that has failed this many different tasks in a row gets work only as a trial.
FAILURES_TO_AVOID = 3
# A lost machine is remembered, for late reports and for its speed if it comes back.
_LOST_MACHINES_KEPT = 1000
# Machines lost earlier leave a small record, so that a request which lost a whole pool can repeat.
_FORMER_MACHINES_KEPT = MAX_MACHINES
# Most of the ends on the heap are of plans that have been replaced, so it is made anew at times.
_ENDS_A_MACHINE = 16


class FormerMachine(NamedTuple):
    """What is left of a lost machine once the fleet has dropped it."""

    cleared_at: float
    displaced: list[TaskKey]


class Fleet:
    def __init__(self, estimates: Estimates) -> None:
        self._estimates = estimates
        self.machines_declared = 0
        self.by_id: dict[str, Machine] = {}
        # Oldest first. None of them is in `by_id`.
        self.former: dict[str, FormerMachine] = {}
        self.failing: set[Machine] = set()
        # These keep their last values when no machine is left.
        self.fastest = self._capacity = 1.0
        self._machines: list[Machine] = []
        self._bands: list[list[Machine]] = []
        # `_machines`, `_bands` and `_capacity` are renewed when read, as thousands may go at once.
        self._is_grouped = True
        self._active_speeds: Counter[float] = Counter()
        self._lost: set[Machine] = set()
        self._table: FleetTable | None = None
        # The machines whose plans the table lacks.
        self._changed: set[Machine] = set()
        # A heap of when plans run out, each with its row, and the time from which all plans hold.
        self._plan_ends: list[tuple[float, int]] = []
        self._plans_since = -inf

    @property
    def machines(self) -> list[Machine]:
        """Those that are not lost, in the order in which they were first declared."""
        if not self._is_grouped:
            self._group()
        return self._machines

    @property
    def bands(self) -> list[list[Machine]]:
        """Machines of one speed, or of neighbouring speeds where there are many, fastest first."""
        if not self._is_grouped:
            self._group()
        return self._bands

    @property
    def capacity(self) -> float:
        if not self._is_grouped:
            self._group()
        return self._capacity

    @capacity.setter
    def capacity(self, value: float) -> None:
        self._capacity = value

    def displaced_from(self, machine_id: str) -> list[TaskKey]:
        machine = self.by_id.get(machine_id) or self.former.get(machine_id)
        return machine.displaced if machine else []

    def machine(self, machine_id: str) -> Machine:
        machine = self.by_id.get(machine_id)
        if machine is None:
            raise NotFoundError(
                "unknown_machine", f"this pool has no machine {machine_id!r}; POST /machines first"
            )
        return machine

    def add(self, spec: MachineSpec, position: int) -> Machine:
        machine = self.by_id[spec.id] = Machine(spec, position, self._changed)
        return machine

    def declare(self, specs: Iterable[MachineSpec], time: float, now: float) -> None:
        specs = list(specs)
        for spec in specs:
            machine = self.by_id.get(spec.id)
            if machine is None:
                machine = self.add(spec, self.machines_declared)
                self.machines_declared += 1
                if former := self.former.pop(spec.id, None):
                    machine.displaced = former.displaced
            if machine.state != "active":
                self.set_failures(machine, 0)
            machine.spec, machine.state = spec, "active"
            machine.state_since = max(machine.state_since, time)
        self._estimates.declare(specs)
        self.update(now)
        for spec in specs:
            self.by_id[spec.id].replan(now)

    def update(self, now: float) -> None:
        """Take in any change to any machine's state."""
        self._lost = {machine for machine in self.by_id.values() if machine.state == "lost"}
        self._table, self._is_grouped = None, False
        self.follow_speeds(self.by_id, now)

    def follow_state(self, machine: Machine, before: MachineState, now: float) -> None:
        """Take in one machine's change of state. Only a return takes a pass over all of them."""
        if machine.state == "active" and before != "active":
            self.update(now)
            return
        self._table, self._is_grouped = None, False
        if before == "active" and machine.state != "active":
            self._count_out(machine)
        if machine.state == "lost":
            self._lost.add(machine)
            self._drop_oldest_lost()

    def _count_out(self, machine: Machine) -> None:
        speeds = self._active_speeds
        speeds[machine.speed] -= 1
        if not speeds[machine.speed]:
            del speeds[machine.speed]
            if not speeds:
                self._capacity = machine.speed * machine.spec.slots
            elif machine.speed == self.fastest:
                self.fastest = max(speeds)

    def _drop_oldest_lost(self) -> None:
        if len(self._lost) > _LOST_MACHINES_KEPT:
            machine = min(self._lost, key=attrgetter("cleared_at", "position"))
            self._lost.remove(machine)
            self.failing.discard(machine)
            self._changed.discard(machine)
            self._estimates.forget(machine.id)
            del self.by_id[machine.id]
            self.former[machine.id] = FormerMachine(machine.cleared_at, machine.displaced)
        if len(self.former) > _FORMER_MACHINES_KEPT:
            del self.former[next(iter(self.former))]

    def follow_speeds(self, machine_ids: Iterable[str], now: float) -> None:
        """Call when these machines' estimated speeds may have changed."""
        for machine in map(self.by_id.__getitem__, machine_ids):
            speed = self._estimates.speed(machine.id)
            if speed != machine.speed and machine.state != "lost":
                machine.speed = speed
                machine.replan(now)
        self._group()
        if self._table:
            self._table.copy_speeds()

    def set_failures(self, machine: Machine, in_a_row: int) -> None:
        machine.failures_in_a_row = in_a_row
        if in_a_row >= FAILURES_TO_AVOID:
            self.failing.add(machine)
        else:
            self.failing.discard(machine)

    def look_at(self, now: float) -> FleetTable:
        """Make every plan that of time `now`. A plan depends on nothing else but its queue."""
        table, changed, ends = self._table, self._changed, self._plan_ends
        if not table or now < self._plans_since or len(ends) > _ENDS_A_MACHINE * len(self.machines):
            table = self._table = table or FleetTable(self.machines)
            changed.update(self.machines)
            ends.clear()
            self._plans_since = -inf
        while ends and ends[0][0] < now:
            machine = self.machines[heappop(ends)[1]]
            if machine.plan_until < now:
                changed.add(machine)
        for machine in changed:
            if machine.state == "lost":
                continue
            if not machine.plan_since <= now <= machine.plan_until:
                machine.replan(now)
            table.copy_plan(machine)
            if machine.plan_until < inf:
                heappush(ends, (machine.plan_until, table.rows[machine.id]))
            if machine.plan_since > self._plans_since:
                self._plans_since = machine.plan_since
        changed.clear()
        return table

    def input_sizes(self, task: Task) -> dict[Machine | None, float]:
        """The bytes that the task reads, by the machine that has them. None is outside the pool."""
        sizes: dict[Machine | None, float] = {}
        tasks, machine_of = task.workflow.by_id, self.by_id.get
        for source in task.spec.inputs:
            if source.task_id is None:
                holder = machine_of(source.machine_id or "")
            else:
                parent = tasks[source.task_id]
                holder = parent.machine or machine_of(parent.ran_on or "")
            sizes[holder] = sizes.get(holder, 0.0) + source.size
        return sizes

    def transfer_seconds(self, task: Task, machine: Machine) -> float:
        """How long the task's inputs take to reach the machine, one after another."""
        if not task.spec.inputs:
            return 0.0
        return sum(
            machine.spec.seconds_to_fetch(size, holder.spec if holder else None)
            for holder, size in self.input_sizes(task).items()
        )

    def take_apart(self) -> None:
        """Break its cycles, so that it is freed without the collector."""
        self._changed.clear()
        for machine in self.by_id.values():
            machine.queue = []
        self._estimates.take_apart()

    def _group(self) -> None:
        if not self._is_grouped:
            self._machines = [each for each in self.by_id.values() if each.state != "lost"]
            self._is_grouped = True
        active = [machine for machine in self._machines if machine.state == "active"]
        self._active_speeds = Counter([machine.speed for machine in active])
        band_of = band_numbers(self._active_speeds)
        self._bands = [[] for _ in set(band_of.values())]
        for machine in active:
            machine.band = band_of[machine.speed]
            self._bands[machine.band].append(machine)
        if active:
            self.fastest = max(band_of)
            self._capacity = sum(machine.speed * machine.spec.slots for machine in active)


def band_numbers(speeds: Iterable[float]) -> dict[float, int]:
    """Each speed's band, from 0 for the fastest."""
    distinct = sorted(set(speeds), reverse=True)
    bands = min(len(distinct), MAX_SPEED_BANDS)
    return {speed: rank * bands // len(distinct) for rank, speed in enumerate(distinct)}
