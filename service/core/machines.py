"""One machine: its slots, its first-in, first-out queue, and when each slot should be free."""

from bisect import bisect_right, insort
from math import ceil, inf, log
from typing import Literal

from service.core.specs import MachineSpec
from service.core.task import Task, TaskKey

MachineState = Literal["active", "draining", "lost"]

# A task past its estimate is expected to need at least this many times what it has had so far.
_OVERRUN_FACTOR = 1.25
_SHORTEST_ESTIMATE = 1e-6


class SlotPlan:
    """When each slot is free, earliest first. No task starts before the one ahead of it."""

    __slots__ = ("free_at",)

    def __init__(self, free_at: list[float]) -> None:
        self.free_at = free_at

    def book(self, slots: int, start: float, finish: float) -> None:
        free_at = self.free_at
        if len(free_at) == 1:
            free_at[0] = max(free_at[0], finish)
            return
        # The engine may run more than fits. Those slots are then busy until the last one ends.
        finish = max(finish, free_at[slots - 1])
        del free_at[:slots]
        passed = bisect_right(free_at, start)
        free_at[:passed] = [start] * passed
        place = bisect_right(free_at, finish)
        free_at[place:place] = [finish] * slots


class Machine:
    """The first `running` tasks of the queue hold slots.

    Without a report of its start, a task is taken to start as soon as its turn and slots come.
    """

    def __init__(self, spec: MachineSpec, position: int, changed: set["Machine"]) -> None:
        """It joins `changed` whenever its plan changes, or must."""
        self._changed = changed
        self.id = spec.id
        self.spec = spec
        self.position = position
        self.state: MachineState = "active"
        # The fleet keeps these two.
        self.speed = 1.0
        self.band = 0
        self.queue: list[Task] = []
        self.running = 0
        self.plan = SlotPlan([0.0] * spec.slots)
        self.busy_seconds = 0.0
        # When its state was last told, and when it last lost its queue. Older reports are stale.
        self.state_since = self.cleared_at = -inf
        # The tasks that its last restart or loss took off it.
        self.displaced: list[TaskKey] = []
        # Different tasks that it has failed since it last finished one.
        self.failures_in_a_row = 0
        # How many assignments the pool had made when this machine got its last.
        self.last_tried = 0
        # The plan holds for these times. Outside them, other tasks have overrun.
        self.plan_since, self.plan_until = -inf, inf
        self._last_release = 0.0

    @property
    def busy_slots(self) -> int:
        return sum(map(self._slots_of, self.queue[: self.running])) if self.running else 0

    def is_running(self, task: Task) -> bool:
        return task in self.queue[: self.running]

    def enqueue(self, task: Task, now: float) -> None:
        task.machine, task.queued_at, task.start_reported = self, now, False
        self.queue.append(task)
        if self.running == len(self.queue) - 1 or not self.plan_since <= now <= self.plan_until:
            self.replan(now)
        else:
            self._book_waiting([task], self.queue[-2])
            self._changed.add(self)

    def mark_started(self, task: Task, start: float, now: float) -> None:
        """Tasks that were only taken to have started make room, the latest first."""
        self.running += not self.is_running(task)
        self.queue.remove(task)
        self.queue.insert(0, task)
        task.start, task.start_reported = start, True
        self.queue[: self.running] = sorted(
            self.queue[: self.running], key=lambda other: not other.start_reported
        )
        while self.busy_slots > self.spec.slots and not self.queue[self.running - 1].start_reported:
            self.running -= 1
        self.replan(now)

    def release(self, task: Task, time: float) -> None:
        """Take out a task that ended at `time`, in or out of its turn."""
        place = self.queue.index(task)
        del self.queue[place]
        if place < self.running:
            self.running -= 1
            self.busy_seconds += (
                max(0.0, time - task.start) * self._slots_of(task) / self.spec.slots
            )
        if time != task.finish:
            task.workflow.horizon.forget(self)
        task.machine = task.ahead = task.behind = None
        task.finish = time
        self._last_release = max(self._last_release, time)
        self._start_next()
        # Planned again when next looked at, so that clearing a long queue costs one pass.
        self.plan_since = inf
        self._changed.add(self)

    def replan(self, now: float) -> None:
        self._start_next()
        self.plan = SlotPlan([self._last_release] * self.spec.slots)
        since, until, ahead = -inf, inf, None
        for task in self.queue[: self.running]:
            finish = holds_until = task.start + self._seconds_for(task)
            if finish < now:
                seconds = _overrun(self._seconds_for(task), now - task.start)
                since, finish = now, task.start + seconds
                holds_until = task.start + seconds / _OVERRUN_FACTOR
            until = min(until, holds_until)
            self._book(task, ahead, task.start, finish)
            ahead = task
        if ahead and self.running < len(self.queue):
            self._book_waiting(self.queue[self.running :], ahead)
        self.plan_since, self.plan_until = since, until
        self._changed.add(self)

    def _start_next(self) -> None:
        if self.running == len(self.queue):
            return
        free = self.spec.slots - self.busy_slots
        while self.running < len(self.queue):
            task = self.queue[self.running]
            free -= self._slots_of(task)
            if free < 0:
                return
            task.start = max(self._last_release, task.queued_at)
            self.running += 1

    def _book_waiting(self, tasks: list[Task], ahead: Task) -> None:
        free_at, speed, told = self.plan.free_at, self.speed, None
        for task in tasks:
            start, seconds = free_at[0], task.transfer_seconds + task.workload / speed
            if task.spec.slots > 1 or start < task.queued_at:
                start = max(free_at[self._slots_of(task) - 1], task.queued_at)
                self._book(task, ahead, start, start + seconds)
            else:
                # `_book` for the usual case, since every completion re-times a whole queue.
                finish = start + seconds
                if task.workflow is not told and finish != task.finish and task.placed:
                    told = task.workflow
                    told.horizon.forget(self)
                task.start, task.finish = start, finish
                task.ahead, ahead.behind = ahead, task
                del free_at[0]
                insort(free_at, finish)
            ahead = task
        ahead.behind = None

    def _book(self, task: Task, ahead: Task | None, start: float, finish: float) -> None:
        if finish != task.finish and task.placed:
            task.workflow.horizon.forget(self)
        task.start, task.finish, task.ahead, task.behind = start, finish, ahead, None
        if ahead:
            ahead.behind = task
        self.plan.book(self._slots_of(task), start, finish)

    def _seconds_for(self, task: Task) -> float:
        return task.transfer_seconds + task.workload / self.speed

    def _slots_of(self, task: Task) -> int:
        # The engine may put a task on a machine that is too small for it.
        return task.spec.slots if task.spec.slots < self.spec.slots else self.spec.slots


def _overrun(estimate: float, elapsed: float) -> float:
    """The new estimate. It grows in steps, so that one plan holds for a while."""
    estimate = max(estimate, _SHORTEST_ESTIMATE)
    return float(estimate * _OVERRUN_FACTOR ** (ceil(log(elapsed / estimate, _OVERRUN_FACTOR)) + 1))
