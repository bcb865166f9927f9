"""Machines and their first-in, first-out queues."""

from collections.abc import Iterable, Iterator

from service.core.events import MachineSpec
from service.core.workflow import Task

# Bounds the candidates that a policy scores when every machine has its own speed.
MAX_SPEED_BANDS = 8


class Machine:
    """Runs one task at a time. The queue is linked through its tasks, the running one first."""

    __slots__ = ("busy_seconds", "free_at", "head", "id", "position", "queued", "speed", "tail")

    def __init__(self, spec: MachineSpec, position: int) -> None:
        self.id = spec.id
        self.speed = spec.speed
        self.position = position
        self.head: Task | None = None
        self.tail: Task | None = None
        self.queued = 0
        # The last finish, expected or reported. It is in the past while the machine is idle.
        self.free_at = 0.0
        self.busy_seconds = 0.0

    def queue(self) -> Iterator[Task]:
        task = self.head
        while task:
            yield task
            task = task.behind

    def enqueue(self, task: Task, now: float) -> None:
        task.start = max(now, self.free_at)
        task.finish = self.free_at = task.start + task.workload / self.speed
        task.machine, task.ahead = self, self.tail
        if self.tail:
            self.tail.behind = task
        else:
            self.head = task
        self.tail = task
        self.queued += 1

    def dequeue(self, task: Task, finish: float) -> None:
        """Take out a task that finished, in or out of its turn, and move up those behind it."""
        ahead, behind = task.ahead, task.behind
        if ahead:
            ahead.behind = behind
        else:
            self.head = behind
        if behind:
            behind.ahead = ahead
        else:
            self.tail = ahead
        task.machine = task.ahead = task.behind = None
        self.queued -= 1
        self.busy_seconds += max(0.0, finish - task.start)
        if ahead:
            self._retime(behind, ahead.finish)
        elif finish != task.finish:
            self._retime(behind, finish)

    def change_speed(self, speed: float) -> None:
        self.speed = speed
        if self.head:
            self._retime(self.head, self.head.start)

    def _retime(self, task: Task | None, free_at: float) -> None:
        while task:
            assert task.assignment
            task.start = max(free_at, task.assignment.time)
            task.finish = free_at = task.start + task.workload / self.speed
            task.workflow.forget_projection()
            task = task.behind
        self.free_at = free_at


class Fleet:
    """A pool's machines, in the order in which they were first declared."""

    def __init__(self) -> None:
        self.machines: list[Machine] = []
        self.by_id: dict[str, Machine] = {}
        self.fastest = 0.0
        self.capacity = 0.0
        # Machines of one speed, or of neighbouring speeds where there are many, fastest first.
        self.bands: list[list[Machine]] = []

    def declare(self, specs: Iterable[MachineSpec]) -> None:
        for spec in specs:
            machine = self.by_id.get(spec.id)
            if machine is None:
                self.by_id[spec.id] = machine = Machine(spec, len(self.machines))
                self.machines.append(machine)
            elif machine.speed != spec.speed:
                machine.change_speed(spec.speed)
        speeds = sorted({machine.speed for machine in self.machines}, reverse=True)
        self.fastest = speeds[0]
        self.capacity = sum(machine.speed for machine in self.machines)
        band_count = min(len(speeds), MAX_SPEED_BANDS)
        band_of = {speed: rank * band_count // len(speeds) for rank, speed in enumerate(speeds)}
        self.bands = [[] for _ in range(band_count)]
        for machine in self.machines:
            self.bands[band_of[machine.speed]].append(machine)
