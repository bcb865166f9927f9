"""Where a request puts its events."""

from collections.abc import Sequence

from service.core import commands
from service.core.events import Event, TasksAdded, WorkflowSubmitted
from service.core.pool import Pool
from service.core.skew import SkewMonitor
from service.core.workflow import Workflow
from service.policies.features.transition import Transition


class Transaction:
    """Applies a request's events in memory, and keeps them for a journal.

    A request checks all of its input before it adds its first event.
    """

    def __init__(self, pool: Pool, skew_monitor: SkewMonitor | None = None) -> None:
        """A pool with a wall clock needs its monitor."""
        self.pool = pool
        self.skew_monitor = skew_monitor
        # The pool's limit, if it has one.
        self.max_unfinished_tasks: int | None = None
        self.events: list[Event] = []
        # It goes before the request's own events, and is dropped if there are none.
        self.first_event: Event | None = None
        # Their stored form, if the request has made it ahead of time.
        self.entry: bytes | None = None
        # Encoded, each under its decision's number in the pool.
        self.transitions: list[tuple[int, bytes]] = []
        # For each event applied so far, the workflow that it finished.
        self.finished: list[Workflow | None] = []

    def __enter__(self) -> "Transaction":
        """Where there is no journal, it is its own transaction."""
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        if error is None:
            self.apply_rest()

    def require_room(self, tasks: int, references: int = 0) -> None:
        if self.max_unfinished_tasks is not None:
            commands.require_room(self.pool, self.max_unfinished_tasks, tasks, references)

    def require_room_for(self, events: Sequence[WorkflowSubmitted | TasksAdded]) -> None:
        dags = [event.dag for event in events]
        self.require_room(sum(map(len, dags)), sum(dag.reference_count for dag in dags))

    def add(self, event: Event, transition: Transition | None = None) -> None:
        """Apply it now, for the request's next step to build on."""
        self.add_last(event, transition)
        self.apply_rest()

    def add_last(self, event: Event, transition: Transition | None = None) -> None:
        """Leave it to `apply_rest`. If the journal then fails, there is nothing to undo."""
        if self.first_event and not self.events:
            self.events.append(self.first_event)
        self.events.append(event)
        if transition:
            self.transitions.append((self.pool.assignment_count + 1, transition.encode()))

    def apply_rest(self) -> None:
        for event in self.events[len(self.finished) :]:
            # Counted first, so that a failure halfway through still shows the state as touched.
            self.finished.append(None)
            self.finished[-1] = self.pool.apply(event)
