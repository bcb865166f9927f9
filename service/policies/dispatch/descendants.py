"""The graph that a dispatching actor reads: a task, and what the next two stages will need."""

from collections.abc import Sequence

import numpy as np

from service.core.forecast.table import FleetTable
from service.core.task import Task
from service.policies.arrays import Bools, Doubles, Floats
from service.policies.compiled import compiled
from service.policies.dispatch.features import share
from service.policies.footprints import footprint

NODE_WIDTH = 10
# The most urgent children of the task, and of each of those.
_CHILDREN, _GRANDCHILDREN = 3, 2
MOST_NODES = 1 + _CHILDREN * (1 + _GRANDCHILDREN)
# Of more inputs, the first ones stand for all.
_INPUTS_READ = 8
_FACTS = 9


class Descendants:
    """Builds the graphs of one workflow's tasks, which share many of their nodes."""

    def __init__(self, tasks: Sequence[Task], table: FleetTable, fastest: float) -> None:
        self._tasks = tasks
        self._table = table
        self._work_per_byte = table.mean_seconds_per_byte * fastest
        self._facts: dict[int, tuple[float, ...]] = {}

    def graph(self, task: Task) -> tuple[Floats, Bools]:
        """Return the nodes, with the task and then its children first, and whom those attend to."""
        children = task.children[:_CHILDREN]
        facts = [0.0, *self._about(task.position)]
        for child in children:
            facts += (0.0, *self._about(child))
        for node, child in enumerate(children, 1):
            for grandchild in self._tasks[child].children[:_GRANDCHILDREN]:
                facts += (node, *self._about(grandchild))
        return _graph(np.array(facts, float), 1 + len(children))

    def _about(self, position: int) -> tuple[float, ...]:
        if (facts := self._facts.get(position)) is None:
            task = self._tasks[position]
            need, inputs = self._table.cached(footprint, task.spec.need), task.spec.inputs
            size = 0.0
            if inputs and self._work_per_byte:
                read = inputs[:_INPUTS_READ]
                size = sum([source.size for source in read]) * len(inputs) / len(read)
            facts = self._facts[position] = (
                task.workload,
                task.path_after,
                len(task.parents),
                len(task.children),
                need.width,
                need.exclusivity,
                size * self._work_per_byte,
                task.spec.workload is None,
            )
        return facts


@compiled
def _graph(all_facts: Doubles, one_hop: int) -> tuple[Floats, Bools]:
    count, whole_path = len(all_facts) // _FACTS, all_facts[1] + all_facts[2]
    nodes, links = np.empty((count, NODE_WIDTH), np.float32), np.zeros((one_hop, count), np.bool_)
    for node in range(count):
        facts = all_facts[_FACTS * node : _FACTS * (node + 1)]
        above, workload, after, parents, children, width, exclusivity, fetch, is_guess = facts
        links[int(above), node] = True
        if node < one_hop:
            links[node, node] = True
        values = (
            1.0 if node == 0 else 0.0,
            1.0 if node >= one_hop else 0.0,
            2 * share(workload, max(whole_path - workload, 0.0)),
            2 * share(after, max(whole_path - after, 0.0)),
            2 * share(parents - 1, 3.0),
            2 * share(children - 1, 3.0),
            width,
            2 * exclusivity,
            2 * share(fetch, 0.2 * whole_path),
            is_guess,
        )
        for column, value in enumerate(values):
            nodes[node, column] = value
    return nodes, links
