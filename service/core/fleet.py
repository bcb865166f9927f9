"""A pool's machines. Every change to one goes through here, and is noted for the forecast."""

from bisect import bisect_left, insort
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from service.core.errors import NotFoundError
from service.core.limits import MAX_MACHINES
from service.core.machines import Machine, MachineState
from service.core.resources import SLOTS
from service.core.specs import MachineSpec
from service.core.task import Task, TaskKey

# A machine that has failed this many different tasks in a row gets work only as a trial.
FAILURES_TO_AVOID = 3
# A lost machine is remembered, for late reports and for its speed if it comes back.
_LOST_MACHINES_KEPT = 1000
# Machines lost earlier leave a small record, so that a request which lost a whole pool can repeat.
_FORMER_MACHINES_KEPT = MAX_MACHINES


class FormerMachine(NamedTuple):
    """What is left of a lost machine once the fleet has dropped it."""

    cleared_at: float
    displaced: list[TaskKey]
    cordoned: bool = False


class Fleet:
    """The machines and their queues. Only `Pool.apply` calls the methods that change them."""

    def __init__(self) -> None:
        self.machines_declared = 0
        self.by_id: dict[str, Machine] = {}
        # Oldest first. None of them is in `by_id`.
        self.former: dict[str, FormerMachine] = {}
        self.failing: set[Machine] = set()
        # Of the last machine to take work. They stand in while none does.
        self.last_speed = self.last_capacity = 1.0
        # The machines whose timelines are stale, by id. Each has the tasks that have joined the
        # end of its queue, or None if anything else has changed.
        self.stale: dict[str, list[Task] | None] = {}
        # These count the changes to any machine's declaration or state, and to any speed.
        self.revision = self.speed_revision = 0
        # The lost machines' `_loss_key`s, in order.
        self._lost: list[tuple[float, int, str]] = []

    @cached_property
    def machines(self) -> list[Machine]:
        """The machines that are not lost, in the order in which they were first declared."""
        return [machine for machine in self.by_id.values() if machine.state != "lost"]

    @cached_property
    def slot_count(self) -> int:
        return sum(machine.spec.slots for machine in self.machines)

    @cached_property
    def fastest(self) -> float:
        speeds = (machine.speed for machine in self.machines if machine.takes_work)
        return max(speeds, default=self.last_speed)

    @cached_property
    def capacity(self) -> float:
        """The workload that the machines which take work do in a second."""
        rates = [each.speed * each.spec.slots for each in self.machines if each.takes_work]
        return sum(rates) if rates else self.last_capacity

    @cached_property
    def capacities(self) -> dict[str, float]:
        """The same for each resource that they have: their speeds times their amounts."""
        capacities = {SLOTS: self.capacity}
        for machine in self.machines:
            for name, amount in machine.spec.resources if machine.takes_work else ():
                capacities[name] = capacities.get(name, 0.0) + machine.speed * amount
        return capacities

    def seconds_for(self, work: float, extra_use: Iterable[tuple[str, float]]) -> float:
        """Return for how long the work would fill the resource that it needs most.

        `extra_use` is work times what is held, beyond the one slot that every task has.
        """
        seconds = work / self.capacity
        for name, use in extra_use:
            if capacity := self.capacities.get(name):
                seconds = max(seconds, (use + work if name == SLOTS else use) / capacity)
        return seconds

    def machine(self, machine_id: str) -> Machine:
        machine = self.by_id.get(machine_id)
        if machine is None:
            raise NotFoundError(
                "unknown_machine", f"this pool has no machine {machine_id!r}; POST /machines first"
            )
        return machine

    def machine_of(self, task: Task) -> Machine | None:
        return self.by_id[task.machine_id] if task.machine_id else None

    def is_running(self, task: Task) -> bool:
        """Say whether the task holds slots, be its start reported or presumed."""
        return task.machine_id is not None and task in self.by_id[task.machine_id].running

    def displaced_from(self, machine_id: str) -> list[TaskKey]:
        machine = self.by_id.get(machine_id) or self.former.get(machine_id)
        return machine.displaced if machine else []

    def add(self, machine: Machine) -> None:
        self.by_id[machine.id] = machine
        self.set_failures(machine, machine.failures_in_a_row)
        if machine.state == "lost":
            insort(self._lost, _loss_key(machine))
        self.stale[machine.id] = None
        self._note_revision()

    def declare(self, spec: MachineSpec, time: float) -> None:
        """Add a machine, or describe a known one anew and make it active."""
        machine = self.by_id.get(spec.id)
        if machine is None:
            machine = Machine(spec, self.machines_declared)
            self.machines_declared += 1
            if former := self.former.pop(spec.id, None):
                machine.displaced, machine.cordoned = former.displaced, former.cordoned
            self.add(machine)
        if machine.state != "active":
            self.set_failures(machine, 0)
        machine.redeclare(spec)
        self.stale[machine.id] = None
        self.set_state(machine, "active", max(machine.state_since, time), machine.cleared_at)

    def set_state(
        self, machine: Machine, state: MachineState, since: float, cleared_at: float
    ) -> None:
        self._remember_speed(machine)
        if machine.state == "lost":
            del self._lost[bisect_left(self._lost, _loss_key(machine))]
        machine.state, machine.state_since, machine.cleared_at = state, since, cleared_at
        if state == "lost":
            insort(self._lost, _loss_key(machine))
        self._note_revision()

    def set_cordon(self, machine_id: str, cordoned: bool, time: float) -> None:
        if machine := self.by_id.get(machine_id):
            self._remember_speed(machine)
            machine.cordoned, machine.cordon_since = cordoned, time
            self._note_revision()
        elif former := self.former.get(machine_id):
            self.former[machine_id] = former._replace(cordoned=cordoned)

    def drop_oldest_lost(self) -> str | None:
        """Drop the machine that was lost longest ago, if too many are kept. Return its id."""
        if len(self._lost) <= _LOST_MACHINES_KEPT:
            return None
        machine = self.by_id.pop(self._lost.pop(0)[-1])
        self.failing.discard(machine)
        self.stale.pop(machine.id, None)
        self.former[machine.id] = FormerMachine(
            machine.cleared_at, machine.displaced, machine.cordoned
        )
        if len(self.former) > _FORMER_MACHINES_KEPT:
            del self.former[next(iter(self.former))]
        return machine.id

    def set_speed(self, machine: Machine, speed: float) -> None:
        if speed != machine.speed and machine.state != "lost":
            machine.speed = speed
            self.stale[machine.id] = None
            self.speed_revision += 1
            self._forget("fastest", "capacity", "capacities")

    def set_failures(self, machine: Machine, in_a_row: int) -> None:
        machine.failures_in_a_row = in_a_row
        if in_a_row >= FAILURES_TO_AVOID:
            self.failing.add(machine)
        else:
            self.failing.discard(machine)

    def enqueue(self, task: Task, machine: Machine, now: float) -> None:
        machine.enqueue(task, now)
        if (joined := self.stale.setdefault(machine.id, [])) is not None:
            joined.append(task)

    def mark_started(self, task: Task, machine: Machine, start: float) -> None:
        machine.mark_started(task, start)
        self.stale[machine.id] = None

    def release(self, task: Task, time: float) -> None:
        """Take the task off its machine, if it has one."""
        if machine := self.machine_of(task):
            machine.release(task, time)
            self.stale[machine.id] = None

    def note_changed(self, tasks: Iterable[Task]) -> None:
        """Note that these tasks' estimates or outcomes have changed where they stand."""
        self.stale.update((task.machine_id, None) for task in tasks if task.machine_id)

    def validate(self) -> None:
        machines = self.by_id.values()
        for machine in machines:
            machine.validate()
        assert self.machines == [each for each in machines if each.state != "lost"]
        assert self._lost == sorted(_loss_key(each) for each in machines if each.state == "lost")
        assert self.failing == {m for m in machines if m.failures_in_a_row >= FAILURES_TO_AVOID}
        assert self.by_id.keys().isdisjoint(self.former), "a machine is both kept and dropped"

    def _remember_speed(self, machine: Machine) -> None:
        if machine.takes_work:
            self.last_speed, self.last_capacity = machine.speed, machine.speed * machine.spec.slots

    def _note_revision(self) -> None:
        self.revision += 1
        self._forget("machines", "slot_count", "fastest", "capacity", "capacities")

    def _forget(self, *cached_properties: str) -> None:
        """Have them worked out when next read, since thousands of machines may change at once."""
        for name in cached_properties:
            self.__dict__.pop(name, None)


def _loss_key(machine: Machine) -> tuple[float, int, str]:
    return machine.cleared_at, machine.position, machine.id
