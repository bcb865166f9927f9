"""The permit of a deferring batch."""

from service.core.events import TaskDeferred
from service.core.placement import Option, PlacementContext
from service.core.task import Task
from service.scheduling.permit.backfill import BackfillPermit
from service.scheduling.transaction import Transaction

# A batch defers a task for at most this many times as long as it was first expected to take in
# all, or for a day if its run time is unknown.
_PATIENCE, _PATIENCE_IF_UNKNOWN = 4.0, 86_400.0


class BatchPermit(BackfillPermit):
    """For a deferring batch, which also places a task that has been deferred for too long."""

    def may_wait(self, task: Task) -> bool:
        return task.defer_deadline is None or self.now < task.defer_deadline

    def _look_again_by(
        self, transaction: Transaction, context: PlacementContext, option: Option
    ) -> float:
        task, deadline = context.task, context.task.defer_deadline
        if deadline is None:
            patience = _PATIENCE * (option.finish - self.now)
            deadline = self.now + (patience if self._is_known else _PATIENCE_IF_UNKNOWN)
            transaction.stage(TaskDeferred(self.now, *task.key, deadline))
        early = option.start - self._lookahead
        again = early if self._lookahead and early > self.now else option.finish
        return min(again, deadline)
