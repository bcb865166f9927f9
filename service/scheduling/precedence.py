"""The workflows that go before the policy's order: those near a deadline, and those that aged."""

from math import inf

from service.core.pool import Pool
from service.core.workflow import Workflow

_DEADLINE_MARGIN = 2.0
_AGING_SPANS = 8.0


def due_time(pool: Pool, workflow: Workflow, now: float, ages: bool) -> float:
    """Return the time by which the workflow is due, if it has precedence. Otherwise infinity."""
    due = inf
    if workflow.deadline is not None:
        left = pool.projected_finish(workflow, now) - now
        if now + left <= workflow.deadline <= now + _DEADLINE_MARGIN * left:
            due = workflow.deadline
    if ages:
        span = workflow.critical_path / pool.fleet.fastest + pool.typical_span
        if (aged_at := workflow.arrival + _AGING_SPANS * span) <= now:
            due = min(due, aged_at)
    return due
