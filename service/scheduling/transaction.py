"""The events of one request, which are committed together as one journal entry."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from service.core import commands
from service.core.events import Event, TasksAdded, WorkflowSubmitted
from service.core.pool import Pool
from service.core.skew import SkewMonitor
from service.core.team_clock import TeamClock
from service.core.workflow import Workflow
from service.policies.features.transition import Transition
from service.scheduling.presence import Presence


class PreparedSubmission(NamedTuple):
    """The slow parts of committing a submission, done ahead: the workflow, and its entry."""

    workflow: Workflow
    entry: bytes


class Transaction:
    """Applies a request's events in memory, and keeps them for the journal.

    A request checks all of its input before its first event. If the journal then fails after an
    event has been applied, the pool is read again from the store.
    """

    def __init__(
        self, pool: Pool, skew_monitor: SkewMonitor | None = None, presence: Presence | None = None
    ) -> None:
        self.pool = pool
        # A pool with a wall clock needs one.
        self.skew_monitor = skew_monitor
        # `/dispatch` needs one that outlasts the request, if the pool has several engines.
        self.presence = presence or Presence()
        # For a request with a team's key, which must not move the pool's clock.
        self.team_clock: TeamClock | None = None
        self.max_unfinished_tasks: int | None = None
        self.events: list[Event] = []
        # It goes before the request's own events, and is dropped if there are none.
        self.first_event: Event | None = None
        # For a transaction whose only event is a submission.
        self.prepared: PreparedSubmission | None = None
        # Encoded, each under its decision's number in the pool.
        self.transitions: list[tuple[int, bytes]] = []
        # For each event applied so far, the workflow that it finished.
        self.finished: list[Workflow | None] = []

    def __enter__(self) -> Self:
        """Begin a transaction that has no journal, as in the simulator."""
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        if error is None:
            self.apply_staged()

    @property
    def engine_offset(self) -> float:
        """What is added to this caller's times, to give the pool's."""
        offsets = self.pool.clock_offsets
        return (self.team_clock.offsets(offsets) if self.team_clock else offsets).engine

    def require_room(self, tasks: int, references: int = 0) -> None:
        if self.max_unfinished_tasks is not None:
            commands.require_room(self.pool, self.max_unfinished_tasks, tasks, references)

    def require_room_for(self, events: Sequence[WorkflowSubmitted | TasksAdded]) -> None:
        dags = [event.dag for event in events]
        self.require_room(sum(map(len, dags)), sum(dag.reference_count for dag in dags))

    def stage(self, event: Event, transition: Transition | None = None) -> None:
        """Add an event without applying it yet. If the write fails, there is nothing to undo."""
        if self.first_event and not self.events:
            self.events.append(self.first_event)
        self.events.append(event)
        if transition:
            self.transitions.append((self.pool.assignment_count + 1, transition.encode()))

    def apply(self, event: Event) -> None:
        """Add an event and apply it now, for the request's next step to build on."""
        self.stage(event)
        self.apply_staged()

    def apply_staged(self) -> None:
        for event in self.events[len(self.finished) :]:
            # Counted first, so that a failure halfway through still shows the state as touched.
            self.finished.append(None)
            self.finished[-1] = self.pool.apply(event, self.prepared and self.prepared.workflow)
