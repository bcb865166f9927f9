"""Every actor's forward pass on one decision's two-hop field, as one compiled loop."""

from typing import NamedTuple

import numpy as np

from service.policies.architecture import LEAKY_SLOPE
from service.policies.arrays import Bools, Floats, Ints
from service.policies.compiled import compiled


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


@compiled
def learned_scores(
    weights: ActorWeights,
    nodes: Floats,
    links: Bools,
    focus_rows: Floats,
    tails: Ints,
    candidates: Floats,
) -> Floats:
    """[actor, candidate], for the arrays of a `TaskField`."""
    members, hidden = len(weights.first_gat), weights.first_gat.shape[2]
    count, one_hop = len(tails), len(links)
    nodes, links = nodes.copy(), links.copy()
    scores = np.empty((members, count), np.float32)
    mixed = np.empty((one_hop, max(hidden, nodes.shape[1])), np.float32)
    embedded = np.empty((one_hop, hidden), np.float32)
    head = np.empty((2, hidden + candidates.shape[1]), np.float32)
    shares = np.empty(len(nodes), np.float32)
    for member in range(members):
        first_attention, first_gat = weights.first_attention[member], weights.first_gat[member]
        for candidate in range(count):
            tail = tails[candidate]
            were_linked = links[0, tail], links[tail, 0]
            links[0, tail] = links[tail, 0] = True
            for column in range(nodes.shape[1]):
                nodes[0, column] = focus_rows[candidate, column]
            for node in range(one_hop):
                if links[0, node]:
                    _attend(nodes, links, node, first_attention, shares, mixed)
                    _layer(mixed, node, first_gat, embedded, node)
            _attend(embedded, links, 0, weights.second_attention[member], shares, mixed)
            links[0, tail], links[tail, 0] = were_linked

            _layer(mixed, 0, weights.second_gat[member], head, 0)
            for column in range(candidates.shape[1]):
                head[0, hidden + column] = candidates[candidate, column]
            _layer(head, 0, weights.head_input[member], head, 1)
            row = 1
            for layer in range(weights.head_hidden.shape[1]):
                _layer(head, row, weights.head_hidden[member, layer], head, 1 - row)
                row = 1 - row
            score = weights.head_output[member, hidden, 0]
            for column in range(hidden):
                score += head[row, column] * weights.head_output[member, column, 0]
            scores[member, candidate] = score
    return scores


@compiled
def _attend(
    nodes: Floats, links: Bools, target: int, attention: Floats, shares: Floats, mixed: Floats
) -> None:
    """Put the attention-weighted mean of the target's neighbours in its row of `mixed`."""
    count, width = nodes.shape
    own, largest, total = np.float32(0), np.float32(-np.inf), np.float32(0)
    for column in range(width):
        own += nodes[target, column] * attention[1, column]
        mixed[target, column] = 0
    for source in range(count):
        if links[target, source]:
            logit = own
            for column in range(width):
                logit += nodes[source, column] * attention[0, column]
            shares[source] = logit if logit > 0 else np.float32(LEAKY_SLOPE) * logit
            largest = max(largest, shares[source])
    for source in range(count):
        if links[target, source]:
            shares[source] = np.exp(shares[source] - largest)
            total += shares[source]
    for source in range(count):
        if links[target, source]:
            share = shares[source] / total
            for column in range(width):
                mixed[target, column] += share * nodes[source, column]


@compiled
def _layer(inputs: Floats, row: int, weight: Floats, outputs: Floats, output_row: int) -> None:
    """A linear layer and a ReLU that lets NaN through."""
    width, x, y = len(weight) - 1, inputs[row], outputs[output_row]
    for j in range(weight.shape[1]):
        y[j] = weight[width, j]
    # Four inputs at a time, since storing the sums costs more than making them.
    for i in range(0, width - 3, 4):
        a, b, c, d = x[i], x[i + 1], x[i + 2], x[i + 3]
        p, q, r, s = weight[i], weight[i + 1], weight[i + 2], weight[i + 3]
        for j in range(weight.shape[1]):
            y[j] += a * p[j] + b * q[j] + c * r[j] + d * s[j]
    for i in range(width - width % 4, width):
        a, p = x[i], weight[i]
        for j in range(weight.shape[1]):
            y[j] += a * p[j]
    for j in range(weight.shape[1]):
        y[j] = 0 if y[j] < 0 else y[j]
