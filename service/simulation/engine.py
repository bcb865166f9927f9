"""The discrete-event loop. It plays the engine and the machines, and asks a scheduler."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from heapq import heappop, heappush
from typing import Protocol

from service.core.events import MachineSpec
from service.simulation.scenario import Arrival, Outcome, Scenario


class Scheduler(Protocol):
    """What an engine needs of a scheduler, whether that is in this process or behind HTTP."""

    def declare(self, machines: Sequence[MachineSpec]) -> None: ...

    def submit(self, arrival: Arrival) -> None: ...

    def assign(
        self, workflow_id: str, task_ids: list[str], now: float
    ) -> Iterable[tuple[str, str]]:
        """Give a (task id, machine id) for each task, in the order in which to queue them."""

    def finish(self, workflow_id: str, task_id: str, now: float) -> None: ...


def run(
    scenario: Scenario, scheduler: Scheduler, on_workflow_done: Callable[[], None] | None = None
) -> Outcome:
    """Run to the end. At equal times an arrival goes first, then the lowest machine's finish."""
    return _Engine(scenario, scheduler, on_workflow_done).run()


class _Progress:
    """The engine's own record of a running workflow."""

    __slots__ = ("arrival", "blockers", "number", "unfinished")

    def __init__(self, number: int, arrival: Arrival) -> None:
        self.number = number
        self.arrival = arrival
        self.blockers = [len(parents) for parents in arrival.dag.parents]
        self.unfinished = len(arrival.dag)


class _Engine:
    def __init__(
        self, scenario: Scenario, scheduler: Scheduler, on_workflow_done: Callable[[], None] | None
    ) -> None:
        self._scenario = scenario
        self._scheduler = scheduler
        self._on_workflow_done = on_workflow_done
        self._positions = {machine.id: i for i, machine in enumerate(scenario.machines)}
        self._queues: list[deque[tuple[_Progress, int]]] = [deque() for _ in scenario.machines]
        # (finish time, machine) of each running task.
        self._running: list[tuple[float, int]] = []
        self._outcome = Outcome([0.0] * len(scenario.arrivals), [])

    def run(self) -> Outcome:
        self._scheduler.declare(self._scenario.machines)
        for number, arrival in enumerate(self._scenario.arrivals):
            while self._running and self._running[0][0] < arrival.time:
                self._finish_next()
            self._scheduler.submit(arrival)
            self._place(_Progress(number, arrival), arrival.dag.roots, arrival.time)
        while self._running:
            self._finish_next()
        return self._outcome

    def _place(self, workflow: _Progress, ready: list[int], now: float) -> None:
        _, workflow_id, dag = workflow.arrival
        task_ids = [dag.specs[task].id for task in ready]
        for task_id, machine_id in self._scheduler.assign(workflow_id, task_ids, now):
            machine = self._positions[machine_id]
            self._outcome.placements.append(machine)
            self._queues[machine].append((workflow, dag.positions[task_id]))
            if len(self._queues[machine]) == 1:
                self._start_head(machine, now)

    def _start_head(self, machine: int, now: float) -> None:
        workflow, task = self._queues[machine][0]
        seconds = workflow.arrival.dag.workloads[task] / self._scenario.machines[machine].speed
        heappush(self._running, (now + seconds, machine))

    def _finish_next(self) -> None:
        now, machine = heappop(self._running)
        workflow, task = self._queues[machine].popleft()
        if self._queues[machine]:
            self._start_head(machine, now)
        arrived_at, workflow_id, dag = workflow.arrival
        self._scheduler.finish(workflow_id, dag.specs[task].id, now)
        ready = []
        for child in dag.children[task]:
            workflow.blockers[child] -= 1
            if workflow.blockers[child] == 0:
                ready.append(child)
        if ready:
            self._place(workflow, sorted(ready), now)
        workflow.unfinished -= 1
        if workflow.unfinished == 0:
            self._outcome.flowtimes[workflow.number] = now - arrived_at
            if self._on_workflow_done:
                self._on_workflow_done()
