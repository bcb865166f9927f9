"""The machines as they really are, whatever the scheduler believes."""

from __future__ import annotations

import random
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from math import inf

from service.core.files import FileKey, distinct, file_key
from service.core.resources import Totals, covers
from service.core.specs import Input, MachineSpec, TaskSpec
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
    # The indices of its devices.
    gpus: tuple[int, ...] = ()
    start: float | None = None
    end: float = inf
    fails: bool = False

    @property
    def spec(self) -> TaskSpec:
        return self.workflow.dag.specs[self.task]


class Room:
    """The slots and resources that are free on a machine."""

    def __init__(self, spec: MachineSpec, held_by: Iterable[Job] = ()) -> None:
        self.slots = spec.slots
        self.resources = Totals(spec.resources)
        for job in held_by:
            self.take(job.spec)

    def fits(self, task: TaskSpec) -> bool:
        return task.slots <= self.slots and (
            not task.resources or covers(self.resources, task.resources)
        )

    def take(self, task: TaskSpec, sign: int = 1) -> None:
        """Take the task's room, or with a sign of -1 give it back."""
        self.slots -= sign * task.slots
        if task.resources:
            self.resources.add(task.resources, -sign)


class Node:
    def __init__(self, spec: MachineSpec, position: int, speed: float) -> None:
        self.spec = spec
        self.position = position
        self.speed = speed
        self.draining = self.lost = self.broken = False
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        # Beside the running jobs.
        self.room = Room(spec)
        # When each named file is there.
        self.files: dict[FileKey, float] = {}

    @property
    def takes_work(self) -> bool:
        return not (self.lost or self.draining)

    def can_start(self, job: Job) -> bool:
        """Say whether the job's slots, resources and own devices are free."""
        if not self.room.fits(job.spec):
            return False
        return not job.gpus or not any(i in job.gpus for each in self.running for i in each.gpus)

    def least_used_gpus(self, count: int) -> tuple[int, ...]:
        if not count:
            return ()
        users = Counter(index for job in (*self.running, *self.waiting) for index in job.gpus)
        return tuple(sorted(sorted(range(self.spec.gpu_count), key=users.__getitem__)[:count]))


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
            known.spec, known.draining, known.room = spec, False, Room(spec, known.running)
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
        job.node.room.take(job.spec, -1)
        self.start_waiting(job.node, now)
        return job

    def clear(self, node: Node) -> list[Job]:
        dropped = [*node.running, *node.waiting]
        node.running, node.waiting, node.room = [], deque(), Room(node.spec)
        node.files = {}
        for job in dropped:
            job.end = inf
        return dropped

    def start_waiting(self, node: Node, now: float) -> None:
        while node.waiting and node.can_start(node.waiting[0]):
            self.start(node.waiting.popleft(), now)

    def start(self, job: Job, now: float) -> None:
        node, seconds = job.node, self.run_time(job.workflow, job.task, job.node, now)
        fetched_by = now + self._transfer_seconds(job.workflow, job.spec.inputs, node, now)
        if node.broken:
            job.fails, seconds = True, seconds * _BROKEN_SHARE
        elif (pair := (job.spec.type, node.spec.id)) in self._scenario.fails_after:
            job.fails, seconds = True, self._scenario.fails_after[pair]
        elif self._scenario.failure_rate and self._luck.random() < self._scenario.failure_rate:
            job.fails, seconds = True, seconds * self._luck.random()
        job.start, job.end = now, now + seconds
        for source in job.spec.inputs if fetched_by <= job.end else ():
            if source.id is not None:
                node.files.setdefault(file_key(job.workflow.id, source), fetched_by)
        node.running.append(job)
        node.room.take(job.spec)
        heappush(self._ends, (job.end, node.position, next(self._starts), job))

    def run_time(self, workflow: WorkflowRun, task: int, node: Node, now: float) -> float:
        """Return how long the task would hold the node, with the transfer of its inputs."""
        spec, speed = workflow.dag.specs[task], node.speed
        if self._scenario.speedups:
            speed *= self._scenario.speedups.get((spec.type, node.spec.id), 1.0)
        seconds = workflow.arrival.true_dag.workloads[task] / speed + self._scenario.startup_seconds
        return seconds + self._transfer_seconds(workflow, spec.inputs, node, now)

    def _transfer_seconds(
        self, workflow: WorkflowRun, inputs: Sequence[Input], node: Node, now: float
    ) -> float:
        seconds = 0.0
        for source in distinct(inputs) if inputs else ():
            if source.id is not None and (key := file_key(workflow.id, source)) in node.files:
                seconds = max(seconds, node.files[key] - now)
                continue
            if source.task_id is None:
                holder = self.nodes.get(source.machine_id or "")
            else:
                result = workflow.results.get(workflow.dag.positions[source.task_id])
                holder = result.node if result else None
            seconds += node.spec.seconds_to_fetch(source.size, holder.spec if holder else None)
        return seconds
