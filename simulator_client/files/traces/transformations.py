"""A Pegasus transformation catalog: the runtime and needs of tasks that give none themselves."""

from dataclasses import dataclass
from typing import NamedTuple

from simulator_client.files.traces.draft import Draft
from simulator_client.files.traces.trace import Needs

# The profile keys that give a runtime, and those that name the site where a job must run.
RUNTIME_KEYS = ("runtime", "job.runtime")
SITE_KEYS = ("execution.site", "execution_site", "executionpool")


class Reference(NamedTuple):
    """A transformation at a site, as a catalog lists it or a task asks for it."""

    name: str | None
    namespace: str | None = None
    version: str | None = None
    site: str | None = None


@dataclass(slots=True)
class Profile:
    runtime: float | None = None
    needs: Needs | None = None

    def over(self, general: "Profile") -> "Profile":
        """Return these values, with the `general` ones in place of any that are missing."""
        runtime = general.runtime if self.runtime is None else self.runtime
        return Profile(runtime, {**(general.needs or {}), **(self.needs or {})} or None)


class Catalog:
    def __init__(self) -> None:
        # By each start of a reference, so that a task finds the entries that match it best.
        self._profiles: dict[tuple[str | None, ...], Profile] = {}
        self._disputed: set[tuple[str | None, ...]] = set()

    def add(
        self, reference: Reference, general: Profile, sites: list[tuple[str | None, Profile]]
    ) -> None:
        """Add a transformation. A site's profile goes before the general one, as in Pegasus."""
        for site, own in sites or [(None, general)]:
            profile = own.over(general)
            for key in _keys(reference._replace(site=site)):
                known = self._profiles.get(key, profile)
                self._profiles[key] = known.over(profile)
                if self._profiles[key] != profile.over(known):
                    self._disputed.add(key)

    def fill_in(self, draft: Draft, references: dict[str, Reference]) -> None:
        """Give each task, by its id, what its transformation has and the task itself lacks."""
        inherited = disputed = 0
        for task_id, reference in references.items():
            key = next((key for key in _keys(reference) if key in self._profiles), None)
            if key is None:
                continue
            task = draft.tasks[task_id]
            own = Profile(task.runtime, task.needs or None)
            filled = own.over(self._profiles[key])
            inherited += filled.runtime != own.runtime
            disputed += filled != own and key in self._disputed
            task.runtime, task.needs = filled.runtime, filled.needs
        draft.note(inherited, "runtime", "taken from the transformation catalog")
        draft.note(disputed, "task", "given the first of several sites' or versions' profiles")


def _keys(reference: Reference) -> list[tuple[str | None, ...]]:
    """Return the reference and its shorter forms, down to the name alone."""
    return [reference[:length] for length in range(len(reference), 0, -1) if reference.name]
