"""The weights in training, for one part of a pool's model."""

from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from service.learning.online.replay_update import ReplayUpdater
from service.learning.online.search_update import SearchUpdater
from service.learning.online.window_update import WindowUpdater
from service.models.loading import Model
from service.policies.architecture import PartName
from service.policies.arrays import Weights
from service.policies.ensemble.networks import EnsembleNetworks, load_weights, weights_of
from service.storage.model_repository import ModelRepository

_FILES: dict[PartName, str] = {
    "assign": "candidate.safetensors",
    "dispatch": "candidate_dispatch.safetensors",
}
_LINEAGE = "lineage"


class Nominee(NamedTuple):
    """A copy of the candidate's weights that waits for the gate."""

    weights: Weights
    # The last decision that they have learned from.
    cursor: int


class Candidate:
    def __init__(self, incumbent: Model, part: PartName, weights: Weights | None = None) -> None:
        """Start from these weights, or else from the incumbent's."""
        self.part = part
        self.profile = profile = incumbent.parts[part].profile
        self.networks = networks = EnsembleNetworks(profile.architecture)
        weights = weights or incumbent.parts[part].weights
        load_weights(networks, {name: weights[name] for name in networks.state_dict()})
        self.window_updater = WindowUpdater(networks, profile.update)
        replayer = SearchUpdater if part == "dispatch" else ReplayUpdater
        self.replay_updater = replayer(networks, profile)
        self.nominee: Nominee | None = None

    @classmethod
    def resumed(cls, repository: ModelRepository, incumbent: Model, part: PartName) -> "Candidate":
        """Start from the saved weights, if those were trained from this incumbent."""
        try:
            arrays = safetensors.numpy.load(repository.read(_FILES[part]) or b"")
        except safetensors.SafetensorError:
            return cls(incumbent, part)
        fits = np.array_equal(arrays.pop(_LINEAGE, []), _lineage(incumbent, part))
        return cls(incumbent, part, arrays if fits else None)

    def save(self, repository: ModelRepository, incumbent: Model) -> None:
        """Store the weights in training, since small gains add up over rounds and restarts."""
        arrays: dict[str, NDArray[Any]] = {**weights_of(self.networks)}
        arrays[_LINEAGE] = _lineage(incumbent, self.part)
        repository.write(_FILES[self.part], safetensors.numpy.save(arrays))


def _lineage(incumbent: Model, part: PartName) -> NDArray[np.uint8]:
    """Return what a candidate was trained from, as text in an array."""
    architecture = incumbent.parts[part].profile.architecture.model_dump_json()
    return np.frombuffer((incumbent.parts[part].checksum + architecture).encode(), np.uint8)
