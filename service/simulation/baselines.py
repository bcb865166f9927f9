"""Four schedulers in common use, simulated outside the service and given the true values.

Each takes the ready tasks by priority and then oldest first, and starts a task only where it has
room. They differ in the machine that they pick, and in whether the oldest task keeps its turn.
"""

from bisect import insort
from collections.abc import Callable, Iterator, Sequence
from heapq import heapify, heappop, heapreplace
from itertools import count
from typing import NamedTuple

from service.core.dag import Dag
from service.core.resources import MEMORY, amount_of
from service.core.specs import MachineSpec, Need, TaskSpec
from service.core.task import TaskKey
from service.scheduling.filters import can_run
from service.simulation.cluster import Job, Node, Room
from service.simulation.engines.base import Engine, Offer
from service.simulation.scenario import Arrival, Outcome, Scenario


def _free_share(node: Node) -> float:
    memory = amount_of(node.spec.resources, MEMORY)
    free_memory = node.room.resources.get(MEMORY, 0.0) / memory if memory else 0.0
    return node.room.slots / node.spec.slots + free_memory


class _Baseline(NamedTuple):
    # Of the nodes with room, the first that has the most of this is picked.
    merit: Callable[[Node], float]
    reserves: bool = False


BASELINES = {
    "first-fit": _Baseline(lambda _: 0.0),
    "spread": _Baseline(_free_share),
    "fastest-fit": _Baseline(lambda node: node.speed),
    "easy-backfill": _Baseline(lambda _: 0.0, reserves=True),
}


def run_baseline(
    scenario: Scenario, name: str, on_workflow_done: Callable[[], None] | None = None
) -> Outcome:
    """Run the scenario under a baseline. It asks no service, so an outage means nothing to it."""
    return _BaselineEngine(scenario, BASELINES[name]).run(on_workflow_done)


def times_alone(scenario: Scenario, numbers: Sequence[int]) -> list[float]:
    """Return these workflows' flowtimes, each alone on the idle cluster under `fastest-fit`."""
    arrivals = [scenario.arrivals[number] for number in numbers]
    seconds: dict[Dag, float] = {}
    for dag in dict.fromkeys(arrival.true_dag for arrival in arrivals):
        alone = Scenario(scenario.machines, [Arrival(0.0, "alone", dag)], scenario.true_speeds)
        seconds[dag] = run_baseline(alone, "fastest-fit").mean_flowtime
    return [seconds[arrival.true_dag] for arrival in arrivals]


class _Waiting(NamedTuple):
    """A ready task. These sort in the order of their turns."""

    rank: float
    number: int
    key: TaskKey
    offer: Offer


class _Group:
    """The ready tasks that have one need, in the order of their turns."""

    def __init__(self, spec: TaskSpec) -> None:
        self.spec = spec
        self.tasks: list[_Waiting] = []
        # The nodes that could ever run them. None until it is worked out.
        self.nodes: list[Node] | None = None


class _Reservation(NamedTuple):
    node: Node
    start: float
    # What will be free there at that time, beside the task that it is for.
    spare: Room


class _BaselineEngine(Engine):
    def __init__(self, scenario: Scenario, baseline: _Baseline) -> None:
        super().__init__(scenario)
        self._baseline = baseline
        self._groups: dict[Need, _Group] = {}
        self._numbers = count()
        self._has_news = False

    def _after_event(self, now: float) -> None:
        self._has_news = True

    def _on_join(self, machines: list[MachineSpec], now: float) -> None:
        for group in self._groups.values():
            group.nodes = None

    def _on_ready(self, key: TaskKey, offer: Offer) -> None:
        workflow, task = offer
        spec = workflow.dag.specs[task]
        group = self._groups.get(spec.need) or self._groups.setdefault(spec.need, _Group(spec))
        insort(group.tasks, _Waiting(-workflow.arrival.priority, next(self._numbers), key, offer))

    def _end_instant(self, now: float) -> bool:
        had_news, self._has_news = self._has_news, False
        if had_news and self._ready:
            self._place(now)
        return had_news

    def _place(self, now: float) -> None:
        reservation = None
        # Each group's next task. A group that has room nowhere is passed over whole.
        turns = [(group.tasks[0], 0, group) for group in self._groups.values()]
        heapify(turns)
        while turns:
            waiting, index, group = turns[0]
            if self._ready.get(waiting.key) is not waiting.offer:
                del group.tasks[index]
            elif not (nodes := [n for n in self._nodes_for(group) if n.room.fits(group.spec)]):
                if self._baseline.reserves and not reservation:
                    reservation = self._reserve(group)
                heappop(turns)
                continue
            elif self._start(waiting, nodes, reservation, now):
                del group.tasks[index]
            else:
                index += 1
            if index < len(group.tasks):
                heapreplace(turns, (group.tasks[index], index, group))
                continue
            heappop(turns)
            if not group.tasks:
                del self._groups[group.spec.need]

    def _nodes_for(self, group: _Group) -> Iterator[Node]:
        if group.nodes is None:
            group.nodes = [n for n in self._cluster.nodes.values() if can_run(group.spec, n.spec)]
        return (node for node in group.nodes if node.takes_work)

    def _start(
        self, waiting: _Waiting, nodes: list[Node], reservation: _Reservation | None, now: float
    ) -> bool:
        """Start the task on the best of these nodes where it cannot delay the reservation."""
        workflow, task = waiting.offer
        spec, outlasts = workflow.dag.specs[task], False
        if reservation and reservation.node in nodes:
            end = now + self._cluster.run_time(workflow, task, reservation.node, now)
            outlasts = end > reservation.start
            if outlasts and not reservation.spare.fits(spec):
                nodes.remove(reservation.node)
        if not nodes:
            return False
        node = max(nodes, key=self._baseline.merit)
        if reservation and outlasts and node is reservation.node:
            reservation.spare.take(spec)
        self._cluster.start(self._take(waiting.key, node, None, None), now)
        return True

    def _reserve(self, group: _Group) -> _Reservation | None:
        """Reserve the room that comes free first for the group's next task."""
        options = (_first_room(node, group.spec) for node in self._nodes_for(group))
        return min(options, key=lambda option: option.start, default=None)


def _first_room(node: Node, spec: TaskSpec) -> _Reservation:
    room, start = Room(node.spec, node.running), 0.0
    jobs: list[Job] = sorted(node.running, key=lambda job: job.end)
    for job in jobs:
        if job.end > start and room.fits(spec):
            break
        room.take(job.spec, -1)
        start = job.end
    room.take(spec)
    return _Reservation(node, start, room)
