"""What an engine recorded of its runs, whatever the format."""

from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from service.core.errors import InvalidInputError
from service.core.specs import MachineSpec

MAX_ATTEMPTS = 2_000_000

# What placed the tasks. It decides which baseline stands for today's scheduling.
Placer = Literal["kubernetes", "batch", "queue"]


class TaskRecord(Struct, gc=False):
    """One attempt at a task. Times are Unix seconds, and None stands for "not recorded"."""

    # The attempts at one task share it.
    id: str
    type: str
    # When the engine handed it over, when it began to run, and when it ended.
    submit: float | None = None
    start: float | None = None
    end: float | None = None
    # The seconds of the command itself.
    runtime: float | None = None
    failed: bool = False
    machine: str | None = None
    # What it asked for. Memory is in bytes.
    cores: int | None = None
    memory: float | None = None
    gpus: int = 0
    # Its mean number of busy cores, and its peak memory.
    used_cores: float | None = None
    used_memory: float | None = None
    # The ids of its parents, if the record has edges.
    parents: tuple[str, ...] | None = None
    # The sample that it worked on, which helps to infer edges.
    tag: str | None = None
    # Partitions or queues that its machine must belong to.
    labels: tuple[str, ...] = ()
    # The bytes of its inputs.
    size: float | None = None
    # Its seconds on a machine of speed 1, where the file declares that.
    workload: float | None = None

    @property
    def seconds(self) -> float:
        """How long it ran, with whatever the engine did around the command."""
        span = 0.0 if self.start is None or self.end is None else self.end - self.start
        return max(span, self.runtime or 0.0)


class Run(Struct, gc=False):
    """One run of a workflow, or one batch job. The attempts at a task are listed in order."""

    id: str
    tasks: list[TaskRecord]
    # If None, it arrived when its first task was submitted.
    arrival: float | None = None
    owner: str | None = None
    # For a record that has this and no times of tasks.
    flowtime: float | None = None


@dataclass
class History:
    format: str
    runs: list[Run]
    placer: Placer = "queue"
    # Those that the record itself describes.
    machines: list[MachineSpec] = field(default_factory=list)
    # What was left out or assumed in reading it, each as a phrase: "2 cached tasks left out".
    notes: list[str] = field(default_factory=list)
    # Whether a run's id means the same run in every file of this format.
    has_lasting_ids: bool = False
    # Whether the record itself says that much of it is missing.
    is_partial: bool = False

    @property
    def attempt_count(self) -> int:
        return sum(len(run.tasks) for run in self.runs)

    def fill_in_starts(self) -> None:
        """Date a missing start back from the end by the runtime, or else to the submission."""
        for task in (task for run in self.runs for task in run.tasks):
            if task.start is None and task.end is not None:
                task.start = task.submit if task.runtime is None else task.end - task.runtime

    def note(self, count: int, thing: str, what_happened: str) -> None:
        """Record a note, unless `count` is 0."""
        if count:
            self.notes.append(f"{count:,} {thing}{'s' * (count > 1)} {what_happened}")


def require_few_enough(attempts: int) -> None:
    if attempts > MAX_ATTEMPTS:
        raise InvalidInputError(
            "file_too_large",
            f"it has over {MAX_ATTEMPTS:,} tasks, which is the limit; give a shorter period",
        )
