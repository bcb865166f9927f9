"""What the dispatching actors make of one cycle: each task's sort keys and machine scores.

A sort key and a ballot are each one compiled call. Facts go in as plain tuples, since Numba takes
longer to recognise a named tuple than to run the actors.
"""

from functools import cached_property
from math import inf
from zlib import crc32

import numpy as np

from service.core.placement import Option, PlacementContext
from service.core.pool import Pool
from service.core.task import Task
from service.core.workflow import Workflow
from service.policies.architecture import COST_TEMPERATURE
from service.policies.arrays import Doubles, Floats, Ints
from service.policies.compiled import compiled
from service.policies.dispatch.candidates import candidate_rows
from service.policies.dispatch.costs import TaskFacts, TurnFacts, cost_terms
from service.policies.dispatch.facts import CycleFacts, next_tasks, pool_facts, turn_facts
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
    machine_costs,
    sort_keys,
)
from service.policies.ensemble.embeddings import EmbeddedGraph, Embeddings
from service.policies.features.feature_sets import FEATURE_SETS
from service.policies.features.graphs import SystemGraph, TaskField, system_graph
from service.policies.features.layouts import LAYOUTS
from service.policies.features.situation import Situation
from service.policies.features.transition import Timing, Transition

_Facts = tuple[float, ...]


class Ballot:
    """One task's candidates, the first of which is the rule's choice, and the actors' costs."""

    def __init__(
        self,
        context: PlacementContext,
        graph: EmbeddedGraph,
        rows: Ints,
        features: Floats,
        candidates: Floats,
        costs: Floats,
    ) -> None:
        self.rows: list[int] = rows.tolist()
        # As [actor, candidate].
        self.costs = costs
        self._context = context
        self._graph = graph
        self._features = features
        self._candidates = candidates

    @property
    def options(self) -> tuple[Option, ...]:
        return tuple(map(self._context.option, self.rows))

    def scores(self) -> Floats:
        scores: Floats = np.log(self.costs)
        scores /= -COST_TEMPERATURE
        return scores

    @cached_property
    def field(self) -> TaskField:
        """The actors' inputs, as training and the critics read them."""
        count, nodes = len(self.rows), self._graph.nodes
        candidates, prior = _training_inputs(self._features, self._candidates)
        focus_rows, tails = nodes[:1].repeat(count, axis=0), np.zeros(count, np.int64)
        return TaskField(nodes, self._graph.links, focus_rows, tails, candidates, prior)

    @cached_property
    def system(self) -> SystemGraph:
        return system_graph(self._situation, FEATURE_SETS["default"])

    def transition(self, action: int, votes: list[int]) -> Transition:
        situation, option = self._situation, self._context.option(self.rows[action])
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
    """It lasts for one cycle."""

    def __init__(self, actors: DispatchActors, pool: Pool, now: float) -> None:
        self._actors = actors
        self._pool = pool
        self._now = now
        self._facts = CycleFacts(pool, now)

    def sort_key(self, workflow: Workflow, task: Task) -> float:
        """Return the median of the actors' keys, which is how a majority settles on a number."""
        actors, about = self._actors, self._facts.of_task(workflow, task)
        embeddings = self._embeddings.of(workflow, task).embeddings
        return _median_key(
            actors.order_first, actors.order_second, embeddings, about[:], self._pool_facts
        )

    def ballot(self, context: PlacementContext) -> Ballot:
        actors, about = self._actors, self._facts.of_task(context.workflow, context.task)
        graph = self._embeddings.of(context.workflow, context.task)
        scored = _score_candidates(
            actors.machine_first,
            actors.machine_second,
            graph.embeddings,
            about[:],
            turn_facts(context, about)[:],
            self._pool_facts,
            self._facts.of_machines(context),
            next_tasks(context),
        )
        return Ballot(context, graph, *scored)

    @cached_property
    def _pool_facts(self) -> _Facts:
        return pool_facts(self._pool, self._now)[:]

    @cached_property
    def _embeddings(self) -> Embeddings:
        table = self._pool.forecast.table(self._now)
        return Embeddings(self._actors, table, self._pool.fleet.fastest)


@compiled
def _median_key(
    first: Floats, second: Floats, embeddings: Floats, of_task: _Facts, of_pool: _Facts
) -> float:
    task, pool = TaskFacts(*of_task), PoolFacts(*of_pool)
    keys = sort_keys(first, second, embeddings, describe_task(task, pool), task, pool.typical_span)
    # Sorted by hand, since NumPy's median takes seconds to compile.
    for end in range(len(keys)):
        if not np.isfinite(keys[end]):
            raise FloatingPointError("the model gave a sort key that is not finite")
        for place in range(end, 0, -1):
            low, high = keys[place - 1], keys[place]
            keys[place - 1], keys[place] = min(low, high), max(low, high)
    return float(keys[(len(keys) - 1) // 2] + keys[len(keys) // 2]) / 2


@compiled
def _score_candidates(
    first: Floats,
    second: Floats,
    embeddings: Floats,
    of_task: _Facts,
    of_turn: _Facts,
    of_pool: _Facts,
    machines: Doubles,
    upcoming: Doubles,
) -> tuple[Ints, Floats, Floats, Floats]:
    """Return the candidates' rows, the task's features and theirs, and the actors' costs."""
    task, turn, pool = TaskFacts(*of_task), TurnFacts(*of_turn), PoolFacts(*of_pool)
    terms = cost_terms(task, turn, machines)
    rows = candidate_rows(task, turn, machines, terms)
    features, spans = describe_task(task, pool), look_ahead(turn, machines, rows, upcoming)
    candidates = describe_candidates(task, turn, pool, machines, terms, rows, spans)
    costs = machine_costs(first, second, embeddings, features, candidates)
    for cost in costs.flat:
        if not 0 < cost < inf:
            raise FloatingPointError("the model gave a score that is not finite")
    return rows, features, candidates, costs


@compiled
def _training_inputs(features: Floats, candidates: Floats) -> tuple[Floats, Floats]:
    """Return the `candidates` and the `prior` of a `TaskField`."""
    count, width = candidates.shape
    inputs, prior = (
        np.empty((count, len(features) + width), np.float32),
        np.empty(count, np.float32),
    )
    for place in range(count):
        for column in range(len(features)):
            inputs[place, column] = features[column]
        for column in range(width):
            value = candidates[place, column]
            is_term = column >= CANDIDATE_FEATURES
            inputs[place, len(features) + column] = np.log1p(value) if is_term else value
        rules_cost = candidates[place, CANDIDATE_FEATURES : CANDIDATE_FEATURES + RULES_TERMS].sum()
        prior[place] = -np.log(rules_cost + np.float32(LEAST_COST))
    return inputs, prior
