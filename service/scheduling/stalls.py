"""The workflows that could go on, and do not because of their engines."""

from functools import cached_property

from service.core.pool import Pool
from service.core.workflow import Workflow
from service.scheduling.presence import Presence

# An engine may take this long to ask for a ready task.
_PATIENCE_SECONDS = 300.0
_NEXT_TASKS_CHECKED = 8


class Stalls:
    """One pool's stalled workflows, at one moment."""

    def __init__(self, pool: Pool, presence: Presence, now: float) -> None:
        self._pool, self._presence, self._now = pool, presence, now

    def ids(self) -> frozenset[str]:
        return frozenset(
            workflow.id
            for workflow in self._pool.running.values()
            if self.has_lost_its_turn(workflow) or self.seconds_unasked(workflow)
        )

    def has_silent_engine(self, workflow: Workflow) -> bool:
        return workflow.engine is not None and self._presence.is_silent(workflow.engine, self._now)

    def has_lost_its_turn(self, workflow: Workflow) -> bool:
        """Say whether it has tasks in the line, and its engine has stopped calling."""
        return self.has_silent_engine(workflow) and workflow in self._in_line

    def seconds_unasked(self, workflow: Workflow) -> float:
        """Return how long nothing of it has been running or asked for, or 0 if that is not long."""
        if workflow.on_machines or not workflow.unfinished_tasks:
            return 0.0
        since = workflow.quiet_until
        if since > self._now:
            # That includes the expected finishes of tasks that have ended earlier.
            tasks = [workflow.tasks[at] for _, at in workflow.paths.frontier[:_NEXT_TASKS_CHECKED]]
            times = (max(t.voided_at, t.withdrawn_at, t.defer_deadline or 0.0) for t in tasks)
            since = max(workflow.arrival, workflow.last_finish, *times)
        seconds = self._now - since
        return seconds if seconds > _PATIENCE_SECONDS and workflow not in self._in_line else 0.0

    @cached_property
    def _in_line(self) -> set[Workflow]:
        return {*self._pool.line.tasks.values()}
