"""One decision laid out in seconds: the machines worth scoring, and what each would lead to."""

from bisect import bisect_right
from functools import cached_property
from heapq import heapreplace
from math import inf
from statistics import fmean
from typing import NamedTuple

from service.core.machines import Machine
from service.core.pool import Pool
from service.core.workflow import Task

# How many of the workflow's next tasks a look-ahead places.
LOOKAHEAD_TASKS = 8


class Candidate(NamedTuple):
    """The machine of one speed band that would finish the task first."""

    machine: Machine
    start: float
    finish: float
    # When each machine of the band is free, earliest first and never before now.
    band_free_at: list[float]
    band_capacity: float
    faster_capacity: float

    def idle_machines(self, now: float) -> int:
        return bisect_right(self.band_free_at, now)


class Lookahead(NamedTuple):
    """What follows from placing the workflow's next tasks by earliest finish, most urgent first."""

    workflow_finish: float
    summed_task_finish: float
    bands_used: set[int]


class Situation:
    def __init__(self, pool: Pool, task: Task, now: float) -> None:
        self.pool = pool
        self.task = task
        self.now = now
        self.fastest = fastest = pool.fleet.fastest
        self.candidates = _candidates(pool, task, now)
        self.projected_finish = task.workflow.projected_finish(now, fastest)
        self.seconds_after = task.path_after / fastest
        # Times are scored against this, so that the pool's units do not matter. The share of the
        # spans keeps a tiny task's differences from looking large.
        spans = task.workflow.dag.critical_path / fastest + pool.typical_span
        self.unit = task.workload / fastest + 0.002 * spans

    @property
    def mean_speed(self) -> float:
        return self.pool.fleet.capacity / len(self.pool.fleet.machines)

    @cached_property
    def mean_busy_seconds(self) -> float:
        return fmean(machine.busy_seconds for machine in self.pool.fleet.machines)

    def delay(self, candidate: Candidate) -> float:
        """How far this choice pushes out the workflow's projected finish."""
        return max(0.0, candidate.finish + self.seconds_after - self.projected_finish)

    def lookaheads(self) -> list[Lookahead]:
        """For each candidate, how the workflow's other tasks fare once this one has taken it."""
        workflow = self.task.workflow
        upcoming = [
            (task.earliest_start(self.now), task.workload, task.path_after / self.fastest)
            for _, position in workflow.frontier[:LOOKAHEAD_TASKS]
            if (task := workflow.tasks[position]) is not self.task
        ]
        undisturbed = self._place_in_turn(upcoming, taken=None)
        return [
            self._place_in_turn(upcoming, band) if band in undisturbed.bands_used else undisturbed
            for band in range(len(self.candidates))
        ]

    def _place_in_turn(
        self, upcoming: list[tuple[float, float, float]], taken: int | None
    ) -> Lookahead:
        # A sorted list is a heap. Every machine of a band counts as having its candidate's speed.
        bands = [
            (band, candidate.band_free_at[: LOOKAHEAD_TASKS + 1], candidate.machine.speed)
            for band, candidate in enumerate(self.candidates)
        ]
        if taken is not None:
            heapreplace(bands[taken][1], self.candidates[taken].finish)
        workflow_finish, summed_finish, used = self.projected_finish, 0.0, set()
        for release, workload, seconds_after in upcoming:
            best_finish, best_band = inf, 0
            for band, free_at, speed in bands:
                finish = (free_at[0] if free_at[0] > release else release) + workload / speed
                if finish < best_finish:
                    best_finish, best_band = finish, band
            heapreplace(bands[best_band][1], best_finish)
            used.add(best_band)
            summed_finish += best_finish - self.now
            if best_finish + seconds_after > workflow_finish:
                workflow_finish = best_finish + seconds_after
        return Lookahead(workflow_finish, summed_finish, used)


def _candidates(pool: Pool, task: Task, now: float) -> list[Candidate]:
    """One for each band, in the pool's order of machines, so that ties fall as they do in `eft`."""
    candidates = []
    faster_capacity = 0.0
    workload = task.workload
    for band in pool.fleet.bands:
        free_at = []
        best, best_start, best_finish, capacity = band[0], now, inf, 0.0
        for machine in band:
            start = machine.free_at if machine.free_at > now else now
            free_at.append(start)
            capacity += machine.speed
            finish = start + workload / machine.speed
            if finish < best_finish:
                best, best_start, best_finish = machine, start, finish
        free_at.sort()
        candidates.append(
            Candidate(best, best_start, best_finish, free_at, capacity, faster_capacity)
        )
        faster_capacity += capacity
    candidates.sort(key=lambda candidate: candidate.machine.position)
    return candidates
