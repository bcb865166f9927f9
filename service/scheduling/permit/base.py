"""The permit of `/assign` and of a plain batch, which the others build on."""

from functools import cached_property
from typing import NamedTuple

from service.core.placement import Option, PlacementContext
from service.core.pool import Pool
from service.core.task import Task
from service.core.workflow import Workflow
from service.scheduling.precedence import Precedence
from service.scheduling.transaction import Transaction


class Deferred(NamedTuple):
    task: Task
    # When to look at it again, if no completion has come by then.
    offer_again_by: float
    # Where it would go, and whether that room is kept for it.
    option: Option
    is_reserved: bool
    # Whether some machine has room for it, which is reserved or which the policy has declined.
    has_room: bool


class Permit:
    """Permits every task, which then joins its machine's queue."""

    # Whether tasks can wait at all, and whether they come from the waiting line.
    defers = dispatches = False

    def __init__(self, pool: Pool, now: float) -> None:
        self._pool = pool
        self.now = now
        # The tasks that have been given room now, and those that have reserved it for later.
        self.granted: set[Task] = set()
        self.reserved: set[Task] = set()

    @cached_property
    def precedence(self) -> Precedence:
        # Only a task that can be made to wait can starve.
        return Precedence(self._pool, self.now, ages=self.defers)

    def may_wait(self, task: Task) -> bool:
        return False

    def context_for(self, pool: Pool, workflow: Workflow, task: Task) -> PlacementContext:
        return PlacementContext(pool, workflow, task, self.now)

    def narrow(self, context: PlacementContext) -> None:
        """Rule out the machines that the task must not wait for, and describe its turn."""

    def defer(
        self, transaction: Transaction, context: PlacementContext, option: Option
    ) -> Deferred | None:
        """Defer the task, or return None if it is to be placed now."""
        self.granted.add(context.task)
        return None
