"""Where each type of task keeps failing, by machine and by kind of machine.

A type avoids a machine after two of its tasks in a row have failed there. It avoids a kind after a
failure on each of two of its machines. One task that finishes there clears that.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec import Struct

from service.core.specs import MachineSpec

# A type avoids a place once this many of its tasks have failed there, and none has finished.
FAILURES_TO_AVOID = 2
# It is tried there again after this many have finished elsewhere. Each failure past `_SURE`
# doubles the number. Earlier ones can come in quick succession, during one short outage.
_FIRST_WAIT, _MOST_DOUBLINGS = 16, 5
# A task that has waited this many seconds may go where tasks have failed, at most that often. The
# tasks on the other machines may be waiting for it, as Airflow's sensors do.
FAILURE_PATIENCE = 3600.0
# Until this many have failed, a task that would lose much by avoiding the place may try it at once.
_SURE = 5
# The oldest are forgotten first.
MAX_RECORDS = 20_000

# Whether it is a kind, and the kind's name or the machine's id.
Place = tuple[bool, str]


class Failures(Struct, gc=False):
    """Of one type in one place, since a task of that type last finished there."""

    count: int = 0
    machine_id: str = ""
    # When the place last got such a task: by the type's finished tasks, and by the clock.
    tried_after: int = 0
    tried_at: float = 0.0
    # Whether it has got one since the last failure.
    is_on_trial: bool = False


@dataclass
class TypeRecord:
    finished: int = 0
    places: dict[Place, Failures] = field(default_factory=dict)


class TypeFailures:
    def __init__(self) -> None:
        self.by_type: dict[str, TypeRecord] = {}
        self.record_count = 0

    def avoided(self, task_type: str | None) -> Iterator[Place]:
        record = self.by_type.get(task_type or "")
        for place, failures in record.places.items() if record else ():
            if failures.count >= FAILURES_TO_AVOID:
                yield place

    def is_due_a_trial(
        self, task_type: str, place: Place, now: float, waiting_since: float
    ) -> bool:
        record = self.by_type[task_type]
        failures = record.places[place]
        doublings = min(max(failures.count - _SURE, 0), _MOST_DOUBLINGS)
        if record.finished - failures.tried_after >= _FIRST_WAIT << doublings:
            return True
        return now - max(waiting_since, failures.tried_at) >= FAILURE_PATIENCE

    def is_in_doubt(self, task_type: str, place: Place) -> bool:
        """Say whether the failures are so few that they may be chance, and none is being tested."""
        failures = self.by_type[task_type].places[place]
        return failures.count < _SURE and not failures.is_on_trial

    def blame(self, task_type: str, machine: MachineSpec, time: float) -> None:
        record = self.by_type[task_type] = self.by_type.pop(task_type, TypeRecord())
        for place in _places_of(machine):
            self.record_count += place not in record.places
            failures = record.places.setdefault(place, Failures())
            # One bad machine says nothing of its kind.
            failures.count += not place[0] or failures.machine_id != machine.id
            failures.machine_id, failures.is_on_trial = machine.id, False
            failures.tried_after, failures.tried_at = record.finished, time
        while self.record_count > MAX_RECORDS:
            name, oldest = next(iter(self.by_type.items()))
            self._drop(name, next(iter(oldest.places)))

    def excuse(self, task_type: str, machine: MachineSpec) -> None:
        """Take back one `blame`, since the task has failed elsewhere too."""
        for place, failures in self._records(task_type, machine):
            failures.count, failures.machine_id = failures.count - 1, ""
            if failures.count <= 0:
                self._drop(task_type, place)

    def note_placed(self, task_type: str, machine: MachineSpec, time: float) -> None:
        for _, failures in self._records(task_type, machine):
            failures.tried_after, failures.tried_at = self.by_type[task_type].finished, time
            failures.is_on_trial = True

    def note_finished(self, task_type: str, machine: MachineSpec) -> None:
        if record := self.by_type.get(task_type):
            record.finished += 1
            for place, _ in self._records(task_type, machine):
                self._drop(task_type, place)

    def _records(self, task_type: str, machine: MachineSpec) -> list[tuple[Place, Failures]]:
        if not (record := self.by_type.get(task_type)):
            return []
        return [(p, record.places[p]) for p in _places_of(machine) if p in record.places]

    def _drop(self, task_type: str, place: Place) -> None:
        places = self.by_type[task_type].places
        del places[place]
        self.record_count -= 1
        if not places:
            del self.by_type[task_type]


def _places_of(machine: MachineSpec) -> list[Place]:
    return [(False, machine.id), *([] if machine.kind is None else [(True, machine.kind)])]
