"""Dask's workers as the service's machines."""

from collections.abc import Mapping
from math import log2

from dask.typing import Key
from distributed.scheduler import Scheduler, TaskState, WorkerState

from raise_client import bodies
from raise_client.adapters import Session
from raise_client.adapters._values import as_id

# Smaller inputs move in about the time that a message takes.
_SMALL_INPUTS = 2**16


class Workers:
    """Declares each worker under its name, so that its learned speed outlives a restart."""

    def __init__(
        self, scheduler: Scheduler, session: Session[Key], speeds: Mapping[str, float]
    ) -> None:
        self._scheduler = scheduler
        self._session = session
        self._speeds = speeds
        self._ids: dict[str, str] = {}
        self._by_id: dict[str, WorkerState] = {}
        # What each worker's last declaration was made from.
        self._declared: dict[str, object] = {}
        self._bandwidth = float(max(1, scheduler.bandwidth))
        self._have_changed = False

    def id_of(self, worker: WorkerState) -> str:
        if worker.address not in self._ids:
            name = as_id(worker.address if worker.name is None else worker.name)
            name = as_id(worker.address) if name in self._by_id else name
            self._ids[worker.address], self._by_id[name] = name, worker
            self._declare(worker)
        return self._ids[worker.address]

    def get(self, machine_id: str | None) -> WorkerState | None:
        return self._by_id.get(machine_id or "")

    def remove(self, address: str) -> None:
        if name := self._ids.pop(address, None):
            del self._by_id[name], self._declared[name]
            self._session.lose_machine(name)
            self._have_changed = True

    def update(self) -> bool:
        """Declare the workers that have changed, and return whether any has since the last time."""
        measured = max(1, self._scheduler.bandwidth)
        if abs(log2(measured / self._bandwidth)) > 1:
            self._bandwidth = float(measured)
        for worker in self._scheduler.workers.values():
            self._declare(worker)
        have_changed, self._have_changed = self._have_changed, False
        return have_changed

    def inputs_of(self, ts: TaskState) -> list[bodies.Input]:
        """Return the bytes of a task's inputs that each machine holds."""
        workers = len(self._scheduler.workers)
        sizes: dict[str, float] = {}
        for source in ts.dependencies:
            if source.who_has and len(source.who_has) < workers:
                # A worker fetches it once, for all of its readers there.
                readers = max(1.0, len(source.waiters or ()) / workers)
                holder = min(map(self.id_of, source.who_has))
                sizes[holder] = sizes.get(holder, 0.0) + max(0, source.nbytes) / readers
        if sum(sizes.values()) < _SMALL_INPUTS:
            return []
        return [{"machine_id": holder, "size": size} for holder, size in sizes.items()]

    def _declare(self, worker: WorkerState) -> None:
        name, is_draining = self.id_of(worker), worker not in self._scheduler.running
        facts = worker.nthreads, dict(worker.resources or {}), self._bandwidth, is_draining
        if self._declared.get(name) != facts:
            self._declared[name], self._have_changed = facts, True
            machine: bodies.Machine = {"id": name, "speed": self._speeds.get(name)}
            machine |= {"slots": facts[0], "resources": facts[1], "bandwidth": self._bandwidth}
            self._session.set_machine(machine, draining=is_draining)


def resources_of(ts: TaskState) -> dict[str, float]:
    """Return a task's resources, but for a part of a `gpu`: the service counts whole ones."""
    asked = ts.resource_restrictions or {}
    return {name: amount for name, amount in asked.items() if name != "gpu" or amount % 1 == 0}
