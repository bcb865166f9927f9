"""One machine: its slots and resources, and its first-in, first-out queue."""

from collections import Counter, OrderedDict
from math import inf
from typing import Literal

from service.core.resources import Resources, Totals, covers, limited_to
from service.core.specs import MachineSpec
from service.core.task import Task, TaskKey

MachineState = Literal["active", "draining", "lost"]


class Machine:
    """A machine and the tasks that it has been given. Only `Fleet` changes it.

    Without a report of its start, a task is presumed to start as soon as its turn and room come.
    """

    def __init__(self, spec: MachineSpec, position: int) -> None:
        self.id = spec.id
        self.spec = spec
        # Its place in the order in which the pool's machines were first declared.
        self.position = position
        self.state: MachineState = "active"
        # By an operator, at that time. Nothing that an engine declares changes it.
        self.cordoned, self.cordon_since = False, -inf
        # As estimated. It stands still while the machine is lost.
        self.speed = 1.0
        # Ordered sets. Among the running tasks, those whose starts were reported come first.
        self.running: OrderedDict[Task, None] = OrderedDict()
        self.waiting: OrderedDict[Task, None] = OrderedDict()
        self.busy_slots = 0
        # What the running tasks leave. It is below 0 if the engine runs more than fits.
        self.free_resources = Totals(spec.resources)
        self.busy_seconds = 0.0
        # When a task last left it.
        self.last_release = 0.0
        # When its state was last told, and when it last lost its queue. Older reports are stale.
        self.state_since = self.cleared_at = -inf
        # The tasks that its last restart or loss took off it.
        self.displaced: list[TaskKey] = []
        # Different tasks that it has failed since it last finished one.
        self.failures_in_a_row = 0
        # If the last attempt to end on it failed: that task's type, or an empty text.
        self.last_failure: str | None = None
        # How many assignments the pool had made when this machine got its last.
        self.last_tried = 0

    @property
    def takes_work(self) -> bool:
        return self.state == "active" and not self.cordoned

    @property
    def queue(self) -> list[Task]:
        """The running tasks, and then the waiting ones."""
        return [*self.running, *self.waiting]

    @property
    def queue_length(self) -> int:
        return len(self.running) + len(self.waiting)

    def slots_of(self, task: Task) -> int:
        """Return the slots that a task takes here. The engine may place one that is too wide."""
        return min(task.spec.slots, self.spec.slots)

    def resources_of(self, task: Task) -> Resources:
        """Return the resources that a task holds here, which is at most what there is."""
        return limited_to(self.spec.resources, task.spec.resources)

    def least_used_gpus(self, count: int) -> tuple[int, ...]:
        holders = Counter(index for task in self.queue for index in task.gpus)
        return tuple(sorted(sorted(range(self.spec.gpu_count), key=holders.__getitem__)[:count]))

    def redeclare(self, spec: MachineSpec) -> None:
        self.spec = spec
        self.count_running()
        self._start_waiting()

    def count_running(self) -> None:
        """Work out from the running tasks what is busy."""
        self.busy_slots, self.free_resources = 0, Totals(self.spec.resources)
        for task in self.running:
            self._count(task, 1)

    def enqueue(self, task: Task, now: float) -> None:
        task.machine_id, task.queued_at, task.start_reported = self.id, now, False
        self.waiting[task] = None
        self._start_waiting()

    def mark_started(self, task: Task, start: float) -> None:
        """Record a reported start. Tasks that were only presumed to run make room, latest first."""
        if task in self.waiting:
            self._run(task)
        self.running.move_to_end(task, last=False)
        task.start, task.start_reported = start, True
        while self.busy_slots > self.spec.slots or (task.spec.resources and self._clashes(task)):
            latest = next(reversed(self.running))
            if latest.start_reported:
                break
            self._stop(latest)
            self.waiting[latest] = None
            self.waiting.move_to_end(latest, last=False)
        self._start_waiting()

    def release(self, task: Task, time: float) -> None:
        """Take out a task that ended at `time`, in or out of its turn."""
        if task in self.running:
            self._stop(task)
            self.busy_seconds += max(0.0, time - task.start) * self.slots_of(task) / self.spec.slots
        else:
            del self.waiting[task]
        task.machine_id, task.finish, task.gpus = None, time, ()
        self.last_release = max(self.last_release, time)
        self._start_waiting()

    def validate(self) -> None:
        assert self.busy_slots == sum(map(self.slots_of, self.running)), "a slot has leaked"
        assert self.running.keys().isdisjoint(self.waiting), "a task both runs and waits"
        assert not (self.queue and self.state == "lost"), "a lost machine has tasks"
        assert all(task.machine_id == self.id for task in self.queue), "a task is elsewhere"
        reported = [task.start_reported for task in self.queue]
        assert reported == sorted(reported, reverse=True), "reported starts are not first"
        free = Totals(self.spec.resources)
        for task in self.running:
            free.add(self.resources_of(task), -1)
        assert free == self.free_resources, "a resource has leaked"
        if self.waiting:
            assert not self._fits(next(iter(self.waiting))), "a task waits for nothing"

    def _fits(self, task: Task) -> bool:
        if self.busy_slots + self.slots_of(task) > self.spec.slots:
            return False
        if not task.spec.resources:
            return True
        return covers(self.free_resources, self.resources_of(task)) and not self._shares_a_gpu(task)

    def _clashes(self, task: Task) -> bool:
        """Say whether the other running tasks have any of a running task's room."""
        is_overdrawn = any(self.free_resources.get(name, 0) < 0 for name, _ in task.spec.resources)
        return is_overdrawn or self._shares_a_gpu(task)

    def _shares_a_gpu(self, task: Task) -> bool:
        own = {*task.gpus}
        return bool(own) and any(t is not task and own.intersection(t.gpus) for t in self.running)

    def _start_waiting(self) -> None:
        while self.waiting:
            task = next(iter(self.waiting))
            if not self._fits(task):
                return
            task.start = max(self.last_release, task.queued_at)
            self._run(task)

    def _run(self, task: Task) -> None:
        self.running[task] = self.waiting.pop(task)
        self._count(task, 1)

    def _stop(self, task: Task) -> None:
        del self.running[task]
        self._count(task, -1)

    def _count(self, task: Task, sign: int) -> None:
        self.busy_slots += sign * self.slots_of(task)
        if task.spec.resources:
            self.free_resources.add(self.resources_of(task), -sign)
