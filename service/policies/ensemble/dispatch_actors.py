"""The dispatching actors for inference, which the service and the fast simulator both run.

An actor multiplies each term of the rule's sort key and of its costs by a rate. It gives the rates'
logarithms, which start at zero, so an untrained actor is the rule. `networks` has the same for
training, and a test compares the two.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from service.policies.architecture import Architecture
from service.policies.arrays import Bools, Doubles, Floats, Weights
from service.policies.compiled import compiled
from service.policies.dispatch.costs import TaskFacts, order_terms
from service.policies.dispatch.descendants import NODE_WIDTH
from service.policies.dispatch.features import (
    CANDIDATE_FEATURES,
    COST_TERMS,
    RULES_TERMS,
    TASK_FEATURES,
)
from service.policies.ensemble.kernels import gat
from service.policies.ensemble.stacked import Members

GRAPH_WIDTH = 4
# The order has as many outputs: rates for the rule's four terms, and weights for four more.
OUTPUTS = len(COST_TERMS)
ORDER_INPUTS = GRAPH_WIDTH + TASK_FEATURES
MACHINE_INPUTS = ORDER_INPUTS + CANDIDATE_FEATURES
# No logarithm of a rate goes further from zero.
LARGEST_OUTPUT = 4.0
LEAST_COST = 1e-9


class DispatchActors(NamedTuple):
    """The weights, each with the member as its first axis. A layer's last row is its bias."""

    # Each GAT layer's attention, and then its linear layer.
    graph_layers: tuple[Floats, Floats, Floats, Floats]
    # Each head leads from its inputs to its hidden units and straight to its outputs, and then
    # from the hidden units to the outputs.
    order_first: Floats
    order_second: Floats
    machine_first: Floats
    machine_second: Floats

    @classmethod
    def of(cls, architecture: Architecture, weights: Mapping[str, Floats]) -> "DispatchActors":
        members, hidden = (
            Members(weights, "actors", architecture.members),
            architecture.actor_hidden,
        )
        attention2, linear2 = members.gat("gat2", GRAPH_WIDTH, GRAPH_WIDTH)
        linear2 *= architecture.graph_layers
        return cls(
            (*members.gat("gat1", NODE_WIDTH, GRAPH_WIDTH), attention2, linear2),
            members.linear("order.first.", ORDER_INPUTS, hidden + OUTPUTS),
            members.linear("order.second.", hidden, OUTPUTS),
            members.linear("machine.first.", MACHINE_INPUTS, hidden + OUTPUTS),
            members.linear("machine.second.", hidden, OUTPUTS),
        )

    @classmethod
    def of_one(cls, architecture: Architecture, actor: Weights) -> "DispatchActors":
        weights = {f"actors.0.{name}": array for name, array in actor.items()}
        return cls.of(architecture.model_copy(update={"members": 1}), weights)


def untrained_actor(architecture: Architecture, rng: np.random.Generator) -> Weights:
    """Return one actor's weights, named as in `networks`."""

    def drawn(*shape: int) -> Floats:
        return rng.normal(0, shape[-1] ** -0.5, shape).astype(np.float32)

    weights, hidden = {}, architecture.actor_hidden
    for name, inputs in (("gat1", NODE_WIDTH), ("gat2", GRAPH_WIDTH)):
        weights[f"{name}.lin.weight"] = drawn(GRAPH_WIDTH, inputs)
        # Above zero, so that few of so narrow a layer's units start switched off.
        weights[f"{name}.bias"] = np.full(GRAPH_WIDTH, 0.5, np.float32)
        weights |= {f"{name}.att_{end}": drawn(1, 1, GRAPH_WIDTH) for end in ("src", "dst")}
    for name, inputs in (("order", ORDER_INPUTS), ("machine", MACHINE_INPUTS)):
        straight = np.zeros((OUTPUTS, inputs), np.float32)
        weights[f"{name}.first.weight"] = np.concatenate([drawn(hidden, inputs), straight])
        weights[f"{name}.first.bias"] = np.zeros(hidden + OUTPUTS, np.float32)
        weights[f"{name}.second.weight"] = np.zeros((OUTPUTS, hidden), np.float32)
        weights[f"{name}.second.bias"] = np.zeros(OUTPUTS, np.float32)
    return weights


