"""Keeps the actors' summaries of tasks' graphs from one cycle to the next."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from service.core.forecast.table import FleetTable
from service.core.task import Task
from service.core.workflow import Workflow
from service.policies.arrays import Bools, Floats
from service.policies.dispatch.descendants import Descendants
from service.policies.ensemble.dispatch_actors import DispatchActors, embed

# Only the tasks on shortlists get one, and most of those are on the next cycle's too.
_GRAPHS_KEPT = 1024


class EmbeddedGraph(NamedTuple):
    nodes: Floats
    links: Bools
    embeddings: Floats
    # Of the workflow's paths, when it was built.
    revision: int


class _Kept(NamedTuple):
    actors: DispatchActors
    work_per_byte: float
    graphs: dict[Task, EmbeddedGraph]


# A graph reads what the machines declare, so it lasts no longer than their table.
_BY_TABLE: WeakKeyDictionary[FleetTable, _Kept] = WeakKeyDictionary()


class Embeddings:
    """One cycle's view. A graph is built again only when something that it reads has changed."""

    def __init__(self, actors: DispatchActors, table: FleetTable, fastest: float) -> None:
        self._layers = actors.graph_layers
        self._table = table
        self._fastest = fastest
        self._builders: dict[tuple[Workflow, int], Descendants] = {}
        kept, work_per_byte = _BY_TABLE.get(table), table.mean_seconds_per_byte * fastest
        if kept is None or kept.actors is not actors or kept.work_per_byte != work_per_byte:
            kept = _BY_TABLE[table] = _Kept(actors, work_per_byte, {})
        self._graphs = kept.graphs

    def of(self, workflow: Workflow, task: Task) -> EmbeddedGraph:
        graph, revision = self._graphs.get(task), workflow.paths.revision
        if graph is None or graph.revision != revision:
            if len(self._graphs) >= _GRAPHS_KEPT:
                self._graphs.clear()
            if (builder := self._builders.get((workflow, revision))) is None:
                builder = Descendants(workflow.tasks, self._table, self._fastest)
                self._builders[workflow, revision] = builder
            nodes, links = builder.graph(task)
            embeddings = embed(self._layers, nodes, links)
            graph = self._graphs[task] = EmbeddedGraph(nodes, links, embeddings, revision)
        return graph
