"""Builds policies from stored models."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from model_store import SHIPPED_MODELS, Manifest, StoredModel, read_model
from service.core.dag import Dag
from service.core.errors import InvalidInputError
from service.core.resources import GPU
from service.core.specs import MachineSpec, TaskSpec
from service.models.profiles import Profile, with_changes
from service.models.registry import BASELINES, opening
from service.policies.arrays import Weights
from service.policies.base import Policy
from service.policies.baselines.teacher import Teacher, TeacherWeights
from service.policies.ensemble.policy import ENSEMBLE_NAME, Ensemble
from service.policies.rules import EFT, RULES
from service.settings import ENSEMBLE_POLICIES, POLICY_NAMES
from service.simulation.in_process import simulate
from service.simulation.scenario import Arrival, Scenario


@dataclass(frozen=True)
class Model:
    """An ensemble that this release can run."""

    manifest: Manifest
    # The manifest's settings, after the changes.
    profile: Profile
    weights: Weights
    policy: str = ENSEMBLE_NAME
    changes: Sequence[str] = ()

    @classmethod
    def checked(
        cls, stored: StoredModel, policy: str = ENSEMBLE_NAME, changes: Sequence[str] = ()
    ) -> "Model":
        with opening(stored, ENSEMBLE_NAME):
            profile = with_changes(Profile.model_validate(stored.manifest.settings), changes)
            model = cls(stored.manifest, profile, stored.weights, policy, changes)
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

    def ensemble(self, record: bool = False, overruled: bool = False) -> Ensemble:
        architecture, voting = self.profile.architecture, self.profile.voting
        return Ensemble(
            architecture, self.weights, self.version, record, voting, self.policy, overruled
        )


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
    machines = [MachineSpec("slow", 1.0), MachineSpec("fast", 2.0)]
    simulate(Scenario(machines, [Arrival(0.0, "w", Dag([TaskSpec("a", 1.0)]))]), policy)
    _warm_up_dispatch()


@cache
def _warm_up_dispatch() -> None:
    """Run two owners' tasks through `/dispatch`, on machines so few that some must reserve room."""
    gpu = ((GPU, 1.0),)
    machines = [MachineSpec("cpu", 1.0, 2), MachineSpec("gpu", 2.0, 4, resources=gpu)]
    dag = Dag([TaskSpec("a", 1.0, resources=gpu), TaskSpec("b", 2.0, slots=4), TaskSpec("c", 3.0)])
    arrivals = [Arrival(0.0, owner, dag, owner=owner, deadline=9.0) for owner in ("x", "y")]
    simulate(Scenario(machines, arrivals, asking="dispatch"), EFT)
