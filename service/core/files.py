"""Which machines have fetched which named files.

A copy is taken to be gone when its machine restarts or is lost, or when the parent that wrote the
file is reset. Nothing tells the service that a cache has evicted a file.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from service.core.specs import Input

# Over all files and machines. The files that were read longest ago are forgotten first.
MAX_COPIES = 50_000

# The workflow's id, or None for a file of the whole pool, and the file's own.
FileKey = tuple[str | None, str]


class Copy(NamedTuple):
    # When the task that fetches it was placed, and when it should be there. It can be infinity.
    since: float
    ready_at: float


def file_key(workflow_id: str, source: Input) -> FileKey:
    return (None if source.task_id is None else workflow_id), source.id or ""


def distinct(inputs: Iterable[Input]) -> Iterable[Input]:
    """Yield the inputs, and each named file only once."""
    seen: set[tuple[bool, str]] = set()
    for source in inputs:
        if source.id is not None:
            if (name := (source.task_id is None, source.id)) in seen:
                continue
            seen.add(name)
        yield source


class Files:
    """`Pool.apply` records copies. `transfers` says which of them still hold."""

    def __init__(self) -> None:
        self.copies: dict[FileKey, dict[str, Copy]] = {}
        self.count = 0

    def of(self, key: FileKey) -> Mapping[str, Copy]:
        return self.copies.get(key, {})

    def put(self, key: FileKey, machine_id: str, copy: Copy) -> None:
        copies = self.copies[key] = self.copies.pop(key, {})
        self.count += machine_id not in copies
        copies[machine_id] = copy
        if self.count > MAX_COPIES:
            oldest, its_copies = next(iter(self.copies.items()))
            self.drop(oldest, next(iter(its_copies)))

    def drop(self, key: FileKey, machine_id: str) -> None:
        copies = self.copies[key]
        del copies[machine_id]
        self.count -= 1
        if not copies:
            del self.copies[key]
