"""What the learner needs to know of one decision, and its stored form."""

from functools import lru_cache
from math import prod
from struct import pack
from typing import Any, NamedTuple

import safetensors.numpy

from service.policies.features.graphs import SystemGraph, TaskField

_BYTES = {"I64": 8, "F64": 8, "F32": 4, "BOOL": 1, "U8": 1}


class Transition(NamedTuple):
    """The next state is the next transition's."""

    feature_set: str
    field: TaskField
    system: SystemGraph
    action: int
    # Each actor's own choice.
    votes: tuple[int, ...]
    # Seconds by which the action pushed out its workflow's projected finish.
    delay: float
    # The summed flowtime of the workflows that the pool had finished by then.
    total_flowtime: float
    typical_span: float

    def encode(self) -> bytes:
        """As safetensors. The library's writer takes longer than the actors do."""
        field, system, name = self.field, self.system, self.feature_set.encode()
        count, (one_hop, nodes) = len(field.tails), field.links.shape
        widths = field.nodes.shape[1], field.candidates.shape[1]
        sizes = len(self.votes), count, nodes, one_hop, len(system.nodes), len(name)
        parts: tuple[Any, ...] = (
            _header(*sizes, *widths),
            pack(f"<{1 + len(self.votes)}q3d", self.action, *self.votes, *self[5:]),
            *(field.tails, field.nodes, field.focus_rows, field.candidates, field.prior),
            *(system.nodes, field.links, system.links, name),
        )
        return b"".join(parts)

    @classmethod
    def decode(cls, data: bytes) -> "Transition":
        arrays = safetensors.numpy.load(data)
        action, *votes = arrays["action_and_votes"].tolist()
        return cls(
            arrays["feature_set"].tobytes().decode(),
            TaskField(*(arrays[name] for name in TaskField._fields)),
            SystemGraph(arrays["system_nodes"], arrays["system_links"]),
            action,
            tuple(votes),
            *arrays["seconds"].tolist(),
        )


@lru_cache(maxsize=2048)
def _header(
    votes: int,
    count: int,
    nodes: int,
    one_hop: int,
    system_nodes: int,
    letters: int,
    node_width: int,
    candidate_width: int,
) -> bytes:
    """For the arrays in the order of `encode`: the widest types first, so that all are aligned."""
    entries, end = [], 0
    for name, kind, shape in (
        ("action_and_votes", "I64", [1 + votes]),
        ("seconds", "F64", [3]),
        ("tails", "I64", [count]),
        ("nodes", "F32", [nodes, node_width]),
        ("focus_rows", "F32", [count, node_width]),
        ("candidates", "F32", [count, candidate_width]),
        ("prior", "F32", [count]),
        ("system_nodes", "F32", [system_nodes, node_width]),
        ("links", "BOOL", [one_hop, nodes]),
        ("system_links", "BOOL", [system_nodes, system_nodes]),
        ("feature_set", "U8", [letters]),
    ):
        start, end = end, end + _BYTES[kind] * prod(shape)
        entries.append(
            f'"{name}":{{"dtype":"{kind}","shape":{shape},"data_offsets":[{start},{end}]}}'
        )
    text = f"{{{','.join(entries)}}}".encode()
    text += b" " * (-len(text) % 8)
    return pack("<Q", len(text)) + text
