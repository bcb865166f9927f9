"""Dask's workers as the service's machines."""

from collections.abc import Mapping
from math import log2

from distributed.scheduler import Scheduler, TaskState, WorkerState

from raise_client import bodies
from raise_client._engines.engine_state import MAX_SLOTS, EngineState, Key, as_id

# Smaller inputs move in about the time that a message takes.
_SMALL_INPUTS = 2**16


class Workers:
    """Declares each worker under its name, so that its learned speed outlives a restart."""

    def __init__(
        self, scheduler: Scheduler, state: EngineState[Key], speeds: Mapping[str, float]
    ) -> None:
        self._scheduler = scheduler
        self._state = state
        self._speeds = speeds
        self._ids: dict[str, str] = {}
        self._by_id: dict[str, WorkerState] = {}
        self._bandwidth = float(max(1, scheduler.bandwidth))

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
            del self._by_id[name]
            self._state.lose_machine(name)

    def update(self) -> int:
        """Declare the workers that have changed, and return the number of free threads."""
        measured = max(1, self._scheduler.bandwidth)
        is_faster_or_slower = abs(log2(measured / self._bandwidth)) > 1
        if is_faster_or_slower:
            self._bandwidth = float(measured)
        free, running = 0, self._scheduler.running
        for worker in self._scheduler.workers.values():
            was_running = self.id_of(worker) not in self._state.draining
            if is_faster_or_slower or was_running != (worker in running):
                self._declare(worker)
            if worker in running:
                free += max(0, worker.nthreads + len(worker.long_running) - len(worker.processing))
        return free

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
        name = self._ids[worker.address]
        machine: bodies.Machine = {
            "id": name,
            "slots": min(max(1, worker.nthreads), MAX_SLOTS),
            "speed": self._speeds.get(name),
            "bandwidth": self._bandwidth,
        }
        self._state.set_machine(machine, is_draining=worker not in self._scheduler.running)
