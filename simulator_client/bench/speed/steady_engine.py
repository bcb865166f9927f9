"""An engine that keeps a pool full, with a line of steady length, on a virtual clock."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from heapq import heappop, heappush, heapreplace
from itertools import count, cycle
from typing import Any, NamedTuple

import numpy as np

from service.core.dag import Dag
from service.core.specs import MachineSpec
from simulator_client.bench.harness.connection import Connection, Request
from simulator_client.files.machines import paper_machines
from simulator_client.replay.pool_client import plain_fields
from simulator_client.workloads.shared_nodes import SITES, shared_nodes
from simulator_client.workloads.sources import DEFAULT_SHAPES, Runtimes, load_workflows

_SEED, _NOISE = 1, 0.3
_SPEEDS = 4
_TASKS_A_CALL = 2000

Body = dict[str, Any]


class Cluster(NamedTuple):
    machines: Sequence[MachineSpec]
    # The workflows that are submitted, in turn.
    dags: list[Dag]


def one_slot_machines(machines: int) -> Cluster:
    """Return the paper's four speeds, and its four shapes of workflow."""
    dags = [dag for _, dag in load_workflows(DEFAULT_SHAPES, Runtimes(), print)]
    return Cluster(paper_machines(_SPEEDS, machines // _SPEEDS), dags)


def shared_machines(machines: int) -> Cluster:
    """Return that many nodes in the proportions of the `lab` site, and its pipelines."""
    lab = SITES["lab"]
    scale = machines / len(lab.machines)
    first, *others = [kind._replace(nodes=max(1, round(scale * kind.nodes))) for kind in lab.kinds]
    first = first._replace(nodes=machines - sum(kind.nodes for kind in others))
    scenario = shared_nodes(_SEED, 1.0, replace(lab, kinds=[first, *others]))
    return Cluster(scenario.machines, [arrival.dag for arrival in scenario.arrivals])


def _as_sent(spec: Any) -> Body:
    fields: Body = plain_fields(spec)
    return fields | {"resources": dict(spec.resources)} if spec.resources else fields


class SteadyEngine:
    """Declares a new pool's machines, and submits a workflow whenever too few tasks wait.

    Run times are off their hints by log-normal noise. Only the time of its calls is counted.
    """

    def __init__(self, connection: Connection, cluster: Cluster, waiting: int) -> None:
        self._connection = connection
        self._target = waiting
        self._speeds = {machine.id: machine.speed or 1.0 for machine in cluster.machines}
        self._dags = cycle([(dag, [*map(_as_sent, dag.specs)]) for dag in cluster.dags])
        self._ids = (f"w{number}" for number in count())
        self._noise = _noise()
        # For each running workflow: its graph, and how many parents each task still waits for.
        self._workflows: dict[str, tuple[Dag, dict[int, int]]] = {}
        self._finishes: list[tuple[float, str, int]] = []
        self._now, self._cursor = 0.0, 0
        self.waiting = self.finished = 0
        self.seconds = 0.0
        self._declare([*map(_as_sent, cluster.machines)])
        self.top_up()

    def top_up(self) -> None:
        while self.waiting < self._target:
            self._exchange([], *self._new_workflows())

    def report(self, completions: int = 1, with_workflows: bool = False) -> int:
        """Send the next completions and the tasks that they make ready. Return how many start."""
        events, ready = list[Body](), list[Body]()
        for _ in range(min(completions, len(self._finishes))):
            self._now, workflow_id, position = heappop(self._finishes)
            dag, blockers = self._workflows[workflow_id]
            task = {"workflow_id": workflow_id, "task_id": dag.specs[position].id}
            events.append({"type": "task_finished", **task, "time": self._now})
            for child in dag.children[position]:
                blockers[child] -= 1
                if not blockers[child]:
                    ready.append({"workflow_id": workflow_id, "task_id": dag.specs[child].id})
            del blockers[position]
            if not blockers:
                del self._workflows[workflow_id]
        self.finished += len(events)
        workflows, roots = list[Body](), list[Body]()
        if with_workflows:
            workflows, roots = self._new_workflows(len(events) - len(ready))
        return self._exchange(events, workflows, ready + roots)

    def _new_workflows(self, leaving: int = 0) -> tuple[list[Body], list[Body]]:
        """Return enough workflows to fill the line once that many have left, and their roots."""
        workflows, roots = list[Body](), list[Body]()
        while self.waiting + len(roots) < self._target + leaving:
            workflow_id, (dag, tasks) = next(self._ids), next(self._dags)
            self._workflows[workflow_id] = dag, dict(enumerate(map(len, dag.parents)))
            workflows.append({"id": workflow_id, "tasks": tasks, "time": self._now})
            roots += [{"workflow_id": workflow_id, "task_id": dag.specs[n].id} for n in dag.roots]
            if len(roots) >= _TASKS_A_CALL:
                break
        return workflows, roots

    def _declare(self, machines: list[Body]) -> None:
        self._post("/machines", machines=machines, clock="virtual", time=0)

    def _exchange(self, events: list[Body], workflows: list[Body], ready: list[Body]) -> int:
        parts = {"workflows": workflows, "events": events, "ready": ready}
        given = {name: part for name, part in parts.items() if part}
        answer = self._post("/dispatch", **given, after=self._cursor, time=self._now)
        self._cursor = answer["cursor"]
        for assignment in answer["assignments"]:
            self._start(assignment, self._now)
        self.waiting += len(ready) - len(answer["assignments"])
        return len(answer["assignments"])

    def _start(self, assignment: Body, start: float) -> float:
        """Note when the task will finish, and return that."""
        dag = self._workflows[assignment["workflow_id"]][0]
        position = dag.positions[assignment["task_id"]]
        work = dag.workloads[position] * next(self._noise)
        finish = start + work / self._speeds[assignment["machine_id"]]
        heappush(self._finishes, (finish, assignment["workflow_id"], position))
        return finish

    def _post(self, path: str, **body: object) -> Any:
        self.last_request = request = Request.of(path, **body)
        started = time.perf_counter()
        answer = self._connection.call(request)
        self.seconds += time.perf_counter() - started
        return json.loads(answer)


class QueueingEngine(SteadyEngine):
    """The same work through the first release's routes, where tasks wait on one-slot machines.

    With `in_batches`, it asks for all ready tasks in one call, and otherwise for one at a time.
    """

    def __init__(
        self, connection: Connection, cluster: Cluster, waiting: int, in_batches: bool
    ) -> None:
        self._in_batches = in_batches
        self._free_at = {machine.id: [0.0] * machine.slots for machine in cluster.machines}
        self._slots = sum(machine.slots for machine in cluster.machines)
        super().__init__(connection, cluster, waiting)

    def _exchange(self, events: list[Body], workflows: list[Body], ready: list[Body]) -> int:
        for workflow in workflows:
            self._post("/workflows", **workflow)
        if events:
            self._post("/events", events=events)
        if self._in_batches and ready:
            placed = self._post("/assign/batch", tasks=ready, time=self._now)["assignments"]
        else:
            placed = [self._post("/assign", **task, time=self._now) for task in ready]
        for assignment in placed:
            slots = self._free_at[assignment["machine_id"]]
            heapreplace(slots, self._start(assignment, max(self._now, slots[0])))
        self.waiting = len(self._finishes) - self._slots
        return len(placed)


def _noise() -> Iterator[float]:
    rng = np.random.default_rng(_SEED)
    while True:
        yield from rng.lognormal(0, _NOISE, 1000).tolist()
