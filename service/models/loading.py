"""Stored models, checked and made into policies."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from model_store import SHIPPED_MODELS, Manifest, StoredModel, checking, read_model
from service.core.dag import Dag
from service.core.errors import InvalidInputError
from service.core.specs import MachineSpec, TaskSpec
from service.models.profiles import Profile, with_changes
from service.policies.arrays import Floats
from service.policies.base import Policy
from service.policies.baselines.erl_dws import ErlDws
from service.policies.baselines.gphh import Gphh
from service.policies.baselines.teacher import Teacher, TeacherWeights
from service.policies.ensemble.policy import ENSEMBLE_NAME, Ensemble
from service.policies.features.feature_sets import FEATURE_VERSION
from service.policies.rules import RULES
from service.settings import ENSEMBLE_POLICIES, POLICY_NAMES
from service.simulation.in_process import simulate
from service.simulation.scenario import Arrival, Scenario


@dataclass(frozen=True)
class Model:
    """An ensemble that this release can run."""

    manifest: Manifest
    # The manifest's settings, after the changes.
    profile: Profile
    weights: dict[str, Floats]
    policy: str = ENSEMBLE_NAME
    changes: Sequence[str] = ()

    @classmethod
    def checked(
        cls, stored: StoredModel, policy: str = ENSEMBLE_NAME, changes: Sequence[str] = ()
    ) -> "Model":
        with checking(stored, ENSEMBLE_NAME, FEATURE_VERSION):
            profile = with_changes(Profile.model_validate(stored.manifest.settings), changes)
            model = cls(stored.manifest, profile, stored.weights, policy, changes)
            model.ensemble()
        return model

    @classmethod
    def load(
        cls, folder: Path | None = None, policy: str = ENSEMBLE_NAME, changes: Sequence[str] = ()
    ) -> "Model":
        """From a version's or a store's folder. By default, the policy's shipped model."""
        return cls.checked(stored_model(policy, folder), policy, changes)

    @property
    def version(self) -> int:
        return self.manifest.version

    def ensemble(self, record: bool = False, overruled: bool = False) -> Ensemble:
        architecture, voting = self.profile.architecture, self.profile.voting
        return Ensemble(
            architecture, self.weights, self.version, record, voting, self.policy, overruled
        )


def stored_model(policy: str, folder: Path | None) -> StoredModel:
    return read_model(folder or SHIPPED_MODELS / _owner(policy))


def _owner(policy: str) -> str:
    """The policy whose model holds this one's weights. The teacher's are in the ensemble's."""
    return ENSEMBLE_NAME if policy == Teacher.name else policy


def load_policy(name: str, folder: Path | None = None, changes: Sequence[str] = ()) -> Policy:
    """Any policy that can be selected, frozen. A learned one is the shipped one by default."""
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
    with checking(stored, _owner(name), FEATURE_VERSION):
        if name == Teacher.name:
            return Teacher(TeacherWeights.from_weights(stored.weights), stored.manifest.version)
        return (Gphh if name == Gphh.name else ErlDws)(stored.weights, stored.manifest.version)


def warm_up(policy: Policy) -> None:
    """Have its loops compiled now, and not in the middle of a request."""
    machines = [MachineSpec("slow", 1.0), MachineSpec("fast", 2.0)]
    simulate(Scenario(machines, [Arrival(0.0, "w", Dag([TaskSpec("a", 1.0)]))]), policy)
