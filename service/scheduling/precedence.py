"""What moves a task ahead of the policy's order: a deadline at risk, and aging."""

from math import inf

from service.core.pool import Pool
from service.core.task import Task
from service.core.workflow import Workflow
from service.policies.compiled import also_compiled
from service.policies.dispatch_rule import DISPATCHING

# A deadline is at risk when it is nearer than this many times what its workflow needs, cautiously.
_DEADLINE_MARGIN = 3.0
# In a typical workflow's times: when aging begins, and when it overrides the policy altogether.
_AGING_STARTS, _AGING_OVERRIDES = 3.5, 20.0
# Everything waits in a congested pool, so aging begins later by this share of the backlog.
_BACKLOG_SHARE = 0.3
# Aging takes any key to zero in at most this many times as long as it takes the rule's.
_SLOWEST_AGING = 4.0
_TASKS_OF_A_PATH = 8


class Precedence:
    """Deadlines and aging as of one cycle. Without `ages`, only deadlines count."""

    def __init__(self, pool: Pool, now: float, ages: bool) -> None:
        self._pool = pool
        self._now = now
        self._ages = ages
        # For each workflow: its deadline if that is at risk, or else infinity; and the two ages.
        self._known: dict[Workflow, tuple[float, float, float]] = {}
        fleet = pool.fleet
        self._backlog = fleet.seconds_for(pool.unplaced_work, pool.unplaced_extras.items())
        # How long a typical recent workflow takes, and the largest.
        recent = recent_seconds(pool)
        self._recent = (sum(recent[0]), max(recent[1])) if recent else None

    def applied_to(self, workflow: Workflow, task: Task, sort_key: float) -> tuple[float, float]:
        """Return a key that stands in for the policy's.

        Long-aged work goes first, and then deadlines at risk, the earliest first. Aging lowers the
        policy's key.
        """
        at_risk, aging_starts, aging_overrides = self._limits(workflow)
        age = self._age(workflow, task)
        if age > aging_starts:
            rules_key = DISPATCHING.sort_key(self._pool, workflow, task, self._now)
            sort_key = aged_key(sort_key, rules_key, age - aging_starts)
        return -inf if age > aging_overrides else at_risk, sort_key

    def protects(self, workflow: Workflow, task: Task) -> bool:
        """Say whether the task has a higher priority than others, a deadline ahead, or has aged.

        Any deadline counts, since one slow machine can take a workflow from safe to late.
        """
        outranks = self._pool.owners.outranked_by(workflow) > 0
        is_due = workflow.deadline is not None and self._now <= workflow.deadline
        return outranks or is_due or self._age(workflow, task) > self._limits(workflow)[1]

    def _age(self, workflow: Workflow, task: Task) -> float:
        if workflow.open or workflow.lapsed:
            # It may never end, so each of its tasks ages by itself.
            return self._now - task.offer.time if task.offer else 0.0
        return self._now - workflow.arrival

    def _limits(self, workflow: Workflow) -> tuple[float, float, float]:
        if workflow not in self._known:
            self._known[workflow] = self._of(workflow)
        return self._known[workflow]

    def _of(self, workflow: Workflow) -> tuple[float, float, float]:
        pool, now, deadline = self._pool, self._now, workflow.deadline
        if deadline is None and not self._ages:
            return inf, inf, inf
        work_left = pool.seconds_of_work_left(workflow)
        needed, at_risk = work_left, inf
        if deadline is not None or not self._recent:
            needed = max(pool.projected_finish(workflow, now) - now, work_left)
        if deadline is not None and now <= deadline:
            cautious = needed * caution if (caution := _caution(pool, workflow)) < inf else inf
            at_risk = deadline if deadline < now + _DEADLINE_MARGIN * cautious else inf
        if not self._ages:
            return at_risk, inf, inf
        typical, largest = self._recent or (needed, needed)
        return at_risk, *aging_limits(typical, largest, self._backlog, work_left)


def recent_seconds(pool: Pool) -> list[tuple[float, float]]:
    """Return how long the mean and the largest recent workflow take, by path and by work."""
    fleet = pool.fleet
    return [
        (size.critical_path / fleet.fastest, fleet.seconds_for(size.work, size.extra_use))
        for size in pool.arrivals.closed_sizes
    ]


@also_compiled
def aging_limits(
    typical: float, largest: float, backlog: float, work_left: float
) -> tuple[float, float]:
    """Return the ages at which aging begins, and at which it overrides the policy's order."""
    overrides = _AGING_OVERRIDES * typical
    starts = max(_AGING_STARTS * typical, largest) + min(_BACKLOG_SHARE * backlog, overrides)
    return starts, overrides + work_left


@also_compiled
def aged_key(key: float, rules_key: float, aging: float) -> float:
    """Return a policy's sort key after that many seconds of aging.

    Each second takes one off the key. A key far above the rule's falls faster, since training
    would otherwise learn to escape aging by scaling all keys up. Other tasks' keys may still be
    lower, so only the override bounds the wait under any weights.
    """
    limit = max(rules_key, _SLOWEST_AGING * rules_key)
    if key <= limit or aging >= limit:
        return min(key, limit) - aging
    return key * (1 - aging / limit)


def _caution(pool: Pool, workflow: Workflow) -> float:
    """Return the cautious estimates over the means, along the start of the longest path left."""
    positions = [position for _, position in workflow.paths.frontier[:1]]
    mean = cautious = 0.0
    for _ in range(_TASKS_OF_A_PATH):
        if not positions:
            break
        task = workflow.tasks[positions[0]]
        mean, cautious = mean + task.workload, cautious + pool.cautious_workload(workflow, task)
        positions = [*task.children[:1]]
    return max(1.0, cautious / mean) if mean else 1.0
