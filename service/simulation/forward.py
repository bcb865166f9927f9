"""Runs a copy of a pool forward in time, with the service's own request handling."""

from collections.abc import Callable, Collection, Iterator, Sequence
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import NamedTuple

from service.core.events import TaskStopped
from service.core.forecast.timeline import running_finish
from service.core.machines import Machine
from service.core.pool import Pool
from service.core.reports import Report
from service.core.task import Offer, Task
from service.core.workflow import Workflow
from service.policies.base import Policy
from service.scheduling.presence import Presence
from service.scheduling.requests.asks import Ask
from service.scheduling.requests.assigning import assign_batch
from service.scheduling.requests.calls import Call
from service.scheduling.requests.dispatching import dispatch
from service.scheduling.transaction import Transaction
from service.simulation.scenario import Arrival

# One engine stands in for all of the pool's, and answers without delay.
_ENGINE = "forecast"


class RunTimes(NamedTuple):
    """How long tasks really take in one run."""

    workload: Callable[[Pool, Workflow, Task], float]
    # A task that has outrun that goes on for this many times as long again. With None, it goes on
    # for as long as the scheduler expects.
    overrun: float | None = None
    # An end may be reported late by this share of its task's run time, so that it shares a cycle
    # with later ends. Engines batch their reports too.
    report_delay: float = 0.0


