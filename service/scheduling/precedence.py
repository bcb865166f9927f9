"""What moves a task ahead of the policy's order: a deadline at risk, and aging."""

from math import inf
from typing import NamedTuple

from service.core.pool import Pool
from service.core.task import Task
from service.core.workflow import Workflow

# A deadline is at risk when it is nearer than this many times the time that its workflow needs.
_DEADLINE_MARGIN = 3.0
# In a typical workflow's times: when aging begins, and when it overrides the policy altogether.
_AGING_STARTS, _AGING_OVERRIDES = 3.5, 20.0


class Precedence(NamedTuple):
    """One workflow's, as of one cycle."""

    is_at_risk: bool
    aging_starts: float = inf
    aging_overrides: float = inf

    @classmethod
    def of(cls, pool: Pool, workflow: Workflow, now: float, ages: bool) -> "Precedence":
        deadline, unit = workflow.deadline, pool.typical_time if ages else inf
        if deadline is None and unit == inf:
            return cls(False)
        work_left = pool.seconds_of_work_left(workflow)
        needed = max(pool.projected_finish(workflow, now) - now, work_left)
        is_at_risk = deadline is not None and now <= deadline < now + _DEADLINE_MARGIN * needed
        unit = needed if unit is None else unit
        return cls(is_at_risk, _AGING_STARTS * unit, _AGING_OVERRIDES * unit + work_left)

    def applied_to(
        self, workflow: Workflow, task: Task, now: float, sort_key: float
    ) -> tuple[bool, float]:
        """Return a key that stands in for the policy's. Each second of aging takes one off."""
        since = workflow.arrival
        if workflow.open or workflow.lapsed:
            # It may never end, so each of its tasks ages by itself.
            since = task.offer.time if task.offer else now
        age = now - since
        goes_first = self.is_at_risk or age > self.aging_overrides
        return not goes_first, sort_key - max(0.0, age - self.aging_starts)
