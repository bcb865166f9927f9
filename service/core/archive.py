"""A pool's ended workflows, kept for a while so that repeats and late reports still find them."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct

from service.core.workflow import Workflow, WorkflowStatus

# The latest workflows stay as objects, up to this many tasks. As bytes, a task is far smaller.
_UNPACKED_TASKS = 10_000
# Packing a larger one would hold up a request. It must be below the limit above, or a workflow
# could be packed again as it is unpacked.
_LARGEST_PACKED = 2000


class Summary(NamedTuple):
    """What a list of workflows shows of each. Only a finished one has a flowtime."""

    owner: str | None
    status: WorkflowStatus
    arrival: float
    priority: float
    deadline: float | None
    flowtime: float | None
    engine: str | None


class Packed(Struct, gc=False):
    """A workflow as bytes."""

    task_count: int
    data: bytes
    # The first version of the snapshot format whose readers keep all that the bytes hold.
    version: int
    # Older snapshots have no summaries. A function then stands in, which reads one from the bytes.
    summary_or_reader: Summary | Callable[["Packed"], Summary]

    @property
    def summary(self) -> Summary:
        if not isinstance(self.summary_or_reader, Summary):
            self.summary_or_reader = self.summary_or_reader(self)
        return self.summary_or_reader


def summary_of(entry: Workflow | Packed) -> Summary:
    """Return the summary of a running workflow or of an archive's entry, without unpacking it."""
    if isinstance(entry, Packed):
        return entry.summary
    terms = entry.priority, entry.deadline
    return Summary(entry.owner, entry.status, entry.arrival, *terms, entry.flowtime, entry.engine)


class Packer(NamedTuple):
    pack: Callable[[Workflow], Packed]
    unpack: Callable[[Packed], Workflow]


class Archive(Mapping[str, Workflow]):
    """Workflows in the order of their ends. The oldest go once it holds too many tasks.

    With a packer, all but the latest are kept as bytes, and unpacked when they are asked for.
    """

    def __init__(self, tasks_kept: int, packer: Packer | None = None) -> None:
        self._packer = packer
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
            assert self._packer
            entry = self.entries[workflow_id] = self._packer.unpack(entry)
            self._note_unpacked(entry)
        return entry

    def add(self, workflow_id: str, entry: Workflow | Packed) -> list[str]:
        """Keep a workflow, and return the ids of those that are forgotten to make room."""
        self.entries[workflow_id] = entry
        self._tasks += entry.task_count
        if isinstance(entry, Workflow):
            self._note_unpacked(entry)
        forgotten = []
        while self._tasks > self._tasks_kept and len(self.entries) > 1:
            forgotten.append(next(iter(self.entries)))
            self.discard(forgotten[-1])
        return forgotten

    def take(self, workflow_id: str) -> Workflow:
        workflow = self[workflow_id]
        self.discard(workflow_id)
        return workflow

    def latest(self, tasks: int) -> list[Workflow]:
        """Return the newest workflows, up to that many tasks in all. A larger one is left out."""
        ids, largest = [], tasks
        for workflow_id, entry in reversed(self.entries.items()):
            if entry.task_count <= largest:
                tasks -= entry.task_count
                if tasks < 0:
                    break
                ids.append(workflow_id)
        return [self[workflow_id] for workflow_id in ids]

    def discard(self, workflow_id: str) -> None:
        entry = self.entries.pop(workflow_id)
        self._tasks -= entry.task_count
        if self._unpacked.pop(workflow_id, None):
            self._unpacked_tasks -= entry.task_count

    def _note_unpacked(self, workflow: Workflow) -> None:
        if self._packer is None or len(workflow.tasks) > _LARGEST_PACKED:
            return
        self._unpacked[workflow.id] = workflow
        self._unpacked_tasks += len(workflow.tasks)
        while self._unpacked_tasks > _UNPACKED_TASKS:
            _, oldest = self._unpacked.popitem(last=False)
            self._unpacked_tasks -= len(oldest.tasks)
            self.entries[oldest.id] = self._packer.pack(oldest)
