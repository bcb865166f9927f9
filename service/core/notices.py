"""What `/dispatch` must tell each engine: assignments, cancels, and tasks to offer again."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Literal, NamedTuple

from service.core.task import Task, TaskKey

NoticeKind = Literal["assignment", "cancel", "place_again"]


class Notice(NamedTuple):
    number: int
    engine: str
    kind: NoticeKind


def notice_stands(kind: NoticeKind, task: Task) -> bool:
    """Say whether the engine could still need to act on a notice about the task."""
    if kind == "cancel":
        return task.outcome == "cancelled"
    if kind == "place_again":
        return not task.placed
    is_there = task.assignment is not None and task.assignment.machine_id == task.machine_id
    return is_there and not (task.start_reported or task.outcome)


class Notices:
    """The notices that still stand, at most one for each task. An engine's cursor is a number."""

    def __init__(self) -> None:
        # How many there have ever been, which is the number of the latest.
        self.count = 0
        self._by_workflow: dict[str, dict[str, Notice]] = {}
        # Each is in the order of the numbers.
        self._by_engine: dict[tuple[str, NoticeKind], dict[TaskKey, int]] = {}

    def __iter__(self) -> Iterator[tuple[TaskKey, Notice]]:
        for workflow_id, notices in self._by_workflow.items():
            yield from (((workflow_id, task_id), each) for task_id, each in notices.items())

    def engines_since(self, cursor: int) -> Iterator[str]:
        """Yield the engines that have a notice from after the cursor, once for each kind."""
        for (engine, _), numbers in self._by_engine.items():
            if next(reversed(numbers.values())) > cursor:
                yield engine

    def kind_of(self, key: TaskKey) -> NoticeKind | None:
        notice = self._by_workflow.get(key[0], {}).get(key[1])
        return notice.kind if notice else None

    def is_unheard(self, key: TaskKey, cursor: int) -> bool:
        """Say whether the task has a notice that came after the cursor."""
        notice = self._by_workflow.get(key[0], {}).get(key[1])
        return notice is not None and notice.number > cursor

    def standing(self, engine: str, kind: NoticeKind) -> dict[TaskKey, int]:
        """Return the tasks with their notices' numbers, oldest first."""
        return self._by_engine.get((engine, kind), {})

    def since(self, engine: str, kind: NoticeKind, cursor: int) -> list[TaskKey]:
        """Return the tasks whose notices came after the cursor, oldest first."""
        numbers = self.standing(engine, kind)
        return list(takewhile(lambda key: numbers[key] > cursor, reversed(numbers)))[::-1]

    def post(self, engine: str, kind: NoticeKind, key: TaskKey) -> None:
        self.count += 1
        self.put(key, Notice(self.count, engine, kind))

    def put(self, key: TaskKey, notice: Notice) -> None:
        """Keep a notice that has its number. Call it in the order of the numbers."""
        self.drop(key)
        self._by_workflow.setdefault(key[0], {})[key[1]] = notice
        self._by_engine.setdefault((notice.engine, notice.kind), {})[key] = notice.number

    def drop(self, key: TaskKey) -> None:
        of_workflow = self._by_workflow.get(key[0], {})
        if (notice := of_workflow.pop(key[1], None)) is None:
            return
        of_engine = self._by_engine[notice.engine, notice.kind]
        del of_engine[key]
        if not of_workflow:
            del self._by_workflow[key[0]]
        if not of_engine:
            del self._by_engine[notice.engine, notice.kind]

    def drop_workflow(self, workflow_id: str) -> None:
        for task_id in list(self._by_workflow.get(workflow_id, ())):
            self.drop((workflow_id, task_id))
