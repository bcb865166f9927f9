"""Builds policies from stored models."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple, get_args

import safetensors.numpy

from model_store import SHIPPED_MODELS, Manifest, StoredModel, read_model
from service.core.dag import Dag
from service.core.errors import InvalidInputError
from service.core.resources import GPU
from service.core.specs import MachineSpec, TaskSpec
from service.models.parts import StoredPart, parts_of
from service.models.profiles import Profile, with_changes
from service.models.registry import BASELINES, opening
from service.policies.architecture import ENSEMBLE_NAME, Architecture, PartName, Voting
from service.policies.arrays import Weights
from service.policies.base import Policy
from service.policies.baselines.teacher import Teacher, TeacherWeights
from service.policies.ensemble.dispatch_policy import DispatchEnsemble
from service.policies.ensemble.policy import Ensemble
from service.policies.rules import RULES
from service.settings import ENSEMBLE_POLICIES, POLICY_NAMES
from service.simulation.in_process import simulate
from service.simulation.scenario import Arrival, Scenario

# The folder of the shipped model's ensemble for dispatching.
SHIPPED_DISPATCHER = "raise-dispatch"


class Part(NamedTuple):
    """One of a model's two ensembles."""

    # Its stored settings, after the changes.
    profile: Profile
    stored: StoredPart
    # False if the stored model lacks it, and it comes from the base model or the shipped one.
    is_own: bool = True

    @property
    def weights(self) -> Weights:
        return self.stored.weights

    @property
    def checksum(self) -> str:
        """For a model of feature version 1, this is the checksum in its manifest."""
        return sha256(safetensors.numpy.save(self.weights)).hexdigest()

    def with_weights(self, weights: Weights) -> "Part":
        return Part(self.profile, self.stored._replace(weights=weights))


@dataclass(frozen=True)
class Model:
    """A RAISE model that this release can run. The paper's baselines have no `dispatch` part."""

    manifest: Manifest
    parts: Mapping[PartName, Part]
    policy: str = ENSEMBLE_NAME
    changes: Sequence[str] = ()

    @classmethod
    def checked(
        cls,
        stored: StoredModel,
        policy: str = ENSEMBLE_NAME,
        changes: Sequence[str] = (),
        base: "Model | None" = None,
    ) -> "Model":
        with opening(stored, ENSEMBLE_NAME):
            parts = {
                name: Part(_changed(part, changes, may_reshape=name == "assign"), part)
                for name, part in parts_of(stored).items()
            }
            for name in get_args(PartName):
                if name not in parts and (stand_in := _stand_in(name, policy, changes, base)):
                    parts[name] = stand_in._replace(is_own=False)
            model = cls(stored.manifest, parts, policy, changes)
            model.ensemble()
        return model

    @classmethod
    def load(
        cls, folder: Path | None = None, policy: str = ENSEMBLE_NAME, changes: Sequence[str] = ()
    ) -> "Model":
        """Load from a version's or a store's folder, or else the policy's shipped model."""
        return cls.checked(stored_model(policy, folder), policy, changes)

    @property
    def version(self) -> int:
        return self.manifest.version

    @property
    def profile(self) -> Profile:
        """The `assign` part's settings. Its window is that of the pool's whole buffer."""
        return self.parts["assign"].profile

    @property
    def weights(self) -> Weights:
        """The `assign` part's weights."""
        return self.parts["assign"].weights

    @property
    def checksum(self) -> str:
        """A checksum of every part's weights, be they its own or not."""
        return "".join(part.checksum for _, part in sorted(self.parts.items()))

    def with_weights(self, name: PartName, weights: Weights) -> "Model":
        return replace(self, parts={**self.parts, name: self.parts[name].with_weights(weights)})

    def ensemble(self, record: bool = False, overruled: Container[PartName] = ()) -> Ensemble:
        def arguments(name: PartName) -> tuple[Architecture, Weights, int, bool, Voting, str, bool]:
            profile, (_, weights), _ = self.parts[name]
            about = self.version, record, profile.voting, self.policy, name in overruled
            return profile.architecture, weights, *about

        dispatcher = DispatchEnsemble(*arguments("dispatch")) if "dispatch" in self.parts else None
        return Ensemble(*arguments("assign"), dispatcher)


