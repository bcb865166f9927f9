"""What moves a task ahead of the policy's order: a deadline at risk, and aging."""

from math import inf

from service.core.pool import Pool
from service.core.task import Task
from service.core.workflow import Workflow

# A deadline is at risk when it is nearer than this many times the time that its workflow needs.
_DEADLINE_MARGIN = 3.0
# In a typical workflow's times: when aging begins, and when it overrides the policy altogether.
_AGING_STARTS, _AGING_OVERRIDES = 3.5, 20.0
# Everything waits in a congested pool, so aging begins later by this share of the backlog.
_BACKLOG_SHARE = 0.3


class Precedence:
    """Deadlines and aging as of one cycle. Without `ages`, only deadlines count."""

    def __init__(self, pool: Pool, now: float, ages: bool) -> None:
        self._pool = pool
        self._now = now
        self._ages = ages
        # For each workflow: whether its deadline is at risk, and the two ages.
        self._known: dict[Workflow, tuple[bool, float, float]] = {}
        fleet = pool.fleet
        self._backlog = fleet.seconds_for(pool.unplaced_work, pool.unplaced_extras.items())
        # How long the mean and the largest recent workflow take: by their paths, and their work.
        self._recent = [
            (size.critical_path / fleet.fastest, fleet.seconds_for(size.work, size.extra_use))
            for size in pool.arrivals.closed_sizes
        ]

    def applied_to(self, workflow: Workflow, task: Task, sort_key: float) -> tuple[bool, float]:
        """Return a key that stands in for the policy's. Each second of aging takes one off."""
        if workflow not in self._known:
            self._known[workflow] = self._of(workflow)
        is_at_risk, aging_starts, aging_overrides = self._known[workflow]
        since = workflow.arrival
        if workflow.open or workflow.lapsed:
            # It may never end, so each of its tasks ages by itself.
            since = task.offer.time if task.offer else self._now
        age = self._now - since
        goes_first = is_at_risk or age > aging_overrides
        return not goes_first, sort_key - max(0.0, age - aging_starts)

    def _of(self, workflow: Workflow) -> tuple[bool, float, float]:
        pool, now, deadline = self._pool, self._now, workflow.deadline
        if deadline is None and not self._ages:
            return False, inf, inf
        work_left = pool.seconds_of_work_left(workflow)
        needed = max(pool.projected_finish(workflow, now) - now, work_left)
        is_at_risk = deadline is not None and now <= deadline < now + _DEADLINE_MARGIN * needed
        if not self._ages:
            return is_at_risk, inf, inf
        typical = largest = needed
        if self._recent:
            typical, largest = sum(self._recent[0]), max(self._recent[1])
        overrides = _AGING_OVERRIDES * typical
        starts = max(_AGING_STARTS * typical, largest) + min(
            _BACKLOG_SHARE * self._backlog, overrides
        )
        return is_at_risk, starts, overrides + work_left
