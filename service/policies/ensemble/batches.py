"""Minibatches for PyTorch Geometric: the graphs of many decisions, joined into one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from service.policies.arrays import Floats, Ints
from service.policies.features.graphs import SystemGraph, TaskField


class ActorGraphs(NamedTuple):
    """One decision: a separate graph for each candidate. Edges are (source, target) columns."""

    nodes: Floats
    edges: Ints
    focus: Ints
    candidates: Floats
    prior: Floats

    @classmethod
    def of(cls, field: TaskField) -> "ActorGraphs":
        links = field.candidate_links()
        # Keep the nodes within two hops of the task. Other candidates' queues drop out.
        links &= links[:, 0, : links.shape[1], None].copy()
        kept = links.any(axis=1)
        numbers = kept.cumsum().reshape(kept.shape) - 1
        copy, target, source = links.nonzero()
        edges = np.stack([numbers[copy, source], numbers[copy, target]])
        nodes = field.candidate_nodes()[kept]
        return cls(nodes, edges, numbers[:, 0], field.candidates, field.prior)


class ActorBatch(NamedTuple):
    nodes: Tensor
    edges: Tensor
    # For each candidate: its task's node, its features, its prior and its decision.
    focus: Tensor
    candidates: Tensor
    prior: Tensor
    decision: Tensor
    # The edges that end at a task being placed, with the candidate's number as their target.
    edges_to_focus: Tensor

    @classmethod
    def of(cls, graphs: Sequence[ActorGraphs]) -> "ActorBatch":
        offsets = np.cumsum([0, *(len(graph.nodes) for graph in graphs)])
        edges = _join_numbered([graph.edges for graph in graphs], offsets)
        focus = _join_numbered([graph.focus for graph in graphs], offsets)
        candidate_of = torch.full((int(offsets[-1]),), -1)
        candidate_of[focus] = torch.arange(len(focus))
        renumbered = torch.stack([edges[0], candidate_of[edges[1]]])
        return cls(
            nodes=_join([graph.nodes for graph in graphs]),
            edges=edges,
            focus=focus,
            candidates=_join([graph.candidates for graph in graphs]),
            prior=_join([graph.prior for graph in graphs]),
            decision=_owners([graph.prior for graph in graphs]),
            edges_to_focus=renumbered[:, renumbered[1] >= 0],
        )


class CriticGraph(NamedTuple):
    """One decision, and the action to value."""

    nodes: Floats
    edges: Ints
    mean_candidate: Floats
    action: Floats

    @classmethod
    def of(cls, system: SystemGraph, field: TaskField, action: int) -> "CriticGraph":
        target, source = system.links.nonzero()
        chosen = np.concatenate([field.focus_rows[action], field.candidates[action]])
        return cls(system.nodes, np.stack([source, target]), field.candidates.mean(axis=0), chosen)


class CriticBatch(NamedTuple):
    nodes: Tensor
    edges: Tensor
    # For each node.
    decision: Tensor
    # For each decision.
    mean_candidate: Tensor
    action: Tensor

    @classmethod
    def of(cls, graphs: Sequence[CriticGraph]) -> "CriticBatch":
        nodes = [graph.nodes for graph in graphs]
        offsets = np.cumsum([0, *map(len, nodes)])
        return cls(
            nodes=_join(nodes),
            edges=_join_numbered([graph.edges for graph in graphs], offsets),
            decision=_owners(nodes),
            mean_candidate=_join([graph.mean_candidate[None] for graph in graphs]),
            action=_join([graph.action[None] for graph in graphs]),
        )


def _join(arrays: Sequence[Floats]) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays))


def _join_numbered(node_numbers: Sequence[Ints], offsets: Ints) -> Tensor:
    """Join arrays of node numbers, adding to each the offset of its graph."""
    shifts = np.repeat(offsets[:-1], [numbers.shape[-1] for numbers in node_numbers])
    return torch.from_numpy(np.concatenate(node_numbers, axis=-1) + shifts)


def _owners(arrays: Sequence[Floats]) -> Tensor:
    """Return, for each row of the joined arrays, the number of the array that it came from."""
    return torch.from_numpy(np.repeat(np.arange(len(arrays)), [len(array) for array in arrays]))