def _stand_in(
    name: PartName, policy: str, changes: Sequence[str], base: Model | None
) -> Part | None:
    """Return the base model's part of that name, or else the policy's shipped one."""
    if base:
        return base.parts.get(name)
    if name == "dispatch" and policy != ENSEMBLE_NAME:
        return None
    part = parts_of(stored_model(SHIPPED_DISPATCHER if name == "dispatch" else policy, None))[name]
    return Part(_changed(part, changes, may_reshape=False), part)


def _changed(part: StoredPart, changes: Sequence[str], may_reshape: bool) -> Profile:
    """Apply the changes. Those of widths and features are for a model's own `assign` part only."""
    stored = Profile.model_validate(part.settings)
    changed = with_changes(stored, changes)
    if may_reshape:
        if changed.part != stored.part:
            raise ValueError("only train can choose the features of the part dispatch")
        if changed.architecture.members > stored.architecture.members:
            raise ValueError(f"it has only {stored.architecture.members} members")
        return changed
    kept = {
        "members": min(changed.architecture.members, stored.architecture.members),
        "graph_layers": changed.architecture.graph_layers,
    }
    return changed.model_copy(update={"architecture": stored.architecture.model_copy(update=kept)})


def stored_model(policy: str, folder: Path | None) -> StoredModel:
    """Read the policy's weights. The teacher's are stored with the ensemble's."""
    shipped = SHIPPED_MODELS / (ENSEMBLE_NAME if policy == Teacher.name else policy)
    return read_model(folder or shipped)


def load_policy(name: str, folder: Path | None = None, changes: Sequence[str] = ()) -> Policy:
    """Return the policy of that name, which does not learn. The default model is shipped."""
    if name not in POLICY_NAMES:
        raise InvalidInputError(
            "unknown_policy", f"there is no policy {name!r}; use one of {', '.join(POLICY_NAMES)}"
        )
    if name in ENSEMBLE_POLICIES:
        return Model.load(folder, name, changes).ensemble()
    if changes:
        raise InvalidInputError("unknown_setting", f"the policy {name} has no settings to change")
    if name in RULES:
        return RULES[name]
    stored = stored_model(name, folder)
    with opening(stored, name if name in BASELINES else ENSEMBLE_NAME):
        if name in BASELINES:
            return BASELINES[name](stored.weights, stored.manifest.version)
        return Teacher(TeacherWeights.from_weights(stored.weights), stored.manifest.version)


def warm_up(policy: Policy) -> None:
    """Compile the kernels of the policy and of `/dispatch` now, so that no request waits."""
    policy, machines = policy.for_warm_up(), [MachineSpec("slow", 1.0), MachineSpec("fast", 2.0)]
    simulate(Scenario(machines, [Arrival(0.0, "w", Dag([TaskSpec("a", 1.0)]))]), policy)
    _warm_up_dispatch(policy)


def _warm_up_dispatch(policy: Policy) -> None:
    """Run two owners' tasks through `/dispatch`, on machines so few that some must reserve room."""
    gpu = ((GPU, 1.0),)
    machines = [MachineSpec("cpu", 1.0, 2), MachineSpec("gpu", 2.0, 4, resources=gpu)]
    dag = Dag([TaskSpec("a", 1.0, resources=gpu), TaskSpec("b", 2.0, slots=4), TaskSpec("c", 3.0)])
    arrivals = [Arrival(0.0, owner, dag, owner=owner, deadline=9.0) for owner in ("x", "y")]
    simulate(Scenario(machines, arrivals, asking="dispatch"), policy)
