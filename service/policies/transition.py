"""What the learner needs to know of one decision, and its stored form."""

from typing import NamedTuple

import numpy as np
import safetensors.numpy

from service.policies.graphs import SystemGraph, TaskField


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
        return safetensors.numpy.save(
            {
                **self.field._asdict(),
                "system_nodes": self.system.nodes,
                "system_links": self.system.links,
                "feature_set": np.frombuffer(self.feature_set.encode(), np.uint8),
                "action_and_votes": np.array([self.action, *self.votes]),
                "seconds": np.array([self.delay, self.total_flowtime, self.typical_span]),
            }
        )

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
