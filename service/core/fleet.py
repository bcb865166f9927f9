"""A pool's machines, and what is derived from their speeds."""

from collections.abc import Iterable
from heapq import heappop, heappush
from math import inf

from service.core.errors import NotFoundError
from service.core.estimates import Estimates
from service.core.fleet_table import FleetTable
from service.core.machines import Machine
from service.core.specs import MachineSpec
from service.core.task import Task

# Bounds the candidates that a policy scores when every machine has its own speed.
MAX_SPEED_BANDS = 8
# A machine that has failed this many different tasks in a row gets work only as a trial.
FAILURES_TO_AVOID = 3
# A lost machine is remembered, for late reports and for its speed if it comes back.
_LOST_MACHINES_KEPT = 1000
# Most of the ends on the heap are of plans that have been replaced, so it is made anew at times.
_ENDS_A_MACHINE = 16


class Fleet:
    def __init__(self, estimates: Estimates) -> None:
        self._estimates = estimates
        self.machines_declared = 0
        self.by_id: dict[str, Machine] = {}
        # Those that are not lost, in the order in which they were first declared.
        self.machines: list[Machine] = []
        self.failing: set[Machine] = set()
        # These keep their last values when no machine is left.
        self.fastest = self.capacity = 1.0
        # Machines of one speed, or of neighbouring speeds where there are many, fastest first.
        self.bands: list[list[Machine]] = []
        self._table: FleetTable | None = None
        # The machines whose plans the table lacks.
        self._changed: set[Machine] = set()
        # A heap of when plans run out, each with its row, and the time from which all plans hold.
        self._plan_ends: list[tuple[float, int]] = []
        self._plans_since = -inf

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
            if machine.state != "active":
                self.set_failures(machine, 0)
            machine.spec, machine.state = spec, "active"
            machine.state_since = max(machine.state_since, time)
        self._estimates.declare(specs)
        self.update(now)
        for spec in specs:
            self.by_id[spec.id].replan(now)

    def update(self, now: float) -> None:
        """Call when a machine's state has changed."""
        lost = [machine for machine in self.by_id.values() if machine.state == "lost"]
        for machine in sorted(lost, key=lambda m: m.cleared_at)[:-_LOST_MACHINES_KEPT]:
            del self.by_id[machine.id]
            self._estimates.forget(machine.id)
        self.machines = [machine for machine in self.by_id.values() if machine.state != "lost"]
        self._table = None
        self.follow_speeds(self.by_id, now)

    def follow_speeds(self, machine_ids: Iterable[str], now: float) -> None:
        """Call when these machines' estimated speeds may have changed."""
        for machine in map(self.by_id.__getitem__, machine_ids):
            speed = self._estimates.speed(machine.id)
            if speed != machine.speed and machine.state != "lost":
                machine.speed = speed
                machine.replan(now)
        self._group([machine for machine in self.machines if machine.state == "active"])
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
        tasks = task.workflow.by_id
        for source in task.spec.inputs:
            if source.task_id is None:
                holder = self.by_id.get(source.machine_id or "")
            else:
                parent = tasks[source.task_id]
                holder = parent.machine or parent.ran_on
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
            machine.queue, machine.displaced = [], []
        self._estimates.take_apart()

    def _group(self, active: list[Machine]) -> None:
        band_of = band_numbers([machine.speed for machine in active])
        self.bands = [[] for _ in set(band_of.values())]
        for machine in active:
            machine.band = band_of[machine.speed]
            self.bands[machine.band].append(machine)
        if active:
            self.fastest = max(band_of)
            self.capacity = sum(machine.speed * machine.spec.slots for machine in active)


def band_numbers(speeds: Iterable[float]) -> dict[float, int]:
    """Each speed's band, from 0 for the fastest."""
    distinct = sorted(set(speeds), reverse=True)
    bands = min(len(distinct), MAX_SPEED_BANDS)
    return {speed: rank * bands // len(distinct) for rank, speed in enumerate(distinct)}
