"""One decision as the learner needs it, and its stored form."""

from functools import lru_cache
from math import prod
from struct import pack
from typing import Any, NamedTuple

import msgspec
import safetensors.numpy

from service.policies.features.graphs import SystemGraph, TaskField

# Each stored array's type. The widest types come first, so that every array is aligned.
_ARRAYS = {
    "action_and_votes": "I64",
    "seconds": "F64",
    "tails": "I64",
    **dict.fromkeys(("nodes", "focus_rows", "candidates", "prior", "system_nodes"), "F32"),
    **dict.fromkeys(("links", "system_links"), "BOOL"),
    "feature_set": "U8",
}
_BYTES = {"I64": 8, "F64": 8, "F32": 4, "BOOL": 1, "U8": 1}


class Timing(NamedTuple):
    """What the reward needs where tasks can wait, and decisions are not evenly spaced."""

    time: float
    # A checksum of the workflow's id, and its projected finish after the action.
    workflow: float
    projected_finish: float


class Transition(NamedTuple):
    """A state, its action and the inputs of its reward. The next transition has the next state."""

    feature_set: str
    field: TaskField
    system: SystemGraph
    action: int
    # Each actor's own choice.
    votes: tuple[int, ...]
    # Seconds by which the action delayed its workflow's projected finish.
    delay: float
    # The summed flowtime of the workflows that the pool had finished by then.
    total_flowtime: float
    typical_span: float
    timing: Timing | None = None

    def encode(self) -> bytes:
        """Return it as safetensors. `safetensors.numpy.save` would slow `/assign` by over 10%."""
        field, system, name = self.field, self.system, self.feature_set.encode()
        choices = (self.action, *self.votes)
        seconds = (self.delay, self.total_flowtime, self.typical_span, *(self.timing or ()))
        features = (field.nodes, field.focus_rows, field.candidates, field.prior, system.nodes)
        arrays: tuple[Any, ...] = (field.tails, *features, field.links, system.links)
        shapes = [array.shape for array in arrays]
        header = _header((len(choices),), (len(seconds),), *shapes, (len(name),))
        numbers = pack(f"<{len(choices)}q{len(seconds)}d", *choices, *seconds)
        return b"".join((header, numbers, *arrays, name))

    @classmethod
    def decode(cls, data: bytes) -> "Transition":
        arrays = safetensors.numpy.load(data)
        action, *votes = arrays["action_and_votes"].tolist()
        delay, total_flowtime, typical_span, *timing = arrays["seconds"].tolist()
        return cls(
            arrays["feature_set"].tobytes().decode(),
            TaskField(*(arrays[name] for name in TaskField._fields)),
            SystemGraph(arrays["system_nodes"], arrays["system_links"]),
            action,
            tuple(votes),
            delay,
            total_flowtime,
            typical_span,
            Timing(*timing) if timing else None,
        )


@lru_cache(maxsize=2048)
def _header(*shapes: tuple[int, ...]) -> bytes:
    """Return the safetensors header for `_ARRAYS` with these shapes."""
    entries, end = {}, 0
    for (name, dtype), shape in zip(_ARRAYS.items(), shapes, strict=True):
        start, end = end, end + _BYTES[dtype] * prod(shape)
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
    text = msgspec.json.encode(entries)
    text += b" " * (-len(text) % 8)
    return pack("<Q", len(text)) + text
