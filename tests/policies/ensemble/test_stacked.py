"""The path that serves, held to the PyTorch Geometric modules."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from service.models.profiles import PROFILES
from service.policies.ensemble.batches import ActorBatch, ActorGraphs, CriticBatch, CriticGraph
from service.policies.ensemble.kernels import linear_relu
from service.policies.ensemble.networks import weights_of
from service.policies.ensemble.stacked import StackedActors, StackedCritics
from service.policies.features.feature_sets import FEATURE_SETS
from service.policies.features.graphs import (
    MAX_NEIGHBOURS,
    MAX_SYSTEM_NODES,
    system_graph,
    task_field,
)
from service.policies.features.situation import Situation
from service.policies.features.transition import Transition
from service.policies.rules import EFT
from service.simulation.in_process import simulate
from simulator_client.files.machines import paper_machines
from support.builders import Spy, context_for, dag, pool_with, scrambled_networks, stream


def whole_graph(situation, features, number):
    """Appendix C's graph for one candidate, with every unfinished task in the pool."""
    pool, focus = situation.pool, situation.task
    tasks = [t for workflow in pool.running.values() for t in workflow.tasks if not t.done]
    node = {task: i for i, task in enumerate(tasks)}
    edges = {(i, i) for i in range(len(tasks))}
    for task in tasks:
        workflow = pool.running[task.workflow_id]
        for relatives in (workflow.parents_of(task), workflow.children_of(task)):
            edges |= {(node[t], node[task]) for t in relatives[:MAX_NEIGHBOURS] if t in node}
    for machine in pool.fleet.machines:
        queue = [node[task] for task in machine.queue]
        if machine is situation.candidates[number].machine:
            queue.append(node[focus])
        edges |= {*pairwise(queue), *pairwise(reversed(queue))}
    rows = features.nodes(situation, tasks, situation.unit, situation.candidates)
    nodes = rows[: len(tasks)]
    nodes[node[focus]] = rows[len(tasks) + number]
    return torch.tensor(nodes), torch.tensor(sorted(edges)).T, node[focus]


@pytest.fixture(
    scope="module", params=[name for name in PROFILES if PROFILES[name].part == "assign"]
)
def case(request):
    """Networks, and states of a busy pool: each as a field, a system graph and whole graphs."""
    architecture = PROFILES[request.param].architecture
    features, states = FEATURE_SETS[architecture.features], []

    def look(context, _):
        if context.pool.assignment_count % 23 == 0:
            situation = Situation(context)
            whole = [whole_graph(situation, features, n) for n in range(len(situation.candidates))]
            states.append(
                (task_field(situation, features), system_graph(situation, features), whole)
            )

    simulate(stream(14, rate=60, pool=paper_machines(4, 3)), Spy(EFT, look))
    tails = np.concatenate([field.tails for field, _, _ in states])
    assert 0 < np.count_nonzero(tails) < len(tails), "both idle and busy candidates"
    return scrambled_networks(architecture), states


@torch.no_grad()
def test_two_hops_give_the_scores_of_the_whole_graph(case):
    networks, states = case
    stacked = StackedActors(networks.architecture, weights_of(networks))
    for field, _, whole in states:
        expected = np.zeros((len(networks.actors), len(whole)))
        for row, actor in enumerate(networks.actors):
            for column, (nodes, edges, focus) in enumerate(whole):
                embedding = actor.gat2(actor.gat1(nodes, edges).relu(), edges).relu()[focus]
                learned = actor.head(torch.cat([embedding, torch.tensor(field.candidates[column])]))
                expected[row, column] = actor.prior_weight * field.prior[column] + learned.item()
        assert np.ptp(expected, axis=1).min() > 0
        np.testing.assert_allclose(stacked.scores(field), expected, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_training_batches_give_the_scores_that_serve(case):
    networks, states = case
    stacked = StackedActors(networks.architecture, weights_of(networks))
    batch = ActorBatch.of([ActorGraphs.of(field) for field, _, _ in states])
    expected = torch.stack([actor(batch) for actor in networks.actors], dim=1)
    served = np.stack([stacked.scores(field) for field, _, _ in states])
    np.testing.assert_allclose(served, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("group", ["adaptive", "conservative"])
@torch.no_grad()
def test_stacked_critics_give_the_modules_values(case, group):
    networks, states = case
    stacked = StackedCritics(networks.architecture, weights_of(networks), group)
    batch = CriticBatch.of(
        [CriticGraph.of(system, field, a) for field, system, _ in states for a in range(4)]
    )
    expected = torch.stack([critic(batch)[1] for critic in getattr(networks, group)])
    served = np.concatenate([stacked.action_values(s, field) for field, s, _ in states], axis=1)
    np.testing.assert_allclose(served, expected, rtol=1e-3, atol=1e-3)


def test_graphs_stay_small_beside_thousands_of_neighbours():
    parents = {f"p{i}": 1 for i in range(3000)}
    children = {f"c{i}": (1, "hub") for i in range(3000)}
    pool = pool_with(dag(**parents, hub=(1, *parents), **children), slow=1, fast=2)
    situation = Situation(context_for(pool, "hub"))
    assert len(task_field(situation, FEATURE_SETS["default"]).nodes) == 1 + 2 * MAX_NEIGHBOURS
    assert len(system_graph(situation, FEATURE_SETS["default"]).nodes) <= MAX_SYSTEM_NODES


def test_the_system_graph_stops_at_its_limit():
    chain = {f"t{i}": (1, f"t{i - 1}") for i in range(1, 3 * MAX_SYSTEM_NODES)}
    situation = Situation(context_for(pool_with(dag(t0=1, **chain), slow=1, fast=2), "t0"))
    system = system_graph(situation, FEATURE_SETS["default"])
    assert (len(system.nodes), *system.links.shape) == (MAX_SYSTEM_NODES,) * 3


@pytest.mark.parametrize("outputs", [1, 63, 64, 70, 128])
def test_a_linear_layer_of_any_width_is_a_product_and_a_relu(outputs):
    rng = np.random.default_rng(outputs)
    weight = rng.normal(size=(12, outputs)).astype("f")
    x = rng.normal(size=(2, 11)).astype("f").clip(0)
    expected = (x @ weight[:-1] + weight[-1]).clip(0)
    np.testing.assert_allclose(linear_relu(x, weight), expected, atol=1e-5, strict=True)
    x[0, 3] = np.nan
    assert np.isnan(linear_relu(x, weight)).tolist() == [[True] * outputs, [False] * outputs]


def test_the_library_reads_a_transition_as_it_was(case):
    for field, system, _ in case[1]:
        written = Transition("a set/1", field, system, 1, (1, 0, 2), 0.5, 9.0, 3.0)
        read = Transition.decode(written.encode())
        assert (read.feature_set, *read[3:]) == (written.feature_set, *written[3:])
        for ours, theirs in zip((*field, *system), (*read.field, *read.system), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
