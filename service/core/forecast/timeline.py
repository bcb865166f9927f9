"""When the tasks on one machine should start and finish, and when each slot should be free."""

from bisect import bisect_right, insort
from collections.abc import Iterable
from itertools import count
from math import ceil, inf, log

from service.core.forecast.holdings import Holdings
from service.core.machines import Machine
from service.core.task import Task

# A task past its estimate is expected to need at least this many times what it has had so far.
OVERRUN_FACTOR = 1.25
_SHORTEST_ESTIMATE = 1e-6


class Timeline:
    """A machine's queue laid out in time. It depends only on that queue and on `now`."""

    __slots__ = (
        "finishes",
        "free_at",
        "holdings",
        "holds_from",
        "holds_until",
        "places",
        "starts",
        "tasks",
    )

    def __init__(self, machine: Machine, now: float) -> None:
        # The queue, with each task's expected start and finish, and each task's place in it.
        self.tasks: list[Task] = []
        self.starts: list[float] = []
        self.finishes: list[float] = []
        self.places: dict[Task, int] = {}
        # When each slot is free, earliest first.
        self.free_at = [machine.last_release] * machine.spec.slots
        self.holdings = Holdings(machine) if machine.spec.resources else None
        # It is the same for any `now` between these. Outside them, other tasks have overrun.
        self.holds_from, self.holds_until = -inf, inf
        self._add_running(machine, machine.running, now)
        if machine.waiting:
            self._add_waiting(machine, machine.waiting)

    def extend(self, machine: Machine, joined: list[Task], now: float) -> None:
        """Add the tasks that have since joined the end of the queue."""
        for task in joined:
            if task in machine.running:
                self._add_running(machine, [task], now)
            else:
                self._add_waiting(machine, [task])

    def neighbours(self, task: Task) -> list[Task]:
        """Return the tasks just ahead of it and just behind it."""
        place = self.places[task]
        return self.tasks[place - 1 : place + 2 : 2] if place else self.tasks[1:2]

    def _add_running(self, machine: Machine, tasks: Iterable[Task], now: float) -> None:
        for task in tasks:
            finish, holds_from, holds_until = running_finish(task, machine, now)
            self.holds_from = max(self.holds_from, holds_from)
            self.holds_until = min(self.holds_until, holds_until)
            book(self.free_at, machine.slots_of(task), task.start, finish)
            if self.holdings and task.spec.resources:
                self.holdings.hold(machine, task, finish)
            self.places[task] = len(self.tasks)
            self.tasks.append(task)
            self.starts.append(task.start)
            self.finishes.append(finish)

    def _add_waiting(self, machine: Machine, tasks: Iterable[Task]) -> None:
        free_at, speed, starts, finishes = self.free_at, machine.speed, self.starts, self.finishes
        self.places.update(zip(tasks, count(len(self.tasks))))
        self.tasks += tasks
        for task in tasks:
            start = free_at[0]
            seconds = task.transfer_seconds + task.workload / (speed * task.speedup)
            if task.spec.slots > 1 or start < task.queued_at or task.spec.resources:
                slots = machine.slots_of(task)
                start = max(free_at[slots - 1], task.queued_at)
                if self.holdings and task.spec.resources:
                    start = self.holdings.wait_for(machine, task, start)
                    self.holdings.hold(machine, task, start + seconds)
                book(free_at, slots, start, start + seconds)
            else:
                # `book` for the usual case, since every completion re-times a whole queue.
                del free_at[0]
                insort(free_at, start + seconds)
            starts.append(start)
            finishes.append(start + seconds)


def running_finish(task: Task, machine: Machine, now: float) -> tuple[float, float, float]:
    """Return a running task's expected finish, and the range of `now` for which that holds."""
    seconds = task.transfer_seconds + task.workload / (machine.speed * task.speedup)
    if task.start + seconds >= now:
        return task.start + seconds, -inf, task.start + seconds
    # The estimate of a task that has overrun grows in steps, so that it holds for a while.
    seconds = max(seconds, _SHORTEST_ESTIMATE)
    seconds *= OVERRUN_FACTOR ** (ceil(log((now - task.start) / seconds, OVERRUN_FACTOR)) + 1)
    return task.start + seconds, now, task.start + seconds / OVERRUN_FACTOR


def book(free_at: list[float], slots: int, start: float, finish: float) -> None:
    """Take the first `slots` of a machine's sorted free times, from `start` until `finish`."""
    # The engine may run more than fits. Those slots are then busy until the last one ends.
    finish = max(finish, free_at[slots - 1])
    if len(free_at) == 1:
        free_at[0] = finish
        return
    del free_at[:slots]
    # No later task starts before this one.
    passed = bisect_right(free_at, start)
    free_at[:passed] = [start] * passed
    place = bisect_right(free_at, finish)
    free_at[place:place] = [finish] * slots
