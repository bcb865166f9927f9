"""Where a request puts its events."""

from service.core.events import Event
from service.core.pool import Pool
from service.core.workflow import Workflow
from service.policies.transition import Transition


class Ledger:
    """Applies a request's events in memory, and keeps them for a journal.

    A request checks all of its input before it adds its first event.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.events: list[Event] = []
        # Their stored form, if the request has made it ahead of time.
        self.entry: bytes | None = None
        # Encoded, each under its decision's number in the pool.
        self.transitions: list[tuple[int, bytes]] = []
        # For each event applied so far, the workflow that it finished.
        self.finished: list[Workflow | None] = []

    def __enter__(self) -> "Ledger":
        """Where there is no journal, it is its own transaction."""
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        if error is None:
            self.apply_rest()

    def add(self, event: Event, transition: Transition | None = None) -> None:
        """Apply it now, for the request's next step to build on."""
        self.add_last(event, transition)
        self.apply_rest()

    def add_last(self, event: Event, transition: Transition | None = None) -> None:
        """Leave it to `apply_rest`. If the journal then fails, there is nothing to undo."""
        self.events.append(event)
        if transition:
            self.transitions.append((self.pool.assignment_count + 1, transition.encode()))

    def apply_rest(self) -> None:
        for event in self.events[len(self.finished) :]:
            # Counted first, so that a failure halfway through still shows the state as touched.
            self.finished.append(None)
            self.finished[-1] = self.pool.apply(event)
