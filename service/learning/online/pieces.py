"""Cuts a pool's work into pieces that can be replayed as workflows of their own.

Most workflows are one piece. An open one may never end, and a huge one would make a single replay
take minutes, so those become several.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from service.core.events import Event, TaskAssigned, TasksAdded, WorkflowSubmitted
from service.core.pool import Pool
from service.core.task import Task
from service.core.workflow import Workflow

LARGEST_PIECE = 1000
# More tasks than that, sent at once, are cut into pieces of this many as they are placed.
_CUT_PIECE = 250
_PIECES_REMEMBERED, _TASKS_REMEMBERED = 256, 100_000


@dataclass(eq=False)
class Piece:
    workflow: Workflow
    arrival: float
    # How many decisions the pool had made when it arrived.
    decisions_before: int
    # By position in the workflow.
    tasks: dict[int, Task] = field(default_factory=dict)
    # Whether its tasks were sent in several requests, and whether some were placed in one.
    has_grown: bool = False
    is_batched: bool = False

    @property
    def to_replay(self) -> list[Task]:
        return [task for task in self.tasks.values() if task.outcome != "cancelled"]

    @property
    def work(self) -> float:
        return sum(task.workload for task in self.tasks.values())

    def would_hold(self, added: Sequence[Task]) -> bool:
        """Say whether tasks that come later belong to it: they follow it, or it has just begun."""
        if len(self.tasks) + len(added) > LARGEST_PIECE:
            return False
        follows = any(parent in self.tasks for task in added for parent in task.parents)
        return follows or not any(task.done for task in self.tasks.values())


class Pieces:
    """The latest pieces, oldest first."""

    def __init__(self) -> None:
        self.all: deque[Piece] = deque()
        self._piece_of: dict[Task, Piece] = {}
        # By workflow: the latest piece of tasks that were sent, and the latest that is being cut.
        self._latest: dict[str, Piece] = {}
        self._being_cut: dict[str, Piece] = {}

    def note(self, pool: Pool, events: Sequence[Event]) -> None:
        """Take in one journal entry, which the pool has applied."""
        assigned = sum(isinstance(event, TaskAssigned) for event in events)
        decisions = pool.assignment_count - assigned
        for event in events:
            if not isinstance(event, WorkflowSubmitted | TasksAdded | TaskAssigned):
                continue
            workflow = pool.find(event.workflow_id)
            if workflow and isinstance(event, TaskAssigned):
                self._note_placed(workflow, event, decisions, is_batched=assigned > 1)
            elif workflow and not isinstance(event, TaskAssigned):
                self._note_added(workflow, event, decisions)

    def _note_added(
        self, workflow: Workflow, event: WorkflowSubmitted | TasksAdded, decisions: int
    ) -> None:
        if len(event.dag) > LARGEST_PIECE:
            return
        added = [workflow.by_id[spec.id] for spec in event.dag.specs]
        piece = self._latest.get(workflow.id)
        if isinstance(event, TasksAdded) and piece and piece.would_hold(added):
            piece.has_grown = True
        else:
            piece = self._latest[workflow.id] = self._begin(workflow, event.time, decisions)
        self._add(piece, added)

    def _note_placed(
        self, workflow: Workflow, event: TaskAssigned, decisions: int, is_batched: bool
    ) -> None:
        task = workflow.by_id[event.task_id]
        if task not in self._piece_of and len(workflow.tasks) > LARGEST_PIECE:
            cut = self._being_cut.get(workflow.id)
            if cut is None or cut.workflow is not workflow or len(cut.tasks) == _CUT_PIECE:
                cut = self._being_cut[workflow.id] = self._begin(workflow, event.time, decisions)
            self._add(cut, [task])
        if piece := self._piece_of.get(task):
            piece.is_batched |= is_batched

    def _add(self, piece: Piece, tasks: Sequence[Task]) -> None:
        for task in tasks:
            piece.tasks[task.position], self._piece_of[task] = task, piece

    def _begin(self, workflow: Workflow, time: float, decisions: int) -> Piece:
        self.all.append(piece := Piece(workflow, time, decisions))
        while len(self.all) > _TASKS_REMEMBERED or (
            len(self.all) > _PIECES_REMEMBERED
            and self.all[0].decisions_before < decisions - _TASKS_REMEMBERED
        ):
            self._forget(self.all.popleft())
        return piece

    def _forget(self, piece: Piece) -> None:
        for task in piece.tasks.values():
            self._piece_of.pop(task, None)
        for by_workflow in (self._latest, self._being_cut):
            if by_workflow.get(piece.workflow.id) is piece:
                del by_workflow[piece.workflow.id]
