"""What the dispatching actors make of one cycle: each task's sort keys and machine scores."""

from functools import cached_property
from typing import NamedTuple
from zlib import crc32

import numpy as np

from service.core.placement import PlacementContext
from service.core.pool import Pool
from service.core.task import Task
from service.core.workflow import Workflow
from service.policies.architecture import COST_TEMPERATURE
from service.policies.arrays import Bools, Doubles, Floats, Ints
from service.policies.dispatch import facts
from service.policies.dispatch.candidates import candidate_rows
from service.policies.dispatch.costs import TaskFacts, cost_terms
from service.policies.dispatch.descendants import Descendants
from service.policies.dispatch.features import (
    CANDIDATE_FEATURES,
    RULES_TERMS,
    PoolFacts,
    describe_candidates,
    describe_task,
)
from service.policies.dispatch.lookahead import look_ahead
from service.policies.ensemble.dispatch_actors import (
    LEAST_COST,
    DispatchActors,
    embed,
    machine_costs,
    sort_keys,
)
from service.policies.features.feature_sets import FEATURE_SETS
from service.policies.features.graphs import SystemGraph, TaskField, system_graph
from service.policies.features.layouts import LAYOUTS
from service.policies.features.situation import Situation
from service.policies.features.transition import Timing, Transition


class _Graph(NamedTuple):
    nodes: Floats
    links: Bools
    embeddings: Floats


class Ballot:
    """One task's candidates, the first of which is the rule's choice, and the actors' scores."""

    def __init__(
        self,
        context: PlacementContext,
        rows: Ints,
        graph: _Graph,
        features: Floats,
        candidates: Floats,
        costs: Floats,
    ) -> None:
        self.rows = rows
        self.options = tuple(map(context.option, rows.tolist()))
        self.scores: Floats = np.log(costs)
        self.scores /= -COST_TEMPERATURE
        self._context = context
        self._graph = graph
        self._features = features
        self._candidates = candidates

    @cached_property
    def field(self) -> TaskField:
        """The actors' inputs, as training and the critics read them."""
        count, (nodes, links, _) = len(self.rows), self._graph
        own, terms = np.hsplit(self._candidates, [CANDIDATE_FEATURES])
        shared = np.broadcast_to(self._features, (count, len(self._features)))
        return TaskField(
            nodes=nodes,
            links=links,
            focus_rows=nodes[:1].repeat(count, axis=0),
            tails=np.zeros(count, np.int64),
            candidates=np.concatenate([shared, own, np.log1p(terms)], axis=1),
            prior=-np.log(terms[:, :RULES_TERMS].sum(axis=1) + np.float32(LEAST_COST)),
        )

    @cached_property
    def system(self) -> SystemGraph:
        return system_graph(self._situation, FEATURE_SETS["default"])

    def transition(self, action: int, votes: list[int]) -> Transition:
        situation, option = self._situation, self.options[action]
        delay, workflow = situation.delay(option), crc32(situation.workflow.id.encode())
        return Transition(
            feature_set=LAYOUTS["dispatch"].stored_name,
            field=self.field,
            system=self.system,
            action=action,
            votes=tuple(votes),
            delay=delay,
            total_flowtime=situation.pool.total_flowtime,
            typical_span=situation.typical_span,
            timing=Timing(situation.now, workflow, situation.projected_finish + delay),
        )

    def starts_now(self, action: int) -> bool:
        assert self._context.turn
        return bool(self._context.turn.permitted[self.rows[action]])

    @cached_property
    def _situation(self) -> Situation:
        return Situation(self._context)


class CycleScores:
    """It lasts for one cycle, during which no estimate changes."""

    def __init__(self, actors: DispatchActors, pool: Pool, now: float) -> None:
        self._actors = actors
        self._pool = pool
        self._now = now
        self._descendants: dict[Workflow, Descendants] = {}
        self._graphs: dict[Task, _Graph] = {}
        # Each task's facts and features, and the pool's count of assignments when they were read.
        self._described: dict[Task, tuple[int, TaskFacts, Floats]] = {}

    def sort_keys(self, workflow: Workflow, task: Task) -> Doubles:
        actors, (about, features) = self._actors, self._describe(workflow, task)
        embeddings, span = self._graph(workflow, task).embeddings, self._pool_facts.typical_span
        return sort_keys(actors.order_first, actors.order_second, embeddings, features, about, span)

    def ballot(self, context: PlacementContext) -> Ballot:
        about, features = self._describe(context.workflow, context.task)
        turn, machines = facts.turn_facts(context, about), facts.machine_columns(context)
        facts.add_room(machines, context)
        terms = cost_terms(about, turn, machines)
        rows = candidate_rows(about, turn, machines, terms)
        spans = look_ahead(turn, machines, rows, facts.next_tasks(context))
        candidates = describe_candidates(
            about, turn, self._pool_facts, machines, terms, rows, spans
        )
        actors, graph = self._actors, self._graph(context.workflow, context.task)
        costs = machine_costs(
            actors.machine_first, actors.machine_second, graph.embeddings, features, candidates
        )
        return Ballot(context, rows, graph, features, candidates, costs)

    @cached_property
    def _pool_facts(self) -> PoolFacts:
        return facts.pool_facts(self._pool, self._now)

    def _describe(self, workflow: Workflow, task: Task) -> tuple[TaskFacts, Floats]:
        known, count = self._described.get(task), self._pool.assignment_count
        if known is None or known[0] != count:
            about = facts.task_facts(self._pool, workflow, task, self._now)
            known = self._described[task] = count, about, describe_task(about, self._pool_facts)
        return known[1:]

    def _graph(self, workflow: Workflow, task: Task) -> _Graph:
        if (graph := self._graphs.get(task)) is None:
            if workflow not in self._descendants:
                table, fastest = self._pool.forecast.table(self._now), self._pool.fleet.fastest
                self._descendants[workflow] = Descendants(workflow.tasks, table, fastest)
            nodes, links = self._descendants[workflow].graph(task)
            embeddings = embed(self._actors.graph_layers, nodes, links)
            graph = self._graphs[task] = _Graph(nodes, links, embeddings)
        return graph
