"""The two graphs of RAISE. Nodes are unfinished tasks; arcs are precedence and queue order.

An actor scores a candidate on the graph in which the task has joined that machine's queue. Its two
GAT layers read only two hops around the task, so one `TaskField` holds those hops for all the
candidates. Critics read a `SystemGraph`, in which the task is tied to every candidate's queue.
"""

from typing import NamedTuple

import numpy as np

from service.core.task import Task
from service.policies.arrays import Bools, Floats, Ints, squash
from service.policies.feature_sets import FeatureSet
from service.policies.situation import Situation

# A task attends to this many parents and this many children: those with the longest paths.
MAX_NEIGHBOURS = 4
# The critics' self-attention is quadratic in this.
MAX_SYSTEM_NODES = 32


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


def neighbours(task: Task) -> list[Task]:
    """The tasks that this one attends to, itself first."""
    near = [task]
    for relatives in (task.children, task.parents):
        near += [other for other in relatives[:MAX_NEIGHBOURS] if other.machine or not other.done]
    if task.ahead:
        near.append(task.ahead)
    if task.behind:
        near.append(task.behind)
    return near


def task_field(situation: Situation, features: FeatureSet) -> TaskField:
    numbers: dict[Task, int] = {}
    for task in neighbours(situation.task):
        numbers.setdefault(task, len(numbers))
    tails = _number_tails(situation, numbers)
    one_hop = list(numbers)
    linked = [
        (row, numbers.setdefault(neighbour, len(numbers)))
        for row, task in enumerate(one_hop)
        for neighbour in neighbours(task)
    ]
    earliest = min([candidate.finish for candidate in situation.candidates])
    lateness = [(option.finish - earliest) / situation.unit for option in situation.candidates]
    return TaskField(
        nodes=features.nodes(situation, numbers, situation.unit),
        links=_links(len(one_hop), len(numbers), linked),
        focus_rows=features.focus_rows(situation),
        tails=np.array(tails),
        candidates=features.candidates(situation),
        prior=-squash(np.array(lateness)),
    )


def system_graph(situation: Situation, features: FeatureSet) -> SystemGraph:
    """Keeps the task, the candidates' queue ends, the running tasks, then the nearest to those."""
    numbers = {situation.task: 0}
    tails = _number_tails(situation, numbers)
    for band in situation.pool.fleet.bands:
        for machine in band:
            if machine.queue and len(numbers) < MAX_SYSTEM_NODES // 2:
                numbers.setdefault(machine.queue[0], len(numbers))
    kept = list(numbers)
    linked = [pair for tail in tails for pair in ((0, tail), (tail, 0))]
    for row, task in enumerate(kept):
        for neighbour in neighbours(task):
            if neighbour not in numbers:
                if len(kept) == MAX_SYSTEM_NODES:
                    continue
                numbers[neighbour] = len(kept)
                kept.append(neighbour)
            linked.append((row, numbers[neighbour]))
    links = _links(len(kept), len(kept), linked)
    return SystemGraph(features.nodes(situation, kept, situation.pool.typical_span), links)


def _links(rows: int, columns: int, linked: list[tuple[int, int]]) -> Bools:
    flags = bytearray(rows * columns)
    for row, column in linked:
        flags[row * columns + column] = 1
    return np.ndarray((rows, columns), np.bool_, flags)


def _number_tails(situation: Situation, numbers: dict[Task, int]) -> list[int]:
    return [
        numbers.setdefault((candidate.machine.queue or [situation.task])[-1], len(numbers))
        for candidate in situation.candidates
    ]