@compiled
def embed(layers: tuple[Floats, Floats, Floats, Floats], nodes: Floats, links: Bools) -> Floats:
    """Return each actor's summary of a task's graph."""
    attention1, linear1, attention2, linear2 = layers
    embeddings, one_hop = np.empty((len(linear1), GRAPH_WIDTH), np.float32), len(links)
    targets, to_children = np.arange(one_hop), np.ones((1, one_hop), np.bool_)
    for member in range(len(embeddings)):
        first = gat(attention1[member], linear1[member], nodes, links, targets)
        second = gat(attention2[member], linear2[member], first, to_children, targets[:1])
        for column in range(GRAPH_WIDTH):
            embeddings[member, column] = second[0, column]
    return embeddings


@compiled
def sort_keys(
    first: Floats,
    second: Floats,
    embeddings: Floats,
    features: Floats,
    task: TaskFacts,
    typical_span: float,
) -> Doubles:
    """Return each actor's sort key for the task, in seconds, from the order's two layers."""
    keys, sums = np.zeros(len(first)), np.empty(first.shape[2], np.float32)
    path = task.run_time + task.path_after
    terms = order_terms(task.work_left, task.span - path, task.run_time, task.width, typical_span)
    others = (0.2 * task.span, 0.2 * task.path_after, 0.2 * task.run_time, 0.05 * typical_span)
    for member in range(len(keys)):
        _add_task(sums, first, member, embeddings, features)
        hidden = _finish_outputs(sums, second, member)
        for term in range(len(terms)):
            keys[member] += terms[term] * np.exp(sums[hidden + term])
            keys[member] += others[term] * sums[hidden + len(terms) + term]
    return keys


@compiled
def machine_costs(
    first: Floats, second: Floats, embeddings: Floats, features: Floats, candidates: Floats
) -> Floats:
    """Return [actor, candidate]: each machine's cost, from the machine head's two layers."""
    costs, width = np.empty((len(first), len(candidates)), np.float32), first.shape[2]
    of_task, sums = np.empty(width, np.float32), np.empty(width, np.float32)
    for member in range(len(costs)):
        _add_task(of_task, first, member, embeddings, features)
        for place in range(len(candidates)):
            for unit in range(width):
                sums[unit] = of_task[unit]
            _add_inputs(sums, candidates[place, :CANDIDATE_FEATURES], first[member, ORDER_INPUTS:])
            hidden, cost = _finish_outputs(sums, second, member), np.float32(LEAST_COST)
            for term in range(OUTPUTS):
                amount = candidates[place, CANDIDATE_FEATURES + term]
                if amount != 0:
                    rate = np.exp(sums[hidden + term])
                    # The rule has no such term, so its rate starts at 0.
                    cost += amount * (
                        rate if term < RULES_TERMS else rate - min(rate, np.float32(1))
                    )
            costs[member, place] = cost
    return costs


@compiled
def _add_task(
    sums: Floats, first: Floats, member: int, embeddings: Floats, features: Floats
) -> None:
    """Set `sums` to the first layer's bias, plus the task's part of its inputs."""
    for unit in range(len(sums)):
        sums[unit] = first[member, -1, unit]
    _add_inputs(sums, embeddings[member], first[member])
    _add_inputs(sums, features, first[member, GRAPH_WIDTH:])


@compiled
def _add_inputs(sums: Floats, inputs: Floats, weights: Floats) -> None:
    """Add the inputs times the first rows of the weights."""
    for unit in range(len(sums)):
        total = sums[unit]
        for row in range(len(inputs)):
            total += inputs[row] * weights[row, unit]
        sums[unit] = total


@compiled
def _finish_outputs(sums: Floats, second: Floats, member: int) -> int:
    """Add the hidden units' part to the outputs, and clip those. Return where they start."""
    hidden, limit = len(sums) - OUTPUTS, np.float32(LARGEST_OUTPUT)
    for output in range(OUTPUTS):
        total = sums[hidden + output] + second[member, hidden, output]
        for unit in range(hidden):
            total += max(sums[unit], np.float32(0)) * second[member, unit, output]
        # NaN is passed on.
        sums[hidden + output] = limit if total > limit else -limit if total < -limit else total
    return hidden
