"""The machines as they really are, whatever the scheduler believes."""

from __future__ import annotations

import random
from collections import deque
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from math import inf

from service.core.specs import MachineSpec, TaskSpec
from service.simulation.scenario import Arrival, Scenario

# How much of a task's run time a broken machine takes to fail it.
_BROKEN_SHARE = 0.01


class WorkflowRun:
    """The engine's own record of a workflow. Tasks are known by position."""

    def __init__(self, number: int, arrival: Arrival) -> None:
        self.number = number
        self.arrival = arrival
        self.id = arrival.workflow_id
        self.dag = arrival.dag
        self.blockers = [len(parents) for parents in self.dag.parents]
        # Each task's attempt that is under way, and its attempt that succeeded.
        self.jobs: dict[int, Job] = {}
        self.results: dict[int, Job] = {}
        self.cancelled = False


@dataclass(slots=True, eq=False)
class Job:
    """One attempt at a task."""

    workflow: WorkflowRun
    task: int
    node: Node
    assignment_id: str | None
    start: float | None = None
    end: float = inf
    fails: bool = False

    @property
    def spec(self) -> TaskSpec:
        return self.workflow.dag.specs[self.task]


class Node:
    def __init__(self, spec: MachineSpec, position: int, speed: float) -> None:
        self.spec = spec
        self.position = position
        self.speed = speed
        self.draining = self.lost = self.broken = False
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []


class Cluster:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._luck = random.Random(scenario.seed)
        self.nodes: dict[str, Node] = {}
        self._ends: list[tuple[float, int, int, Job]] = []
        self._starts = count()
        for spec in scenario.machines:
            self.join(spec)

    def join(self, spec: MachineSpec) -> None:
        known = self.nodes.get(spec.id)
        if known and not known.lost:
            known.spec, known.draining = spec, False
        else:
            position = known.position if known else len(self.nodes)
            self.nodes[spec.id] = Node(spec, position, self._scenario.true_speed(spec))

    @property
    def next_end(self) -> float:
        while self._ends and self._ends[0][3].end == inf:
            heappop(self._ends)
        return self._ends[0][0] if self._ends else inf

    def enqueue(self, job: Job, now: float) -> None:
        job.node.waiting.append(job)
        self.start_waiting(job.node, now)

    def end_next(self) -> Job:
        """End the next job and return it. Of those that end together, the first machine's goes."""
        now, _, _, job = heappop(self._ends)
        job.node.running.remove(job)
        self.start_waiting(job.node, now)
        return job

    def clear(self, node: Node) -> list[Job]:
        dropped = [*node.running, *node.waiting]
        node.running, node.waiting = [], deque()
        for job in dropped:
            job.end = inf
        return dropped

    def start_waiting(self, node: Node, now: float) -> None:
        free = node.spec.slots - sum(job.spec.slots for job in node.running)
        while node.waiting and node.waiting[0].spec.slots <= free:
            job = node.waiting.popleft()
            free -= job.spec.slots
            seconds = job.workflow.arrival.true_dag.workloads[job.task] / node.speed
            if job.spec.inputs:
                seconds += self._transfer_seconds(job)
            if node.broken:
                job.fails, seconds = True, seconds * _BROKEN_SHARE
            elif self._scenario.failure_rate and self._luck.random() < self._scenario.failure_rate:
                job.fails, seconds = True, seconds * self._luck.random()
            job.start, job.end = now, now + seconds
            node.running.append(job)
            heappush(self._ends, (job.end, node.position, next(self._starts), job))

    def _transfer_seconds(self, job: Job) -> float:
        seconds = 0.0
        for source in job.spec.inputs:
            if source.task_id is None:
                holder = self.nodes.get(source.machine_id or "")
            else:
                result = job.workflow.results.get(job.workflow.dag.positions[source.task_id])
                holder = result.node if result else None
            seconds += job.node.spec.seconds_to_fetch(source.size, holder.spec if holder else None)
        return seconds
