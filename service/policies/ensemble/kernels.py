"""Compiled inference: the GAT layer that actors and critics share, and the actors' forward pass.

The matrices are so small that NumPy's call overhead would be most of their cost. Compiled code
checks no bounds, so `stacked` checks the weights' shapes. A linear layer is [input, output], with
its bias as the last row.
"""

import numpy as np

from service.policies.architecture import LEAKY_SLOPE
from service.policies.arrays import Bools, Floats, Ints
from service.policies.compiled import compiled


@compiled
def linear_relu(x: Floats, weight: Floats) -> Floats:
    """Return `relu(x @ weight[:-1] + weight[-1])`, skipping zero inputs. NaN is passed on."""
    inputs, outputs = len(weight) - 1, weight.shape[1]
    y, nonzero = np.empty((len(x), outputs), np.float32), np.empty(inputs, np.uint64)
    for row in range(len(x)):
        # Most inputs are zero. Listing the others first avoids a branch that cannot be predicted.
        count = 0
        for i in range(inputs):
            nonzero[count] = i
            count += x[row, i] != 0
        for j in range(outputs):
            y[row, j] = weight[inputs, j]
        # Four inputs at a time, since storing each sum costs more than multiplying.
        for place in range(0, count - 3, 4):
            a, b, c, d = nonzero[place], nonzero[place + 1], nonzero[place + 2], nonzero[place + 3]
            xa, xb, xc, xd = x[row, a], x[row, b], x[row, c], x[row, d]
            for j in range(outputs):
                y[row, j] += (
                    xa * weight[a, j] + xb * weight[b, j] + xc * weight[c, j] + xd * weight[d, j]
                )
        for place in range(count - count % 4, count):
            i = nonzero[place]
            value = x[row, i]
            for j in range(outputs):
                y[row, j] += value * weight[i, j]
        for j in range(outputs):
            y[row, j] = 0 if y[row, j] < 0 else y[row, j]
    return y


@compiled
def gat(attention: Floats, linear: Floats, nodes: Floats, links: Bools, targets: Ints) -> Floats:
    """Return a GAT layer's output, after ReLU, for each of the target nodes.

    `links[i, j]` says whether `targets[i]` attends to node j. `attention` is [source or target,
    input]: it is linear, so it can read the layer's inputs.
    """
    width = nodes.shape[1]
    as_source, as_target, logits = np.empty((3, len(nodes)), np.float32)
    for node in range(len(nodes)):
        source_term = target_term = np.float32(0)
        for column in range(width):
            source_term += nodes[node, column] * attention[0, column]
            target_term += nodes[node, column] * attention[1, column]
        as_source[node], as_target[node] = source_term, target_term

    # Each target's mean of its neighbours, weighted by the softmax of their logits.
    means = np.zeros((len(targets), width), np.float32)
    for row, target in enumerate(targets):
        largest, total = np.float32(-np.inf), np.float32(0)
        for source in range(len(nodes)):
            if links[row, source]:
                logit = as_target[target] + as_source[source]
                logits[source] = logit if logit > 0 else np.float32(LEAKY_SLOPE) * logit
                largest = max(largest, logits[source])
        for source in range(len(nodes)):
            if links[row, source]:
                share = np.exp(logits[source] - largest)
                total += share
                for column in range(width):
                    means[row, column] += share * nodes[source, column]
        for column in range(width):
            means[row, column] /= total
    return linear_relu(means, linear)


@compiled
def actor_scores(
    weights: tuple[Floats, ...],
    prior_weight: float,
    nodes: Floats,
    links: Bools,
    focus_rows: Floats,
    tails: Ints,
    candidates: Floats,
    prior: Floats,
) -> Floats:
    """Return the scores as [actor, candidate], for the arrays of a `TaskField`.

    `weights` has both GAT layers' and then the head's. Each has the member as its first axis.
    """
    attention1, linear1, attention2, linear2 = weights[:4]
    head_layers, head_output = weights[4:-1], weights[-1]
    members, _, hidden = linear1.shape
    nodes = np.concatenate((focus_rows, nodes[1:]))
    first_links, first_targets, second_links, second_targets = _candidate_graphs(links, tails)
    head_inputs = np.empty((len(tails), hidden + candidates.shape[1]), np.float32)
    scores = np.empty((members, len(tails)), np.float32)
    for member in range(members):
        embedded = gat(attention1[member], linear1[member], nodes, first_links, first_targets)
        tasks = gat(attention2[member], linear2[member], embedded, second_links, second_targets)
        for candidate in range(len(tails)):
            for column in range(hidden):
                head_inputs[candidate, column] = tasks[candidate, column]
            for column in range(candidates.shape[1]):
                head_inputs[candidate, hidden + column] = candidates[candidate, column]
        x = head_inputs
        for layer in head_layers:
            x = linear_relu(x, layer[member])
        for candidate in range(len(tails)):
            score = head_output[member, hidden, 0]
            for column in range(hidden):
                score += x[candidate, column] * head_output[member, column, 0]
            scores[member, candidate] = score + np.float32(prior_weight) * prior[candidate]
    return scores


@compiled
def _candidate_graphs(links: Bools, tails: Ints) -> tuple[Bools, Ints, Bools, Ints]:
    """Return each GAT layer's links and targets, for all of the candidates' graphs at once.

    In a candidate's graph, the task has joined the end of that machine's queue. The first layer
    reads the task once for each candidate, and then the other nodes. Only the task's output is
    needed in the end, so that layer's targets are each candidate's task and its neighbours.
    """
    count, (one_hop, nodes) = len(tails), links.shape
    first_links = np.zeros((count * one_hop, count + nodes - 1), np.bool_)
    second_links = np.zeros((count, count * one_hop), np.bool_)
    first_targets, second_targets = np.empty(count * one_hop, np.int64), np.empty(count, np.int64)
    row = 0
    for candidate, tail in enumerate(tails):
        joined = links.copy()
        joined[0, tail] = joined[tail, 0] = True
        second_targets[candidate] = row
        for node in range(one_hop):
            if joined[0, node]:
                first_targets[row] = count + node - 1 if node else candidate
                first_links[row, candidate] = joined[node, 0]
                for other in range(1, nodes):
                    first_links[row, count + other - 1] = joined[node, other]
                second_links[candidate, row] = True
                row += 1
    return first_links, first_targets[:row], second_links, second_targets
