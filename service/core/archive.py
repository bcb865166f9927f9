"""A pool's ended workflows, kept for a while so that repeats and late reports still find them."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

from service.core.workflow import Workflow

# The latest workflows stay as objects, up to this many tasks. As bytes, a task is far smaller.
_UNPACKED_TASKS = 10_000
# Packing a larger one would hold up a request. It must be below the limit above, or a workflow
# could be packed again, and discarded, as it is unpacked.
_LARGEST_PACKED = 2000


class Packed(NamedTuple):
    task_count: int
    data: bytes


class Packer(Protocol):
    def pack(self, workflow: Workflow) -> Packed: ...

    def unpack(self, packed: Packed) -> Workflow: ...


class Archive(Mapping[str, Workflow]):
    """In the order of their ends. The oldest are forgotten once it holds too many tasks."""

    def __init__(self, tasks_kept: int) -> None:
        self.packer: Packer | None = None
        # If it is a list, it gets each workflow that is forgotten, or replaced by its bytes.
        self.discarded: list[Workflow] | None = None
        self.entries: OrderedDict[str, Workflow | Packed] = OrderedDict()
        self._tasks_kept = tasks_kept
        self._tasks = self._unpacked_tasks = 0
        self._unpacked: OrderedDict[str, Workflow] = OrderedDict()

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __contains__(self, workflow_id: object) -> bool:
        return workflow_id in self.entries

    def __getitem__(self, workflow_id: str) -> Workflow:
        entry = self.entries[workflow_id]
        if isinstance(entry, Packed):
            assert self.packer
            entry = self.entries[workflow_id] = self.packer.unpack(entry)
            self._note_unpacked(entry)
        return entry

    def add(self, workflow_id: str, entry: Workflow | Packed) -> None:
        self.entries[workflow_id] = entry
        self._tasks += _task_count(entry)
        if isinstance(entry, Workflow):
            self._note_unpacked(entry)
        while self._tasks > self._tasks_kept and len(self.entries) > 1:
            self.discard(next(iter(self.entries)))

    def take(self, workflow_id: str) -> Workflow:
        workflow = self[workflow_id]
        self._remove(workflow_id)
        return workflow

    def discard(self, workflow_id: str) -> None:
        self._note_discarded(self._remove(workflow_id))

    def latest(self, tasks: int) -> list[Workflow]:
        """Newest first, up to that many tasks in all. One that has more is passed over."""
        ids, largest = [], tasks
        for workflow_id, entry in reversed(self.entries.items()):
            if _task_count(entry) <= largest:
                tasks -= _task_count(entry)
                if tasks < 0:
                    break
                ids.append(workflow_id)
        return [self[workflow_id] for workflow_id in ids]

    def _remove(self, workflow_id: str) -> Workflow | Packed:
        entry = self.entries.pop(workflow_id)
        self._tasks -= _task_count(entry)
        if self._unpacked.pop(workflow_id, None):
            self._unpacked_tasks -= _task_count(entry)
        return entry

    def _note_discarded(self, entry: Workflow | Packed) -> None:
        if self.discarded is not None and isinstance(entry, Workflow):
            self.discarded.append(entry)

    def _note_unpacked(self, workflow: Workflow) -> None:
        if self.packer is None or len(workflow.tasks) > _LARGEST_PACKED:
            return
        self._unpacked[workflow.id] = workflow
        self._unpacked_tasks += len(workflow.tasks)
        while self._unpacked_tasks > _UNPACKED_TASKS:
            _, oldest = self._unpacked.popitem(last=False)
            self._unpacked_tasks -= len(oldest.tasks)
            self.entries[oldest.id] = self.packer.pack(oldest)
            self._note_discarded(oldest)


def _task_count(entry: Workflow | Packed) -> int:
    return entry.task_count if isinstance(entry, Packed) else len(entry.tasks)
