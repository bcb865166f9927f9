"""The two graphs of RAISE. Nodes are unfinished tasks; arcs are precedence and queue order.

An actor scores a candidate on the graph in which the task has joined that machine's queue. Its two
GAT layers read only two hops around the task, so one `TaskField` holds those hops for all the
candidates. Critics read a `SystemGraph`, in which the task is tied to every candidate's queue.
"""

from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from service.core.forecast.table import MAX_SPEED_BANDS
from service.core.task import Task
from service.policies.arrays import Bools, Floats, Ints
from service.policies.features.feature_sets import FeatureSet
from service.policies.features.situation import Situation

# A task attends to this many parents and this many children: those with the longest paths.
MAX_NEIGHBOURS = 4
# The critics' self-attention is quadratic in this.
MAX_SYSTEM_NODES = 32
# A node and all that it attends to.
_MOST_LINKS = 2 * MAX_NEIGHBOURS + 3
_MAX_FIELD_NODES = (_MOST_LINKS + MAX_SPEED_BANDS) * _MOST_LINKS


class TaskField(NamedTuple):
    """Node 0 is the task. The nodes within one hop of it come first."""

    nodes: Floats
    # links[i, j]: node i attends to node j. There is a row for each node within one hop.
    links: Bools
    # For each candidate: node 0's features, the last node in its queue (0 if idle), the features
    # that bypass the graph, and the earliest-finish prior.
    focus_rows: Floats
    tails: Ints
    candidates: Floats
    prior: Floats

    def candidate_links(self) -> Bools:
        """`links` once for each candidate, with the task tied to the end of that queue."""
        each = np.arange(len(self.tails))
        links = np.repeat(self.links[None], len(each), axis=0)
        links[each, 0, self.tails] = links[each, self.tails, 0] = True
        return links

    def candidate_nodes(self) -> Floats:
        nodes = np.repeat(self.nodes[None], len(self.tails), axis=0)
        nodes[:, 0] = self.focus_rows
        return nodes


class SystemGraph(NamedTuple):
    """Node 0 is the task."""

    nodes: Floats
    links: Bools


def task_field(situation: Situation, features: FeatureSet) -> TaskField:
    graph = _Graph(situation, _MAX_FIELD_NODES)
    graph.link_neighbours(until=1)
    tails = graph.add_tails()
    one_hop = len(graph.tasks)
    graph.link_neighbours(until=one_hop)
    count = len(graph.tasks)
    rows = features.nodes(situation, graph.tasks, situation.unit, situation.candidates)
    return TaskField(
        nodes=rows[:count],
        links=graph.links(),
        focus_rows=rows[count:],
        tails=np.array(tails),
        candidates=features.candidates(situation),
        prior=situation.prior,
    )


def system_graph(situation: Situation, features: FeatureSet) -> SystemGraph:
    """Build the critics' graph: the task, the queues' ends, running tasks, and their neighbours."""
    graph = _Graph(situation, MAX_SYSTEM_NODES)
    for tail in graph.add_tails():
        graph.link_to_task(tail)
    busy = filter(None, map(attrgetter("running"), situation.context.table.active_by_band))
    graph.add(map(next, map(iter, busy)), until=MAX_SYSTEM_NODES // 2)
    graph.link_neighbours(until=MAX_SYSTEM_NODES)
    nodes = features.nodes(situation, graph.tasks, situation.typical_span)
    return SystemGraph(nodes, graph.links())


class _Graph:
    """A graph that grows outwards from the task to place, which is node 0, up to `room` nodes."""

    __slots__ = ("_flags", "_linked", "_numbers", "_room", "_situation", "tasks")

    def __init__(self, situation: Situation, room: int) -> None:
        self._situation = situation
        self.tasks = [situation.task]
        self._numbers = {situation.task: 0}
        self._room = room
        self._flags = bytearray(room * min(room, MAX_SYSTEM_NODES))
        # How many of the first nodes have been linked to their neighbours.
        self._linked = 0

    def add(self, more: Iterable[Task], until: int) -> None:
        tasks, numbers = self.tasks, self._numbers
        for task in more:
            if len(tasks) >= until:
                return
            if task not in numbers:
                numbers[task] = len(tasks)
                tasks.append(task)

    def add_tails(self) -> list[int]:
        """Add the last task in each candidate's queue, and return its node. 0 stands for none."""
        self.add(self._situation.tails, self._room)
        return [self._numbers[tail] for tail in self._situation.tails]

    def link_to_task(self, number: int) -> None:
        self._flags[number] = self._flags[number * self._room] = 1

    def link_neighbours(self, until: int) -> None:
        """Link each task to itself, its most urgent relatives, and those beside it in its queue."""
        tasks, numbers, flags, room = self.tasks, self._numbers, self._flags, self._room
        row, count = self._linked, len(tasks)
        timelines, workflow = self._situation.timelines, self._situation.workflow
        while row < until and row < count:
            task, first = tasks[row], row * room
            flags[first + row] = 1
            if task.workflow_id != workflow.id:
                workflow = self._situation.workflow_of(task)
            relatives = *task.children[:MAX_NEIGHBOURS], *task.parents[:MAX_NEIGHBOURS]
            near = [*map(workflow.tasks.__getitem__, relatives)]
            if task.machine_id and len(timelines[task.machine_id].tasks) > 1:
                near += timelines[task.machine_id].neighbours(task)
            for other in near:
                if other in numbers:
                    flags[first + numbers[other]] = 1
                elif count < room and (not other.done or other.machine_id):
                    numbers[other], flags[first + count] = count, 1
                    tasks.append(other)
                    count += 1
            row += 1
        self._linked = row

    def links(self) -> Bools:
        shape = self._linked, len(self.tasks)
        return np.ndarray(shape, np.bool_, self._flags, 0, (self._room, 1)).copy()
