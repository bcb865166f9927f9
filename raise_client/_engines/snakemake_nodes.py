"""The nodes that a Snakemake run may use, and what its jobs need of them."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from raise_client import bodies
from raise_client._engines.snakemake_jobs import Job
from raise_client.adapters import Session

# Begins the name of a run, and of the machine that stands for a local run's own cores.
RUN_PREFIX = "snakemake@"

logger = logging.getLogger("raise_client")


class Needs(NamedTuple):
    # Slots are among them.
    amounts: Mapping[str, float]
    labels: frozenset[str] = frozenset()
    # The node that the user has chosen.
    node: str | None = None


class Shape(NamedTuple):
    """What a node has. Many nodes share one, so a job is checked against few."""

    amounts: tuple[tuple[str, float], ...]
    labels: frozenset[str]

    def coverage(self, needs: Needs) -> float:
        """Return the part that it has of the job's scarcest need. From 1 up, the job fits."""
        if not needs.labels <= self.labels:
            return 0.0
        has = dict(self.amounts)
        return min(has.get(name, 0) / amount for name, amount in needs.amounts.items())


class Nodes(ABC):
    """The nodes come from the machine file, or else from the pool. Each executor has a subclass."""

    def __init__(self, workflow: Any, listed: Sequence[bodies.Machine]) -> None:
        self._workflow = workflow
        self._listed = {machine["id"]: machine for machine in listed}
        self.shapes: dict[str, Shape] = {}
        # The names to offer jobs with, or None while every machine of the pool will do.
        self.candidates: list[str] | None = None
        self._distinct_shapes: set[Shape] = set()
        self._declared: set[str] = set()
        self._others: set[str] = set()
        self._closed: frozenset[str] = frozenset()

    @abstractmethod
    def needs(self, job: Job, resources: Mapping[str, Any]) -> Needs | None:
        """Return what the job needs of a node, or None if it is not for the service to place."""

    @abstractmethod
    def bind(self, job: Job, node: str | None) -> None:
        """Make the job's next attempt run on the node. With None, the executor chooses."""

    @abstractmethod
    def accepts(self, name: str) -> bool:
        """Say whether a job can be sent to a machine of this name."""

    def bind_in_turn(self, jobs: Iterable[Job]) -> None:  # noqa: B027
        """Give jobs any node, if they cannot do without one, once the plugin has failed."""

    def candidates_for(self, resources: Mapping[str, Any]) -> list[str] | None:
        """Return the names to offer a job with, or None if every machine of the pool will do."""
        return self.candidates

    def choose(self, needs: Needs, loads: Mapping[str, Counter[str]]) -> tuple[bool, str | None]:
        """Return whether a job can start without the service's word, and on which node."""
        return True, None

    def join(self, session: Session[Any]) -> None:
        """Declare the machine file's nodes, start the session, and read the pool's."""
        self._session = session
        for machine in self._listed.values():
            session.set_machine(machine)
        session.start(wait=True)
        self.refresh()

    def leave(self) -> None:  # noqa: B027
        """Take out of the pool what is of no use after the run."""

    def is_usable(self, name: str) -> bool:
        is_listed = name in self._listed if self._listed else not name.startswith(RUN_PREFIX)
        return is_listed and self.accepts(name)

    def refresh(self, other: str | None = None) -> bool:
        """Take in the session's machines and an `other`, and return whether offers are outdated."""
        machines, self._closed = self._session.machines, self._session.closed_machines
        shapes = {name: _shape(each) for name, each in machines.items() if self.is_usable(name)}
        if not (shapes or self._session.has_control):
            return False  # The service has lost its state, and the nodes are still there.
        others = {*machines.keys() - shapes.keys(), *([other] if other else [])}
        for name in others - self._others:
            if not (self.accepts(name) or name.startswith(RUN_PREFIX) or self._workflow.local_exec):
                logger.warning("the node %r gets no jobs: its name cannot go in the command", name)
        self._others |= others
        candidates = sorted(shapes) if self._others else None
        has_changed = (shapes, candidates) != (self.shapes, self.candidates)
        self.shapes, self.candidates = shapes, candidates
        self._distinct_shapes = {*shapes.values()}
        self._declared = {name for shape in self._distinct_shapes for name, _ in shape.amounts}
        return has_changed

    def _within_reach(self, threads: float, amounts: Mapping[str, float]) -> Needs:
        """Return needs that some node meets: no undeclared amount, and at most a whole node."""
        wanted = {name: n for name, n in amounts.items() if name in self._declared and n > 0}
        needs = Needs(wanted | {"slots": max(threads, 1)})
        if not self._distinct_shapes:
            return needs
        best = max(self._distinct_shapes, key=lambda shape: (shape.coverage(needs), shape.amounts))
        has = dict(best.amounts)
        return Needs({name: min(n, has[name]) for name, n in needs.amounts.items() if name in has})


def _shape(machine: bodies.Machine) -> Shape:
    amounts = {**machine.get("resources", {}), "slots": machine.get("slots", 1)}
    present = sorted((name, amount) for name, amount in amounts.items() if amount > 0)
    return Shape(tuple(present), frozenset(machine.get("labels", ())))
