"""One decision laid out in seconds: the machines worth scoring, and what each would lead to."""

from bisect import bisect_left

import numpy as np

from service.core.placement import Choice, Option
from service.policies.arrays import Floats
from service.policies.candidate_features import LOOKAHEAD_TASKS, Context, describe_candidates

# The share of the workflow's and the pool's spans in a decision's unit of time. It keeps a tiny
# task's differences from looking large.
SPAN_SHARE = 0.002


class Situation:
    def __init__(self, choice: Choice) -> None:
        self._options = choice.options
        self.pool = pool = choice.pool
        self.task = task = choice.task
        self.now = now = choice.now
        self.fastest = fastest = pool.fleet.fastest
        self.candidates = _candidates(choice)
        self.projected_finish = task.workflow.projected_finish(now, fastest)
        # Times are scored against this, so that the pool's units do not matter.
        spans = task.workflow.critical_path / fastest + pool.typical_span
        self.unit = task.workload / fastest + SPAN_SHARE * spans
        self._means: tuple[float, float] | None = None

    def mean_speed_and_busy_seconds(self) -> tuple[float, float]:
        if self._means is None:
            machines = self.pool.fleet.machines
            self._means = (
                sum([machine.speed for machine in machines]) / len(machines),
                sum([machine.busy_seconds for machine in machines]) / len(machines),
            )
        return self._means

    def delay(self, candidate: Option) -> float:
        """How far this choice pushes out the workflow's projected finish."""
        own_path = candidate.finish + self.task.path_after / self.fastest
        return max(0.0, own_path - self.projected_finish)

    def candidate_features(self) -> Floats:
        now, workflow = self.now, self.task.workflow
        row_of_band = [0.0] * len(self.pool.fleet.bands)
        candidates: list[float] = []
        for row, option in enumerate(self.candidates):
            row_of_band[option.machine.band] = float(row)
            candidates += (option.machine.speed, option.start - now, option.finish - now)
        slots: list[float] = []
        for option in self._options:
            machine = option.machine
            for free_at in machine.plan.free_at:
                slots += (row_of_band[machine.band], machine.speed, free_at - now)
        upcoming: list[float] = []
        for _, position in workflow.frontier[:LOOKAHEAD_TASKS]:
            task = workflow.tasks[position]
            if task is not self.task:
                upcoming += (task.earliest_start(now) - now, task.workload, task.path_after)
        rows = np.array(candidates + slots + upcoming, float).reshape(-1, 3)
        first, second = len(candidates) // 3, (len(candidates) + len(slots)) // 3
        return describe_candidates(rows[:first], rows[first:second], rows[second:], self._context())

    def _context(self) -> Context:
        pool, task, workflow = self.pool, self.task, self.task.workflow
        return Context(
            fastest=float(self.fastest),
            capacity=float(pool.fleet.capacity),
            unit=self.unit,
            path_after=float(task.path_after),
            work_after=task.work_after,
            remaining_span=float(self.projected_finish - self.now),
            unplaced_work=workflow.unplaced_work,
            frontier_tasks=float(len(workflow.frontier)),
            more_urgent_tasks=float(bisect_left(workflow.frontier, task.urgency)),
            other_unplaced_work=pool.unplaced_work - workflow.unplaced_work,
            other_workflows=len(pool.running) - 1.0,
            typical_span=pool.typical_span,
            span_inequality=pool.span_inequality,
            arrival_rate=pool.arrival_rate(self.now),
            recent_load=pool.recent_load(self.now),
            scatter=pool.estimates.scatter,
        )


def _candidates(choice: Choice) -> list[Option]:
    """Each speed band's first to finish, in the pool's order, so that ties fall as in `eft`."""
    best: list[Option | None] = [None] * len(choice.pool.fleet.bands)
    for option in choice.options:
        rival = best[option.machine.band]
        if rival is None or option.finish < rival.finish:
            best[option.machine.band] = option
    return sorted([option for option in best if option], key=lambda option: option.machine.position)
