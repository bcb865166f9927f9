"""Every actor's forward pass on one decision's two-hop field, as one compiled loop."""

from typing import NamedTuple

import numpy as np

from service.policies.architecture import LEAKY_SLOPE
from service.policies.arrays import Bools, Floats, Ints
from service.policies.compiled import compiled
from service.policies.ensemble.dense_layer import dense_layer

# The rows of what attention works in.
_SOURCE, _TARGET, _LOGIT = range(3)


class ActorWeights(NamedTuple):
    """The member is the first axis. A layer is [input, output], with its bias as the last row."""

    # [member, source or target, input]: attention is linear in a layer's inputs.
    first_attention: Floats
    first_gat: Floats
    second_attention: Floats
    second_gat: Floats
    head_input: Floats
    # [member, layer, input, output]
    head_hidden: Floats
    head_output: Floats
    prior_weight: np.float32


@compiled
def actor_scores(
    weights: ActorWeights,
    nodes: Floats,
    links: Bools,
    focus_rows: Floats,
    tails: Ints,
    candidates: Floats,
    prior: Floats,
) -> Floats:
    """[actor, candidate], for the arrays of a `TaskField`."""
    count, members, hidden = len(tails), len(weights.first_gat), weights.first_gat.shape[2]
    widest = hidden + max(candidates.shape[1], nodes.shape[1])
    nodes, sources = nodes.copy(), _sources(links, tails)
    scores = np.empty((members, count), np.float32)
    embedded = np.empty((len(links), hidden), np.float32)
    inputs, outputs = np.empty((count, widest), np.float32), np.empty((count, widest), np.float32)
    first_ends, second_ends = (
        np.empty((3, len(nodes)), np.float32),
        np.empty((3, len(nodes)), np.float32),
    )
    used = np.empty(widest, np.int64)
    for member in range(members):
        first_attention, first_gat = weights.first_attention[member], weights.first_gat[member]
        second_attention = weights.second_attention[member]
        for node in range(1, len(nodes)):
            _weigh(nodes, node, first_attention, first_ends)
        for candidate in range(count):
            its_sources, mixed = sources[candidate], inputs[candidate]
            for column in range(nodes.shape[1]):
                nodes[0, column] = focus_rows[candidate, column]
            _weigh(nodes, 0, first_attention, first_ends)
            for place in range(its_sources[0, -1]):
                node = its_sources[0, place]
                _attend(nodes, its_sources, node, first_ends, mixed)
                dense_layer(mixed, first_gat, used, embedded[node])
                _weigh(embedded, node, second_attention, second_ends)
            _attend(embedded, its_sources, 0, second_ends, mixed)

        # A layer at a time for all the candidates, while its weights are in the nearest cache.
        _each_row(inputs, weights.second_gat[member], used, outputs)
        for candidate in range(count):
            for column in range(candidates.shape[1]):
                outputs[candidate, hidden + column] = candidates[candidate, column]
        _each_row(outputs, weights.head_input[member], used, inputs)
        for layer in range(weights.head_hidden.shape[1]):
            _each_row(inputs, weights.head_hidden[member, layer], used, outputs)
            inputs, outputs = outputs, inputs
        for candidate in range(count):
            score = weights.head_output[member, hidden, 0]
            for column in range(hidden):
                score += inputs[candidate, column] * weights.head_output[member, column, 0]
            scores[member, candidate] = score + weights.prior_weight * prior[candidate]
    return scores


@compiled
def _sources(links: Bools, tails: Ints) -> Ints:
    """[candidate, target]: the nodes that it attends to, and in the last place their number."""
    sources = np.empty((len(tails), len(links), links.shape[1] + 1), np.int64)
    for candidate, tail in enumerate(tails):
        for target in range(len(links)):
            count, joined = 0, tail if target == 0 else 0 if target == tail else -1
            for source in range(links.shape[1]):
                sources[candidate, target, count] = source
                count += links[target, source] or source == joined
            sources[candidate, target, -1] = count
    return sources


@compiled
def _weigh(nodes: Floats, node: int, attention: Floats, ends: Floats) -> None:
    """Put in `ends` what the node adds to a link's logit, as its source and as its target."""
    as_source, as_target = np.float32(0), np.float32(0)
    for column in range(nodes.shape[1]):
        as_source += nodes[node, column] * attention[_SOURCE, column]
        as_target += nodes[node, column] * attention[_TARGET, column]
    ends[_SOURCE, node], ends[_TARGET, node] = as_source, as_target


@compiled
def _attend(nodes: Floats, sources: Ints, target: int, ends: Floats, mixed: Floats) -> None:
    """Put the attention-weighted mean of the target's neighbours in `mixed`."""
    width, largest, total = nodes.shape[1], np.float32(-np.inf), np.float32(0)
    for place in range(sources[target, -1]):
        logit = ends[_TARGET, target] + ends[_SOURCE, sources[target, place]]
        ends[_LOGIT, place] = logit if logit > 0 else np.float32(LEAKY_SLOPE) * logit
        largest = max(largest, ends[_LOGIT, place])
    for column in range(width):
        mixed[column] = 0
    for place in range(sources[target, -1]):
        share, source = np.exp(ends[_LOGIT, place] - largest), sources[target, place]
        total += share
        for column in range(width):
            mixed[column] += share * nodes[source, column]
    for column in range(width):
        mixed[column] /= total


@compiled
def _each_row(inputs: Floats, weight: Floats, used: Ints, outputs: Floats) -> None:
    for row in range(len(inputs)):
        dense_layer(inputs[row], weight, used, outputs[row])