class ForwardRun:
    """Plays the engines and the machines, until the pool's running workflows can get no further.

    It changes the pool, which must be a copy. The result is in the tasks of `workflows`.
    """

    def __init__(self, pool: Pool, policy: Policy, now: float, times: RunTimes) -> None:
        self.workflows = [each for each in pool.running.values() if not each.ended]
        self.now = max(now, pool.now)
        self._pool, self._policy, self._presence = pool, policy, Presence(inf)
        self._times = times
        # The model goes on learning in the copy, so what is really so is fixed first.
        self._workloads = {
            task: times.workload(pool, workflow, task)
            for workflow in pool.running.values()
            for task in workflow.tasks
            if task.machine_id or not task.outcome
        }
        self._speeds = {machine.id: machine.speed for machine in pool.fleet.machines}
        self._unfinished: set[Task] = set()
        self._held_back: Collection[str] = ()
        self._dispatches = pool.notices.count > 0 or len(pool.line) > 0
        self._queueing = {each.id for each in self.workflows if self._uses_assign(each)}
        self._ends: list[tuple[float, int, int, Task]] = []
        self._started: set[Task] = set()
        self._start_numbers = count()
        self._wake_at = inf

    def steps(self, arrivals: Sequence[Arrival], stalled: Collection[str]) -> Iterator[None]:
        """Run one instant at each step.

        The `arrivals` are new workflows, in order of time, which only compete for the machines. The
        `stalled` workflows go on only after all the others, so that a dead engine delays nobody.
        """
        offers, coming = self._hand_over(), list(reversed(arrivals))
        for machine in self._pool.fleet.machines:
            self._note_starts(machine)
        for goes_last in (False, True):
            self._held_back = () if goes_last else stalled
            self._take_up([w for w in self.workflows if (w.id in stalled) == goes_last], offers)
            while self._unfinished and (self._ends or self._wake_at < inf):
                next_end = self._ends[0][0] if self._ends else inf
                next_arrival = coming[-1].time if coming else inf
                self.now = min(next_end, self._wake_at, next_arrival)
                if next_arrival == self.now:
                    self._submit(coming.pop())
                else:
                    self._end_due_tasks(at_latest=min(self._wake_at, next_arrival))
                yield

    def _take_up(self, workflows: list[Workflow], offers: dict[Task, Offer]) -> None:
        """Put the workflows' tasks back in the line, and ask for those that are newly ready."""
        tasks = [task for each in workflows for task in each.tasks if not task.outcome]
        self._unfinished.update(tasks)
        for task in (each for each in tasks if each in offers):
            self._pool.line.join(self._pool.running[task.workflow_id], task, offers[task])
        self._call([], list(filter(_is_ready, tasks)))

    def _uses_assign(self, workflow: Workflow) -> bool:
        """Say whether the workflow's tasks queue on machines. Deferring counts as dispatching."""
        if workflow.engine is not None or any(t.defer_deadline for t in workflow.tasks):
            return False
        return not self._dispatches or any(task.assignment for task in workflow.tasks)

    def _hand_over(self) -> dict[Task, Offer]:
        """Give all work to one engine, which stops what is cancelled. Empty and return the line."""
        pool = self._pool
        pool.clock = "virtual"
        for (workflow_id, task_id), notice in list(pool.notices):
            workflow = pool.running.get(workflow_id)
            if notice.kind == "cancel" and workflow and workflow.by_id[task_id].machine_id:
                pool.apply(TaskStopped(self.now, workflow_id, task_id, "cancelled"))
        offers = {task: task.offer for task in pool.line.tasks if task.offer}
        for task in offers:
            pool.line.leave(task)
        for workflow in pool.running.values():
            workflow.engine = None if workflow.id in self._queueing else _ENGINE
        return offers

    def _submit(self, arrival: Arrival) -> None:
        workflow_id = arrival.workflow_id
        self._pool.apply(arrival.submission.event(self.now, _ENGINE if self._dispatches else None))
        workflow = self._pool.running[workflow_id]
        self._workloads |= {
            t: self._times.workload(self._pool, workflow, t) for t in workflow.tasks
        }
        if not self._dispatches:
            self._queueing.add(workflow_id)
        self._call([], list(filter(_is_ready, workflow.tasks)))

    def _end_due_tasks(self, at_latest: float) -> None:
        ended: dict[Task, float] = {}
        while self._ends and self._ends[0][0] <= at_latest:
            self.now, *_, task = heappop(self._ends)
            ended[task] = self.now
            # A task that is queued behind it starts now, and must be seen to.
            has_queue = self._pool.fleet.by_id[task.machine_id or ""].waiting
            delay = 0.0 if has_queue else self._times.report_delay * (self.now - task.start)
            at_latest = min(at_latest, self.now + delay)
        machines = [self._pool.fleet.by_id[task.machine_id or ""] for task in ended]
        self._unfinished.difference_update(ended)
        self._started.difference_update(ended)
        # For each child, the parents that it will still wait for once these are reported.
        blockers: dict[Task, int] = {}
        for task in (
            each for each in ended if not each.outcome and each.workflow_id not in self._held_back
        ):
            for child in self._pool.running[task.workflow_id].children_of(task):
                blockers[child] = blockers.get(child, child.unfinished_parents) - 1
        ready = [t for t, left in blockers.items() if not (left or t.placed or t.offer)]
        self._call([Report("task_finished", end, *task.key) for task, end in ended.items()], ready)
        for machine in dict.fromkeys(machines):
            self._note_starts(machine)

    def _call(self, reports: list[Report], ready: list[Task]) -> None:
        """Send the reports and ask for machines, as each workflow's engine would."""
        pool, queueing = self._pool, self._queueing
        offers = [Ask(*task.key) for task in ready if task.workflow_id not in queueing]
        asks = [Ask(*task.key) for task in ready if task.workflow_id in queueing]
        call = Call(_ENGINE, pool.notices.count, events=reports, ready=offers, time=self.now)
        with Transaction(pool, presence=self._presence) as transaction:
            answer = dispatch(transaction, self._policy, call, wall_time=0.0)
            placed = answer.assignments
            if asks:
                placed += assign_batch(transaction, self._policy, asks, self.now, False).placed
        self._wake_at = inf if answer.ask_again_by is None else answer.ask_again_by
        for machine_id in dict.fromkeys(each.assignment.machine_id for each in placed):
            self._note_starts(pool.fleet.by_id[machine_id])

    def _note_starts(self, machine: Machine) -> None:
        """Work out the end of each task that has newly started on the machine."""
        for task in machine.running:
            if task in self._started:
                continue
            self._started.add(task)
            speed = self._speeds[machine.id] * task.speedup
            end = task.start + (task.transfer_seconds + self._workloads[task] / speed)
            if end < self.now and self._times.overrun is None:
                end = running_finish(task, machine, self.now)[0]
            elif end < self.now:
                end = self.now + (self._times.overrun or 0.0) * (self.now - task.start)
            heappush(self._ends, (end, machine.position, next(self._start_numbers), task))


def _is_ready(task: Task) -> bool:
    return not (task.unfinished_parents or task.placed or task.offer)
